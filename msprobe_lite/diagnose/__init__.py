"""Implements `msprobe-lite diagnose`, which runs the user's command again and again with one thing changed.

`experiments.py` has the table of those changes, and `changes/` makes them in the user's processes.
"""
