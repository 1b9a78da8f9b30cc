"""Tells which operators of a step let two healthy runs differ by more than before."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.draws import state_of_generator
from msprobe_lite.capture.mode import in_backward
from msprobe_lite.capture.profiles import CPU, Profile
from msprobe_lite.capture.snapshots import unobserved
from msprobe_lite.operators import amplifiers, kinds
from msprobe_lite.operators.names import family
from msprobe_lite.operators.schemas import Overload, with_defaults
from msprobe_lite.records.call import short_name, tensors_in
from msprobe_lite.records.values import Effect

# By declared mode: the operators that it touches, and the relative error that it lets them make.
_MODES = {
    "reduced products": (kinds.PRODUCTS | kinds.CONVOLUTIONS, 2.0**-10),
    "reduced convolutions": (kinds.CONVOLUTIONS, 2.0**-10),
    "tanh gelu": (frozenset({"gelu"}), 2.0**-12),
}
# One ulp of fp32 in an angle of some hundreds.
_ANGLE_UNIT = 2.0**-15


class Said(NamedTuple):
    effect: Effect
    words: str
    unit: float = 0.0
    draw: str = ""


class Nature:
    """What an operator may do when its first argument has that dtype."""

    def __init__(self, op: Overload, args: tuple[Any, ...], dtype: torch.dtype | None) -> None:
        self._profile, self._dtype = Profile(op), dtype
        name = family(self._profile.name)
        # Empty for one that tells nothing about a module.
        self.name = "" if self._profile.nothing_to_check or name in kinds.CASTS else name.rpartition("::")[2]
        self._may_draw = not self._profile.nothing_to_check and (
            torch.Tag.nondeterministic_seeded in op.tags or "keep_prob" in self._profile.argument_names
            or "dropout" in name
        )  # fmt: skip
        is_real = dtype is not None and dtype.is_floating_point
        self._chooses, self._kinks = is_real and name in amplifiers.CHOOSE, is_real and name in amplifiers.KINK
        self._always = [Said("sharpens", self.name)] if amplifiers.sharpens(name) else []
        if is_real and dtype and dtype.itemsize < 4 and name in amplifiers.ACCUMULATE:
            self._always.append(Said("accumulates", self.name, torch.finfo(dtype).eps / 2))
        self._once = list(self._roundings(name, args[0].device, dtype)) if is_real and dtype else []
        self.is_notable = bool(self._may_draw or self._chooses or self._kinks or self._always or self._once)

    def _roundings(self, name: str, device: torch.device, dtype: torch.dtype) -> Iterator[Said]:
        if dtype.itemsize < 4 and self.name:
            yield Said("rounds", short_name(dtype), torch.finfo(dtype).eps / 2)
        if name in amplifiers.TURN:
            yield Said("rounds", f"the angles of {name}", _ANGLE_UNIT)
        for mode, (touched, unit) in _MODES.items():
            if name in touched and dtype is torch.float32 and (switch := devices.describe(device).modes.get(mode)):
                yield Said("rounds", switch, unit)

    def says(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Said]:
        """Before the call."""
        said, self._once = self._once + self._always, []
        if in_backward():
            if self._kinks and not torch.is_grad_enabled():
                said.append(Said("kinks", self.name))
        elif self._chooses:
            said.append(Said("chooses", self.name))
        elif self._may_draw:
            arguments = with_defaults(self._profile.op, self._profile.named(args, kwargs))
            if kinds.is_random(self._profile.name, arguments):
                said.append(Said("draws", self.name, draw=self._fingerprint(arguments)))
        self.is_notable = bool(self._may_draw or self._chooses or self._kinks or self._always)
        return said

    def _fingerprint(self, arguments: dict[str, Any]) -> str:
        tensors: list[Tensor] = tensors_in(arguments)
        device = arguments.get("device") or (tensors[0].device if tensors else CPU)
        if devices.is_capturing_graph(device):
            return ""
        with unobserved():
            state = state_of_generator(device, arguments)
        layouts = [(tuple(tensor.shape), tensor.stride()) for tensor in tensors if not tensor.is_nested]
        kernel = (self._profile.name, self._dtype, layouts, devices.describe(device).chip, torch.__version__)
        return hashlib.blake2b(state + repr(kernel).encode(), digest_size=8).hexdigest() if state else ""
