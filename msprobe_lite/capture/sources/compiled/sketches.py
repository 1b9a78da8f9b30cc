"""Summarises the tensors inside a compiled run, so that they can be matched with those of the eager run."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from msprobe_lite.capture import composites, devices
from msprobe_lite.capture.composites import are_plain
from msprobe_lite.capture.kernel import Args, Kwargs
from msprobe_lite.capture.padding import Padding
from msprobe_lite.capture.shadow.generators import python_generator_states
from msprobe_lite.capture.sources import wrappers
from msprobe_lite.capture.sources.compiled.stateful import StatefulCalls, is_stateful
from msprobe_lite.capture.torch_compat.capture_mode import CaptureMode, is_wrapper_subclass
from msprobe_lite.capture.torch_compat.redispatching import redispatch
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.operators.registry import lookup
from msprobe_lite.records.result import api_name
from msprobe_lite.records.tree import tensors_in

# A prime, so that every row and column of a tensor is spread over all the sums.
_SUMS = 251
_MAX_SKETCHES = 50_000
_CHUNK_ELEMENTS = 1 << 22
_MAX_MAGNITUDE = 1e15
# In epsilons.
_MATCH_IN_16_BITS, _MATCH_IN_32_BITS = 3, 400
_KERNEL_PREFIXES = ("cpp_fused", "triton_")

_observers = threading.local()


class Sketch(NamedTuple):
    """A few sums of a tensor's elements. Reshaping keeps them, and an error shows in them at about its rms."""

    numel: int
    sums: Tensor

    def distance(self, other: "Sketch") -> float:
        """Return the difference from another sketch of as many elements, relative to the size of this one."""
        difference = float((self.sums - other.sums).norm())
        return difference / (float(self.sums.norm()) or 1e-30)


class Seen(NamedTuple):
    """A tensor of a compiled run."""

    sketch: Sketch
    # The kernel that has just run on it, and the operator that is about to read it. Either may be empty.
    kernel: str = ""
    reader: str = ""


def match_tolerance(dtype: torch.dtype) -> float:
    """Return the distance up to which two intermediate values of a graph that rounds to this dtype are the same."""
    return float(torch.finfo(dtype).eps) * (_MATCH_IN_16_BITS if dtype.itemsize < 4 else _MATCH_IN_32_BITS)


def sketch_of(tensor: Tensor, padding: Padding | None = None) -> Sketch | None:
    """Return the host sketch of a tensor's real rows, or None if it has none. Call this with dispatch modes off."""
    if not are_plain([tensor]) or tensor.is_meta or not tensor.numel() or tensor.is_complex():
        return None
    sums, offset, tensor = [], 0, padding.cut(tensor) if padding else tensor
    for chunk in _chunks(tensor.detach()):
        flat = chunk.float().nan_to_num(0.0).clamp_(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        start, offset = offset, (offset + len(flat)) % (2 * _SUMS)
        sums.append(torch.nn.functional.pad(flat, (start, -offset % (2 * _SUMS))).view(-1, 2, _SUMS).sum(0))
    # Alternating signs, or the mean of the elements would hide everything else.
    halves = sum(sums[1:], sums[0])
    return Sketch(tensor.numel(), (halves[0] - halves[1]).cpu().double())


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the elements in order, in flat pieces, so that a sketch takes little memory inside the user's run."""
    if tensor.numel() <= _CHUNK_ELEMENTS or tensor.is_contiguous():
        yield from tensor.reshape(-1).split(_CHUNK_ELEMENTS)
    else:
        rows = _CHUNK_ELEMENTS // tensor[0].numel()
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from _chunks(part)


class Observer:
    """Collects the sketches of what one compiled run shows: the tensors of its operators and generated kernels."""

    def __init__(self, device: torch.device, padding: Padding | None = None) -> None:
        self._device, self.padding = device, padding
        self.seen: list[Seen] = []
        # The name of an operator that has moved Python's or NumPy's generator, or empty.
        self.draws_in_python = ""
        # The compiler is about to capture the run in a device graph.
        self.has_seen_warm_up = False
        # The run has captured a device graph, so not all of its kernels have run.
        self.has_seen_capture = False
        # Set if the calls that cannot be made twice are to be recorded.
        self.stateful: StatefulCalls | None = None
        self._mode = CaptureMode(self._dispatch)
        self._mode.is_observer = True

    def add(self, values: Any, kernel: str = "", reader: str = "") -> None:
        """Note the tensors among these values. An error is not raised, since they only serve to locate a fault."""
        if len(self.seen) >= _MAX_SKETCHES or devices.is_capturing_graph(self._device):
            return
        try:
            with no_modes(), torch.no_grad():
                sketches = (sketch_of(tensor, self.padding) for tensor in tensors_in(values))
                self.seen += [Seen(each, kernel, reader) for each in sketches if each]
        except Exception as error:
            if devices.must_reach_user(error):
                raise

    def has_seen(self, tensor: Tensor, tolerance: float = 0.0) -> bool:
        """Return whether the run has shown a tensor like this one, up to a relative difference."""
        sketch = sketch_of(tensor, self.padding)
        alike = (each.sketch for each in self.seen if sketch and each.sketch.numel == sketch.numel)
        return sketch is not None and any(sketch.distance(each) <= tolerance for each in alike)

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Observe the calling thread."""
        outer, _observers.current = current_observer(), self
        try:
            self._mode.push_above_all()
            yield
        finally:
            self._mode.pop_if_topmost()
            _observers.current = outer

    def observe_node(self, node: Any) -> list[Any]:
        """Observe an autograd node when it runs. Return the handles of the hooks."""

        def before(_gradients: Any) -> None:
            _observers.current = self
            self._mode.push_for_node()

        def after(gradients: Any, _incoming: Any) -> None:
            _observers.current = None
            self.add(gradients)

        # Under a mode, a few of torch's own nodes would take another formula.
        is_function = isinstance(node, torch.autograd.function.BackwardCFunction)
        return [node.register_hook(after), *([node.register_prehook(before)] if is_function else [])]

    def _dispatch(self, op: Any, types: tuple[type, ...], args: Args, kwargs: Kwargs) -> Any:
        if not isinstance(op, OpOverload):
            if self.stateful is not None and (inside := wrappers.inside_of_functional_form(op, args, kwargs)):
                return composites.run_under(self._mode, inside)
            self.add(result := op(*args, **kwargs))
            return result
        if any(map(is_wrapper_subclass, types)):
            return NotImplemented
        if not lookup(op).computes or lookup(op).collective:
            return redispatch(op, args, kwargs)
        self.add(args, reader=str(op))
        if self.stateful is not None and is_stateful(op, args, kwargs):
            result = self.stateful.record(op, args, kwargs, partial(redispatch, op, args, kwargs))
            self.add([result, args], api_name(str(op)))
            return result
        states = python_generator_states() if lookup(op).is_third_party else None
        result = redispatch(op, args, kwargs)
        if states and states != python_generator_states():
            self.draws_in_python = api_name(str(op))
        self.add(result, api_name(str(op)))
        return result


def current_observer() -> Observer | None:
    """Return the observer of the calling thread."""
    return getattr(_observers, "current", None)


def run_inductor_graph(call: Callable[..., Any], graph: Any, *args: Any) -> Any:
    """Stand in for the call of a graph that inductor has generated, and show an observer its kernels and results."""
    if (observer := current_observer()) is None:
        return call(graph, *args)
    modules = getattr(getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None), "modules", ())
    names: dict[str, Any] = next((vars(each) for each in modules if getattr(each, "key", None) == graph.cache_key), {})
    kernels = {name: kernel for name, kernel in names.items() if _is_kernel(name, kernel)}
    names.update({name: _ObservedKernel(name, kernel) for name, kernel in kernels.items()})
    try:
        results = call(graph, *args)
    finally:
        names.update(kernels)
    observer.add(results)
    return results


def _is_kernel(name: str, value: Any) -> bool:
    is_runnable = callable(value) or hasattr(value, "run")
    return name.startswith(_KERNEL_PREFIXES) and is_runnable and not isinstance(value, _ObservedKernel)


class _ObservedKernel:
    """Runs a generated kernel, which is called if it is C++ and has a method `run` if it is Triton."""

    def __init__(self, name: str, kernel: Any) -> None:
        self._name, self._kernel = name, kernel

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._kernel, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return partial(self._run, self._kernel.run) if name == "run" else getattr(self._kernel, name)

    def _run(self, launch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with no_modes():  # a kernel's first launch times its variants, which a mode would slow down
            result = launch(*args, **kwargs)
        if (observer := current_observer()) is not None:
            observer.add(args, self._name)
        return result
