"""Describes an output that did not pass: its message, its likely cause and its plots."""
