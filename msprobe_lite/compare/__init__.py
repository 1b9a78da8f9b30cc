"""Replays a captured call and decides whether its result is correct. It does no I/O.

`checking.py` has the entry points, and `rules/table.py` the rules that they apply. docs/verdict.md explains both.
"""
