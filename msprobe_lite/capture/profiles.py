"""What is worked out once: for each operator, and for each signature of it."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.forwarding import has_kernel, needs_keys
from msprobe_lite.capture.sampling import Signature
from msprobe_lite.operators.collectives import COLLECTIVES
from msprobe_lite.operators.kinds import CASTS
from msprobe_lite.operators.names import families, family
from msprobe_lite.operators.schemas import (
    Overload,
    communicates,
    why_nothing_to_check,
    with_defaults,
    written_arguments,
)
from msprobe_lite.operators.unspecified import unscreened_outputs
from msprobe_lite.records.call import tensors_in

CPU = torch.device("cpu")
# Their kernels take lazy conjugates even of real inputs.
_SPECTRAL = ("fft", "linalg", "polar", "complex", "stft")
_READ_ON_THE_HOST = ("_local_scalar_dense", "item", "is_nonzero")
# In place, these replace their first argument without reading it.
_OVERWRITING = families("copy fill zero normal uniform bernoulli exponential")
# The operators that torch_npu documents for tensors in swapped memory.
_TAKE_SWAPPED = re.compile(r"aten\.(fill|zero|mul)_\.|npu\.npu_(apply_adam_w|hans_encode|hans_decode)\.")
_WRITTEN_UNDECLARED = {"out", "running_mean", "running_var"}


def device_of(tensors: list[torch.Tensor], named: Any) -> torch.device:
    """Returns the accelerator among a call's tensors and its `device` argument, or else the CPU."""
    places = (*(tensor.device for tensor in tensors), named)
    return next((place for place in places if isinstance(place, torch.device) and place.type != "cpu"), CPU)


class Profile:
    def __init__(self, op: Overload) -> None:
        self.op, self.name, self.is_stock = op, str(op), op.namespace == "aten"
        self.argument_names = tuple(argument.name for argument in op._schema.arguments)
        self.nothing_to_check, self.communicates = why_nothing_to_check(op), communicates(op)
        undeclared = () if "backward" in self.name else _WRITTEN_UNDECLARED.intersection(self.argument_names)
        self.written = written_arguments(op).union(undeclared)
        self.only_written = {"out"} if self.is_stock else set()
        self.needs_keys = needs_keys(op)
        self.is_composite = has_kernel(op, "CompositeImplicitAutograd")
        self.returns_nothing = not op._schema.returns
        self.collective, self.is_wait = COLLECTIVES.get(family(self.name)), family(self.name).endswith("::wait_tensor")
        self.leaves_values_alone = bool(self.nothing_to_check) and family(self.name) not in _READ_ON_THE_HOST
        self.is_loss_scalers = family(self.name).startswith("_amp_")
        copies_shape = family(self.name).endswith("_like") or family(self.name).startswith("new_")
        self.ignores_first_argument = copies_shape or (family(self.name) in _OVERWRITING and "self" in self.written)
        self.may_take_swapped = _TAKE_SWAPPED.match(self.name) is not None

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.argument_names, args, strict=False)) | kwargs


@dataclass(slots=True)
class Traits:
    signature: Signature
    # The accelerator, if the call touches one.
    device: torch.device
    on_host: bool
    has_data: bool
    # Tells whether a graph is being captured, on a device that has them.
    is_capturing: Any
    # Whether it runs the same beneath a mode, with no dispatch key switched back on.
    is_plain: bool
    # The positions of the results that the NaN screen leaves out. None if it leaves the whole call out.
    unscreened: set[int] | None
    # Whether it copies between the host and the device, and so may not be done when it returns.
    crosses: bool
    # The dtype of its last result, if that was one tensor that the screen could read as it is.
    lone_dtype: torch.dtype | None = None

    @classmethod
    def of(cls, signature: Signature, arguments: dict[str, Any], profile: Profile | None) -> "Traits":
        tensors = tensors_in(arguments)
        places = (*(tensor.device for tensor in tensors), arguments.get("device"))
        device = device_of(tensors, arguments.get("device"))
        has_data = device.type != "meta" and not any(isinstance(tensor, FakeTensor) for tensor in tensors)
        ordinary = all(tensor.layout == torch.strided and not tensor.is_nested for tensor in tensors)
        is_plain, unscreened = False, None
        if profile is not None and has_data and ordinary:
            real = not any(tensor.is_complex() for tensor in tensors)
            is_special = profile.needs_keys or any(word in profile.name for word in _SPECTRAL)
            is_plain = profile.is_stock and real and not is_special
            if not profile.communicates:
                unscreened = unscreened_outputs(profile.name, with_defaults(profile.op, arguments))
        question = devices.capture_question(device) if has_data else None
        crosses = device != CPU and CPU in places and family(signature.op) in CASTS
        signature.rotates &= not crosses
        return cls(signature, device, device == CPU, has_data, question, is_plain, unscreened, crosses)
