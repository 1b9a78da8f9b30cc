"""Slices a large call: makes a smaller call of the same operator, whose outputs are a part of the whole call's.

A rule from `rules/` describes a call as a `SlicePlan` (`plan.py`), and a `Slicer` (`slicer.py`) applies that plan.
Nothing here reads a value from the device. docs/operators.md lists how each operator is sliced.
"""
