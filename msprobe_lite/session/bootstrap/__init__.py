"""The folder that `msprobe-lite run` puts on PYTHONPATH. Any module added here could shadow one of the user's."""
