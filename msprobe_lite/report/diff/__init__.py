"""Compares two runs: `runs` compares their verdicts, and `values` the values that their modules computed."""
