"""Finds the operator calls of a step after which two correct runs may differ by more than before."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from msprobe_lite.capture import devices
from msprobe_lite.capture.devices import CPU
from msprobe_lite.capture.kernel import Args, Kwargs, kernel_of
from msprobe_lite.capture.snapshot.rng import generator_state
from msprobe_lite.capture.torch_compat.state import in_backward, no_modes
from msprobe_lite.operators.schema import Arguments, Overload, with_defaults
from msprobe_lite.operators.spec import Amplifier, OpFlag, OpKind
from msprobe_lite.records.call import torch_name
from msprobe_lite.records.module_values import Effect
from msprobe_lite.records.tree import tensors_in
from msprobe_lite.util.precision import REDUCED_ROUNDOFF

# The relative error of the tanh form of gelu.
_TANH_GELU_ERROR = 2.0**-12
# One fp32 ulp of an angle of a few hundred.
_ANGLE_ERROR = 2.0**-15


class ErrorNote(NamedTuple):
    """The fields of an `ErrorSource` that do not depend on where in the step it is."""

    effect: Effect
    name: str
    roundoff: float = 0.0
    draw: str = ""


class OpErrorTraits:
    """How one operator can enlarge the difference between two runs, when its first argument has this dtype.

    Attributes:
        name: The name to list among a module's operators. Empty for a view or a cast, which says nothing about it.
        has_notes: Whether `notes_for` may return anything.
    """

    def __init__(self, op: Overload, args: Args, dtype: torch.dtype | None) -> None:
        self._op, self._kernel, self._dtype = op, kernel_of(op), dtype
        spec = self._kernel.spec
        self.name = spec.short_name if spec.computes and spec.kind is not OpKind.CAST else ""
        self._may_draw = spec.computes and (spec.has(OpFlag.CAN_DRAW) or "keep_prob" in self._kernel.argument_names)
        self._selects = self._has_kink = False
        self._every_call = [ErrorNote("sharpens", self.name)] if Amplifier.SOFTMAX in spec.amplifies else []
        self._first_call: list[ErrorNote] = []
        if dtype is not None and dtype.is_floating_point:
            self._selects, self._has_kink = Amplifier.CHOICE in spec.amplifies, Amplifier.KINK in spec.amplifies
            if dtype.itemsize < 4 and Amplifier.ACCUMULATION in spec.amplifies:
                self._every_call.append(ErrorNote("accumulates", self.name, torch.finfo(dtype).eps / 2))
            self._first_call = list(self._roundings(args[0].device, dtype))
        self._has_later_notes = bool(self._may_draw or self._selects or self._has_kink or self._every_call)
        self.has_notes = self._has_later_notes or bool(self._first_call)

    def notes_for(self, args: Args, kwargs: Kwargs) -> list[ErrorNote]:
        """Return the notes for a call that is about to run. A rounding is noted only for the first call."""
        notes, self._first_call = self._first_call + self._every_call, []
        if in_backward():
            if self._has_kink and not torch.is_grad_enabled():
                notes.append(ErrorNote("kinks", self.name))
        elif self._selects:
            notes.append(ErrorNote("chooses", self.name))
        elif self._may_draw:
            arguments = with_defaults(self._op, self._kernel.named_arguments(args, kwargs))
            if self._kernel.spec.is_random(arguments):
                notes.append(ErrorNote("draws", self.name, draw=self._draw_hash(arguments)))
        self.has_notes = self._has_later_notes
        return notes

    def _roundings(self, device: torch.device, dtype: torch.dtype) -> Iterator[ErrorNote]:
        """Yield each way in which the operator is less precise than fp32."""
        spec = self._kernel.spec
        if dtype.itemsize < 4 and self.name:
            yield ErrorNote("rounds", torch_name(dtype), torch.finfo(dtype).eps / 2)
        if Amplifier.ANGLE in spec.amplifies:
            yield ErrorNote("rounds", f"the angles of {spec.short_name}", _ANGLE_ERROR)
        device_modes = (
            ("reduced products", spec.is_matmul or spec.is_convolution, REDUCED_ROUNDOFF),
            ("reduced convolutions", spec.is_convolution, REDUCED_ROUNDOFF),
            ("tanh gelu", Amplifier.TANH_GELU in spec.amplifies, _TANH_GELU_ERROR),
        )
        for mode, applies, roundoff in device_modes:
            if applies and dtype is torch.float32 and (switch := devices.describe(device).modes.get(mode)):
                yield ErrorNote("rounds", switch, roundoff)

    def _draw_hash(self, arguments: Arguments) -> str:
        """Return a hash of all that decides the random numbers, or "" if the generator's state cannot be read."""
        tensors = tensors_in(arguments)
        device = arguments.get("device") or (tensors[0].device if tensors else CPU)
        if devices.is_capturing_graph(device):
            return ""
        with no_modes():
            state = generator_state(device, arguments)
        layouts = [(tuple(tensor.shape), tensor.stride()) for tensor in tensors if not tensor.is_nested]
        kernel = (self._kernel.name, self._dtype, layouts, devices.describe(device).chip, torch.__version__)
        return hashlib.blake2b(state + repr(kernel).encode(), digest_size=8).hexdigest() if state else ""
