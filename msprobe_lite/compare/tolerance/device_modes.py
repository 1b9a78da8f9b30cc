"""Finds the declared numeric mode of a device that explains an error: TF32, HF32 or saturation."""

import torch
from torch import Tensor

from msprobe_lite.compare.floats import max_finite, to_fp64
from msprobe_lite.compare.replay.operator import Replay
from msprobe_lite.records.call import Call
from msprobe_lite.records.metadata import REDUCED_CONVOLUTIONS, REDUCED_PRODUCTS

# A key of `DeviceInfo.modes`.
SATURATION = "saturation"


def reduced_precision_switch(replay: Replay, dtype: torch.dtype) -> str:
    """Return the switch that lets this call round its fp32 operands, or "" if none is on."""
    if dtype not in (torch.float32, torch.complex64):
        return ""
    spec, modes = replay.spec, replay.call.device.modes
    # A user's function or operator may contain anything. A convolution may be computed as a matmul.
    may_convolve = spec.is_convolution or spec.is_third_party
    if may_convolve and (switch := modes.get(REDUCED_CONVOLUTIONS)):
        return switch
    return modes.get(REDUCED_PRODUCTS, "") if may_convolve or spec.is_matmul else ""


def saturation_switch(call: Call, got: Tensor, expected: Tensor, wrong: Tensor) -> str:
    """Return the saturation switch if it explains every wrong element, and otherwise "".

    A saturating device writes the largest finite value for an overflow, and zero for a NaN.
    """
    if SATURATION not in call.device.modes or not got.is_floating_point():
        return ""
    limit = max_finite(got.dtype)
    saturated = to_fp64(expected)[wrong].nan_to_num(0).clamp(-limit, limit)
    return call.device.modes[SATURATION] if torch.equal(to_fp64(got)[wrong], saturated) else ""
