"""Holds small helpers that any package may use. They import nothing else of ours."""
