"""Writes the CSV files of a run, which start with mindstudio-probe's columns."""
