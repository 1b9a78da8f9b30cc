"""Replays a call on meta tensors, which gives the shapes and dtypes of its outputs without any values."""

import hashlib
from functools import cache
from typing import Any

import torch

from msprobe_lite.compare.replay.operator import Perturbation, Replay, ReplayOutputs
from msprobe_lite.operators import schema
from msprobe_lite.records.call import Call, TensorLayout, TensorSnapshot, stored_shape
from msprobe_lite.records.tree import map_leaves

META = torch.device("meta")


class MetaReplay(Replay):
    """Replays a call that `to_meta_call` has made. It allocates nothing, and raises if a shape depends on values."""

    def __init__(self, call: Call, variant: str = "") -> None:
        super().__init__(call, META, variant)

    def _run_with_cpu_fallback(self, precision: torch.dtype | None) -> ReplayOutputs:
        """Run without the fallback, since there are no values to copy to the CPU."""
        with META:
            return self._run(precision, META)

    def _build_arguments(
        self, precision: torch.dtype | None, device: torch.device, perturbation: Perturbation
    ) -> dict[str, Any]:
        arguments = super()._build_arguments(precision, device, perturbation)
        return with_meta_device(self._overload, arguments) if self._overload and not self.has_reference else arguments


def to_meta_call(call: Call) -> Call:
    """Return the full call, not its slices, with a meta tensor in place of each tensor."""

    @cache
    def to_meta(tensor: TensorSnapshot | TensorLayout) -> TensorSnapshot:
        values = torch.empty(stored_shape(tensor.shape, tensor.strides), dtype=tensor.dtype, device=META)
        # A layout does not record this. With False, the output for its gradient is unspecified and is not checked.
        requires_grad = isinstance(tensor, TensorSnapshot) and tensor.requires_grad
        layout = (tensor.shape, tensor.strides, tensor.offset, tensor.storage, tensor.device)
        return TensorSnapshot(values, *layout, requires_grad=requires_grad)

    arguments, result = map_leaves(
        lambda value: to_meta(value) if isinstance(value, TensorSnapshot | TensorLayout) else value,
        [call.full_arguments or call.arguments, call.result],
    )
    return Call(call.op, call.origin, call.device, arguments, result, rerun=call.rerun, defaults=call.defaults)


def layout_digest(call: Call) -> bytes:
    """Return a short key that two calls share only if their replays on meta tensors are the same."""

    def describe(value: Any) -> Any:
        if not isinstance(value, TensorSnapshot | TensorLayout):
            return value
        return value.dtype, value.shape, value.strides, value.device, getattr(value, "requires_grad", False)

    trees = map_leaves(describe, [call.full_arguments or call.arguments, call.result, call.defaults])
    return hashlib.sha256(ascii([call.op, call.device, trees]).encode()).digest()


def with_meta_device(overload: schema.Overload, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with which a factory operator creates a meta tensor."""
    takes_device = any(argument.name == "device" for argument in overload._schema.arguments)
    kept = {name: value for name, value in arguments.items() if name != "pin_memory"}
    return kept | {"device": META} if takes_device else kept
