"""Finds the first module in which the values of two runs differ, for `diff --values`. See `compare.compare_run_values`."""
