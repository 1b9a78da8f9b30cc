"""Holds the slicing rules, one file for each family of operators. `plan.py` explains how to write one."""
