"""Pooling, upsampling and padding: by image and channel."""

import math
from collections.abc import Iterator

from msprobe_lite.operators.slicing.layouts import Plan, require, sized
from msprobe_lite.operators.slicing.registry import Given, rule

_STEMS = """
    max_pool{}d max_pool{}d_with_indices avg_pool{}d adaptive_avg_pool{}d _adaptive_avg_pool{}d adaptive_max_pool{}d
    max_unpool{}d reflection_pad{}d replication_pad{}d upsample_nearest{}d _upsample_nearest_exact{}d
"""
_OTHERS = {
    "upsample_linear1d": 1,
    "upsample_bilinear2d": 2,
    "upsample_bicubic2d": 2,
    "_upsample_bilinear2d_aa": 2,
    "_upsample_bicubic2d_aa": 2,
    "upsample_trilinear3d": 3,
}
# How many dimensions a plane has.
_RANKS = {stem.format(rank): rank for stem in _STEMS.split() for rank in (1, 2, 3)} | _OTHERS


@rule(" ".join(f"{name} {name}_backward" for name in _RANKS))
def by_plane(given: Given) -> Iterator[Plan]:
    rank = _RANKS[given.signature.family.removesuffix("_backward")]
    shape = given["input_size"] or given.first("self", "input").shape
    require(len(shape) - rank in (1, 2))
    planes, plane = ("image", "channel")[rank - len(shape) :], tuple(shape[-rank:])
    plain = {"input_size": sized(planes + plane)} if given["input_size"] else {}
    if not given.signature.family.endswith("_backward"):
        plane = given["output_size"] or (math.ceil(math.prod(plane) * math.prod(given["scale_factors"] or ())),)
    yield Plan(dict.fromkeys(given.operands(), planes), [(*planes, *plane)] * given.signature.returns, plain)
