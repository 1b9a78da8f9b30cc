"""Checks a call of a Python function, such as `Functional.linear`, which is the unit that upstream records."""
