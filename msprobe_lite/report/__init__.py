"""The results store of a run, and its views."""
