"""Counts verdicts as they arrive, so that a `Summary` can be made at any time."""
