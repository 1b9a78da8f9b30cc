"""What a numeric mode that the device has declared can explain."""

import torch
from torch import Tensor

from msprobe_lite.compare.numbers import largest, widen
from msprobe_lite.operators.kinds import CONVOLUTIONS, PRODUCTS
from msprobe_lite.operators.names import family, namespace
from msprobe_lite.records.call import Call

# TF32 and HF32 keep 10 fraction bits of each operand, and may truncate the rest.
REDUCED_ROUNDOFF = 2.0**-10
_REDUCING = {"reduced products": PRODUCTS | CONVOLUTIONS, "reduced convolutions": CONVOLUTIONS}


def reducing_switch(call: Call, dtype: torch.dtype) -> str:
    """The switch that lets this call round its fp32 operands, if one is on."""
    if dtype not in (torch.float32, torch.complex64):
        return ""
    # Anything may be inside a user's function or operator.
    foreign = namespace(call.op) not in ("aten", "npu")
    modes = (mode for mode, ops in reversed(_REDUCING.items()) if family(call.op) in ops or foreign)
    switches = map(call.device.modes.get, modes)
    return next(filter(None, switches), "")


def saturated(call: Call, got: Tensor, expected: Tensor, wrong: Tensor) -> str:
    """The switch, if every wrong element is an infinity or NaN that a saturating device cannot write."""
    if "saturation" not in call.device.modes or not got.is_floating_point():
        return ""
    limit = largest(got.dtype)
    due = widen(expected)[wrong].nan_to_num(0).clamp(-limit, limit)
    return call.device.modes["saturation"] if torch.equal(widen(got)[wrong], due) else ""
