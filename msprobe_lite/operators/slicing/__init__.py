"""Cuts a large call into pieces: smaller calls of the same operator, whose outputs are slices of the whole call's.

Nothing here reads a value from the device. docs/slices.md says what is cut along what.
"""

from msprobe_lite.operators.slicing import (  # noqa: F401
    attention,
    convolutions,
    copies,
    dropout,
    foreach,
    fusion_attention,
    infer_attention,
    kv_cache,
    lookups,
    losses,
    norms,
    planes,
    pointwise,
    products,
    reductions,
    rows,
)
from msprobe_lite.operators.slicing.cut import Cut
from msprobe_lite.operators.slicing.layouts import Misfit
from msprobe_lite.operators.slicing.registry import cuts, positions

__all__ = ["Cut", "Misfit", "cuts", "positions"]
