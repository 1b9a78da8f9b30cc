"""Checks a small window of every step that is not checked in full, so that each call site has its turn.

`rotation.py` decides where each window lies and how many calls it captures, and `WindowDriver` opens it.
"""
