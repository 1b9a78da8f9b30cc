"""Tracks where a call happens: in which step, phase, module and source line."""
