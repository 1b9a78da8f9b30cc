"""Defines how torchvision's large calls are sliced. Their reference is the library's own CPU kernel."""

from functools import partial

import torch

from msprobe_lite.operators.define import define
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.slicing.rules import images

_REGIONS = "Tensor rois, {}float spatial_scale, SymInt pooled_height, SymInt pooled_width"
_INPUT_SHAPE = "SymInt batch_size, SymInt channels, SymInt height, SymInt width"
_ALIGNMENT = "int sampling_ratio, bool aligned"
_SHAPE, _POOLED = (2, 5, 9, 8), (3, 2)


def _samples(make: SampleMaker, *, aligns: bool, backward: bool = False) -> Samples:
    corners = make.positive(4, 2)
    rois = torch.cat([make.integers(_SHAPE[0], (4, 1)).to(make.dtype), corners, corners + 3], 1)
    pooled, settings = (len(rois), _SHAPE[1], *_POOLED), (2, make.flag()) if aligns else ()
    if backward:
        argmax = [] if aligns else [make.integers(_SHAPE[2] * _SHAPE[3], pooled, torch.int32)]
        yield Sample(make.tensor(*pooled), rois, *argmax, 1.0, *_POOLED, *_SHAPE, *settings)
    else:
        yield Sample(make.tensor(*_SHAPE), rois, 1.0, *_POOLED, *settings)


define(
    "torchvision::roi_align",
    schema=f"(Tensor input, {_REGIONS.format('')}, {_ALIGNMENT}) -> Tensor",
    slicing=images.regions,
    sample_inputs=partial(_samples, aligns=True),
)
define(
    "torchvision::_roi_align_backward",
    schema=f"(Tensor grad, {_REGIONS.format('')}, {_INPUT_SHAPE}, {_ALIGNMENT}) -> Tensor",
    slicing=images.regions_backward,
    sample_inputs=partial(_samples, aligns=True, backward=True),
)
define(
    "torchvision::roi_pool",
    schema=f"(Tensor input, {_REGIONS.format('')}) -> (Tensor, Tensor)",
    slicing=images.regions,
    sample_inputs=partial(_samples, aligns=False),
)
define(
    "torchvision::_roi_pool_backward",
    schema=f"(Tensor grad, {_REGIONS.format('Tensor argmax, ')}, {_INPUT_SHAPE}) -> Tensor",
    slicing=images.regions_backward,
    sample_inputs=partial(_samples, aligns=False, backward=True),
)
