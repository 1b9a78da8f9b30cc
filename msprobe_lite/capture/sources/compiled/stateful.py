"""Records the calls of a compiled run that cannot be made twice, and stands in for them in its shadow runs.

vLLM's attention is such a call: it takes a layer's name, and reads and writes a cache that the graph does not show.
The calls inside it are checked in the real run. What the graph passes to it is compared like an output of the graph.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from msprobe_lite.capture import devices
from msprobe_lite.capture.composites import are_plain
from msprobe_lite.capture.kernel import Args, Kwargs
from msprobe_lite.capture.padding import Padding
from msprobe_lite.capture.shadow.memory import Kept, widened
from msprobe_lite.capture.shadow.mode import ProtectedWrite
from msprobe_lite.capture.torch_compat.state import no_modes, storage_id
from msprobe_lite.errors import NotCapturable
from msprobe_lite.operators import schema
from msprobe_lite.operators.libraries import acts_only_on_arguments, python_kernel_key
from msprobe_lite.operators.registry import lookup
from msprobe_lite.records.result import api_name
from msprobe_lite.records.shadow import Outputs
from msprobe_lite.records.tree import leaves, tensors_in

# Of each argument, so many rows are compared. All the layers' arguments together would not fit beside a large batch.
_COMPARED_ROWS = 64
_OF_CALL = "` given to "


class NotRecorded(NotCapturable):
    """A shadow run makes a call that the real run has not shown."""


class _Recorded(NamedTuple):
    label: str
    # The arguments that it wrote, and then the tensors among its results.
    tensors: Kept
    # Its result, with None for each tensor.
    result: Any
    is_tensor: list[bool]


class StatefulCalls:
    """The recorded calls of one real run.

    Args:
        uncopied: The storages of the graph's inputs that the shadow runs share with the real run.
        padding: That of the batch.
    """

    def __init__(self, uncopied: set[int], padding: Padding | None) -> None:
        self._uncopied, self._padding = uncopied, padding
        self._calls: defaultdict[Hashable, list[_Recorded]] = defaultdict(list)
        self._count = 0
        # By label, what the real run has passed to the calls.
        self.arguments: Outputs = {}
        # What has kept a call from being recorded.
        self.error: Exception | None = None

    def record(self, op: OpOverload, args: Args, kwargs: Kwargs, run: Callable[[], Any]) -> Any:
        """Return `run()`, which makes the call in the real run, and keep what goes into it and what comes out."""
        arguments = schema.with_defaults(op, schema.bind_arguments(op, args, kwargs))
        self._count += 1
        label = f"{api_name(str(op))} (call {self._count})"

        def keep_outputs(result: Any) -> None:
            values, structure = tree_flatten(result)
            written = [each for each in _written(op, arguments) if storage_id(each) not in self._uncopied]
            kept = Kept([*written, *tensors_in(values)])
            empty = tree_unflatten([None if isinstance(each, Tensor) else each for each in values], structure)
            is_tensor = [isinstance(each, Tensor) for each in values]
            self._calls[_key(op, arguments)].append(_Recorded(label, kept, empty, is_tensor))

        self._attempt(lambda: self.arguments.update({k: rows for k, (_, rows) in self.rows(label, arguments).items()}))
        result = run()
        self._attempt(lambda: keep_outputs(result))
        return result

    def recorded(self, op: OpOverload, arguments: Kwargs, taken: Counter[Hashable]) -> _Recorded:
        """Return the record of a shadow run's call. `taken` counts the records that this run has used."""
        key = _key(op, arguments)
        if taken[key] >= len(self._calls[key]):
            name = api_name(str(op))
            raise NotRecorded(f"{name} in it cannot be run a second time, and the compiler has changed that call")
        taken[key] += 1
        return self._calls[key][taken[key] - 1]

    def rows(self, label: str, arguments: Kwargs) -> dict[str, tuple[Tensor, Tensor]]:
        """Return each argument that the graph has computed, with a copy of the rows to compare, by its label."""
        found = {}
        for name, tensor in leaves(arguments):
            if isinstance(tensor, Tensor) and tensor.numel() and storage_id(tensor) not in self._uncopied:
                real = torch.atleast_1d(self._padding.cut(tensor) if self._padding else tensor.detach())
                step = -(-len(real) // _COMPARED_ROWS)
                found[f"`{name}{_OF_CALL}{label}"] = tensor, real[(len(real) - 1) % step :: step].clone()
        return found

    def _attempt(self, work: Callable[[], None]) -> None:
        if self.error is None:
            try:
                with no_modes(), torch.no_grad(), torch.inference_mode(False):
                    work()
            except Exception as error:
                if devices.must_reach_user(error):
                    raise
                self.error = error


class StandIn:
    """Takes the place of the recorded calls in one shadow run.

    Args:
        calls: Those of the real run.
        protected: The storages that must not be written.
        precision: The dtype that replaces the floating-point ones in this run, if any.
    """

    def __init__(self, calls: StatefulCalls, protected: set[int], precision: torch.dtype | None) -> None:
        self._calls, self._protected, self._precision = calls, protected, precision
        self._taken: Counter[Hashable] = Counter()
        # By label, what this run has passed to the calls.
        self.arguments: Outputs = {}

    def run(self, op: OpOverload, args: Args, kwargs: Kwargs, on_copy: Callable[[Tensor, Tensor], None]) -> Any:
        """Write and return what the real call did. `on_copy` is given the source and the target of each copy."""
        arguments = schema.with_defaults(op, schema.bind_arguments(op, args, kwargs))
        call, written = self._calls.recorded(op, arguments, self._taken), _written(op, arguments)
        if any(storage_id(tensor) in self._protected for tensor in written):
            raise ProtectedWrite(f"{api_name(str(op))} in it writes a tensor that was not copied")
        for label, (tensor, rows) in self._calls.rows(call.label, arguments).items():
            self.arguments[label] = rows
            on_copy(tensor, rows)
        kept = iter(call.tensors.peek())

        def copy(target: Tensor | None = None) -> Tensor:
            source = next(kept)
            dtype = widened(source.dtype, self._precision)
            target = source.to(dtype, copy=True) if target is None else target.copy_(source)
            on_copy(source, target)
            return target

        tree_map_only(Tensor, copy, written)
        values, structure = tree_flatten(call.result)
        return tree_unflatten(
            [copy() if is_t else v for v, is_t in zip(values, call.is_tensor, strict=True)], structure
        )


def is_stateful(op: Any, args: Args, kwargs: Kwargs) -> bool:
    """Return whether this is a call of a Python kernel that may depend on, or change, more than its arguments."""
    if not isinstance(op, OpOverload) or not (spec := lookup(op)).is_third_party or not spec.computes:
        return False
    tensors = tensors_in([args, kwargs])
    if acts_only_on_arguments(op) or not are_plain(tensors):
        return False
    return python_kernel_key(op, devices.device_of(tensors, None).type) is not None


def may_be_stateful(target: Any) -> bool:
    """Return whether a graph's node calls an operator of a library that may depend on more than its arguments."""
    overloads = (
        [getattr(target, name) for name in target.overloads()] if isinstance(target, OpOverloadPacket) else [target]
    )
    return any(
        isinstance(op, OpOverload)
        and (spec := lookup(op)).is_third_party
        and spec.computes
        and not spec.collective
        and not acts_only_on_arguments(op)
        for op in overloads
    )


def is_argument(label: str) -> bool:
    """Return whether this labels what a graph passes to a recorded call."""
    return _OF_CALL in label


def _written(op: OpOverload, arguments: Kwargs) -> list[Tensor]:
    names = lookup(op).possibly_written(op)
    return [each for each in tensors_in([value for name, value in arguments.items() if name in names]) if each.numel()]


def _key(op: OpOverload, arguments: Kwargs) -> Hashable:
    """Return what tells a call from the others, since a compiler may reorder them."""

    def describe(value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return tuple(value.shape)
        value = getattr(value, "value", value)  # vLLM hides a layer's name from the compiler in an object
        return value if isinstance(value, str | int | float | None) else type(value).__name__

    return str(op), *((label, describe(value)) for label, value in leaves(arguments))
