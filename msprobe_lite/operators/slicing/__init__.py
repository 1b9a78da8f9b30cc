"""Cuts a large call into pieces: smaller calls of the same operator, whose outputs are slices of the whole call's.

Nothing here reads a value from the device. docs/slices.md says what is cut along what.
"""

from msprobe_lite.operators.slicing import foreach, pointwise, products  # noqa: F401
from msprobe_lite.operators.slicing.cut import Cut
from msprobe_lite.operators.slicing.layouts import Misfit
from msprobe_lite.operators.slicing.registry import cuts, positions

__all__ = ["Cut", "Misfit", "cuts", "positions"]
