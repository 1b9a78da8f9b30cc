"""Describes a model's forward pass by what can select its kernels."""

from collections.abc import Hashable
from types import FrameType
from typing import Any

import torch
from torch import nn

from msprobe_lite.capture.sampling.kinds import Shapes
from msprobe_lite.capture.torch_compat.versions import autocast_dtype
from msprobe_lite.records.tree import tensors_in

_MAX_INPUTS = 8


def describe_pass(model: nn.Module, args: Any, frame: FrameType) -> tuple[Hashable, Shapes]:
    """Return the mode of a forward pass that starts now, and the shapes of its first inputs.

    Args:
        model: The outermost module.
        args: Its positional arguments.
        frame: The frame that calls its hooks. It has the keyword arguments, which torch passes to no global hook.
    """
    with torch._C.DisableTorchFunction():
        tensors = tensors_in([args, frame.f_locals.get("kwargs")])[:_MAX_INPUTS]
        inputs = [tensor for tensor in tensors if not tensor.is_nested]
        dtypes = tuple(tensor.dtype for tensor in inputs)
        # Under a tracer, a length may be symbolic.
        shapes = tuple(tuple(length for length in tensor.shape if type(length) is int) for tensor in inputs)
        device_types = {tensor.device.type for tensor in inputs} - {"meta"}
    switches = (model.training, torch.is_grad_enabled(), torch.is_inference_mode_enabled())
    return (id(model), switches, frozenset(map(autocast_dtype, device_types)), dtypes), shapes
