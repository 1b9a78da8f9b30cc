"""Compares the copies of each weight across the ranks of a run. It needs no torch, and no worker."""
