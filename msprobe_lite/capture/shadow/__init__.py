"""Runs the work of a compiled or captured graph again, on copies, without disturbing the user's run."""
