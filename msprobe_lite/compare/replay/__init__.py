"""Runs a captured call again, to get the values that its outputs are compared with."""
