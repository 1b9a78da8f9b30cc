"""Runs the modules of a captured graph eagerly, in place of its replays."""

import weakref
from collections.abc import Callable
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.monitors.unseen_writes import Place
from msprobe_lite.capture.sources.graphs.source import graph_classes
from msprobe_lite.capture.torch_compat.patching import Patch
from msprobe_lite.capture.torch_compat.state import no_modes, storage_id
from msprobe_lite.diagnose.changes.base import dense, describe_line
from msprobe_lite.diagnose.changes.readings import Readings
from msprobe_lite.diagnose.events import Request
from msprobe_lite.records.result import api_name
from msprobe_lite.records.tree import tensors_in


class _Part(NamedTuple):
    """An outermost module's call in a capture, or an operator's call between two of those."""

    run: Any
    args: Args
    kwargs: Kwargs
    result: Any


class _Launch(NamedTuple):
    """An operator call with its arguments that are no tensors, as in `Aten.mul(0.5)`."""

    text: str
    place: Place


class NoGraphs(Readings):
    """Runs the Python code of a graph's modules again for each replay, and copies the results to where the graph would.

    A graph that records gradients, or that allocates outside its modules for a kernel that we cannot see, is replayed.
    """

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._graphs = weakref.WeakKeyDictionary[Any, tuple[list[_Part], list[_Launch]]]()
        self._patched: set[type] = set()
        # Of the capture or the eager run that is in progress.
        self._parts: list[_Part] | None = None
        self._launches: list[_Launch] | None = None
        self._depth, self._can_run_eagerly = 0, True

    def patch(self) -> None:
        """Patch the graph classes, also those that are loaded later."""
        self.pipeline.add_accelerator_listener(self._patch)
        self._patch()

    def run_call(self, kernel: Kernel, args: Args, kwargs: Kwargs, place: Place) -> Any:
        """Run the call, and note it if it is a part of a graph."""
        result = super().run_call(kernel, args, kwargs, place)
        is_on_device = not all(each.is_cpu for each in tensors_in([args, kwargs, result]))
        if self._launches is not None and is_on_device and not kernel.allocates:
            plain = [each for each in tree_leaves((args, kwargs)) if isinstance(each, bool | int | float | str)]
            self._launches.append(_Launch(f"{api_name(kernel.name)}({', '.join(map(repr, plain))})", place))
        if self._parts is not None and is_on_device and not self._depth:
            self._can_run_eagerly &= not kernel.allocates and place.phase == "forward"
            self._parts += [_Part(kernel.op, args, kwargs, result)] if kernel.spec.computes else []
        return result

    def _patch(self) -> None:
        for graph_class in set(graph_classes().values()) - self._patched:
            self._patched.add(graph_class)
            for name, around in {"capture_begin": self._begin, "capture_end": self._end, "replay": self._run}.items():
                Patch(graph_class, name, around)

    def _begin(self, begin: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = begin(graph, *args, **kwargs)
        self._parts, self._launches, self._can_run_eagerly = [], [], True
        self._module_patch = Patch(nn.Module, "_call_impl", self._call_module)
        return result

    def _call_module(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            result = call(module, *args, **kwargs)
        finally:
            self._depth -= 1
        if self._parts is not None and not self._depth:
            self._parts.append(_Part(torch.no_grad()(module), args, kwargs, result))
            self._can_run_eagerly &= not (module.training and any(each.requires_grad for each in tensors_in(result)))
        return result

    def _end(self, end: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._module_patch.remove()
        if self._can_run_eagerly and self._parts and self._launches:
            self._graphs[graph] = self._parts, self._launches
        self._parts = self._launches = None
        return end(graph, *args, **kwargs)

    def _run(self, replay: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        if graph not in self._graphs:
            return replay(graph, *args, **kwargs)
        parts, captured = self._graphs[graph]
        launches: list[_Launch] = []
        self._launches = launches
        try:
            for part in parts:
                _copy_results(part.result, part.run(*part.args, **part.kwargs))
        finally:
            self._launches = None
        self._compare(captured, launches)
        self.pipeline.on_replay(id(graph), [])
        return None

    def _compare(self, captured: list[_Launch], now: list[_Launch]) -> None:
        """Note the first call inside a module that the Python code makes in another way than during the capture."""
        captured, now = ([each for each in launches if each.place.location[0]] for launches in (captured, now))
        for old, new in zip_longest(captured, now):
            if old is None or new is None or old.text != new.text:
                place, texts = (new or old).place, [each.text if each else "no call" for each in (old, new)]
                message = f"the graph has captured {texts[0]} at {describe_line(place)}, where the code now makes"
                return self.observe(self.origin(place), f"{message} {texts[1]}")
        return None


def _copy_results(captured: Any, new: Any) -> None:
    pairs: zip[tuple[Tensor, Tensor]] = zip(dense(tensors_in(captured)), dense(tensors_in(new)), strict=False)
    with no_modes(), torch.inference_mode():
        for target, values in pairs:
            if storage_id(target) != storage_id(values) and target.shape == values.shape:
                target.data.copy_(values)
