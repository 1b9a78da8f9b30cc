"""Finds the first module in which the values of two runs differ. `diff --values` calls `compare_run_values`."""
