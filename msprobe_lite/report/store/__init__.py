"""Keeps the results of a run in one SQLite file, and the evidence of its wrong calls beside that file."""
