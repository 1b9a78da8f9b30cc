"""Simulates `NPUGraph`, its task groups and external events.

As on a device, a capture runs no kernel, and a replay uses the addresses that the capture saw. A replay stops at an
external event that has not been recorded. Later launches then queue up behind it, and a wait for them is a deadlock.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from msprobe_lite.testing.npu import memory
from msprobe_lite.testing.npu.task_queue import QUEUE

_lock = threading.RLock()


@dataclass
class _Task:
    """A launch, with tensors that keep the memory of the real ones but not their storages."""

    kernel: Callable[..., Any]
    args: Any
    kwargs: Any
    results: list[Any]

    def run(self) -> None:
        results = tree_leaves(self.kernel(*self.args, **self.kwargs))
        for target, result in zip(self.results, results, strict=True):
            if isinstance(target, Tensor) and target.numel() and target.data_ptr() != result.data_ptr():
                values = memory.to_host(target) if memory.is_on_device(target) else target
                values.copy_(memory.to_host(result) if memory.is_on_device(result) else result)
                if memory.is_on_device(target):
                    memory.write_back(target, values)


class ExternalEvent:
    """Simulates `torch.npu.ExternalEvent`."""

    def __init__(self) -> None:
        self.is_recorded = False

    def wait(self, stream: Any = None) -> None:
        """Make the graph that is being captured wait here for the event."""
        assert QUEUE.capturing is not None, "the simulated event can be waited for only in a capture"
        QUEUE.capturing.append(self)

    def reset(self, stream: Any = None) -> None:
        """Do nothing, because the simulated wait resets the event."""

    def record(self, stream: Any = None) -> None:
        """Let a replay that waits for the event go on."""
        self.is_recorded = True
        _advance()


def _advance() -> None:
    """Run the steps that are held up, as far as the next external event that has not been recorded."""
    with _lock, _in_kernel(), _disable_current_modes(), torch.no_grad():
        while QUEUE.held_up:
            if isinstance(step := QUEUE.held_up[0], _Task):
                step.run()
            elif step.is_recorded:
                step.is_recorded = False
            else:
                break
            QUEUE.held_up.popleft()


@contextlib.contextmanager
def _in_kernel(*, is_dropped: bool = False) -> Iterator[None]:
    QUEUE.thread.is_in_kernel, QUEUE.thread.drops_launches = True, is_dropped
    try:
        yield
    finally:
        QUEUE.thread.is_in_kernel = QUEUE.thread.drops_launches = False


class NPUGraph:
    """Simulates `torch.npu.NPUGraph`."""

    def __init__(self) -> None:
        self.steps: list[_Task | ExternalEvent] = []

    def capture_begin(self, pool: Any = None) -> None:
        """Put every launch into the graph, in place of running it."""
        QUEUE.capturing = self.steps = []

    def capture_end(self) -> None:
        """End the capture."""
        QUEUE.capturing = None

    def replay(self) -> None:
        """Run the captured kernels, up to an external event that has not been recorded."""
        QUEUE.held_up += self.steps
        _advance()


@contextlib.contextmanager
def graph(npu_graph: NPUGraph, pool: Any = None) -> Iterator[None]:
    """Simulate `torch.npu.graph`."""
    npu_graph.capture_begin(pool)
    try:
        yield
    finally:
        npu_graph.capture_end()


def _end_group(_stream: Any) -> _Task:
    task = QUEUE.capturing[-1] if QUEUE.capturing else None
    assert isinstance(task, _Task), "a task group needs a launch"
    return task


# As in torch_npu, the public functions call those of the module `torch.npu.graphs`.
graphs = SimpleNamespace(
    _graph_task_group_begin=lambda stream: None,
    _graph_task_group_end=_end_group,
    _graph_task_update_begin=lambda stream, handle: setattr(QUEUE.thread, "updated", handle),
    _graph_task_update_end=lambda stream: setattr(QUEUE.thread, "updated", None),
)


def register() -> None:
    """Add the graphs to the module `torch.npu`."""

    def calling(name: str) -> Callable[..., Any]:
        return lambda *args: getattr(graphs, name)(*args)

    names = vars(sys.modules["torch.npu"])
    names.update(NPUGraph=NPUGraph, ExternalEvent=ExternalEvent, graph=graph, graphs=graphs)
    names.update({name.removeprefix("_"): calling(name) for name in vars(graphs)})


def capturable(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Return a kernel whose launch joins a capture, rewrites a task, or queues up behind a replay."""

    def launch(*args: Any, **kwargs: Any) -> Any:
        if QUEUE.thread.is_in_kernel or not (QUEUE.capturing is not None or QUEUE.held_up or QUEUE.thread.updated):
            return kernel(*args, **kwargs)
        with _lock:
            with _in_kernel(is_dropped=True):
                result = kernel(*args, **kwargs)
                task = _Task(kernel, *tree_map_only(Tensor, _by_address, (args, kwargs, tree_leaves(result))))
            reads_on_host = result is not None and not any(map(memory.is_on_device, task.results))
            if reads_on_host and not kwargs.get("non_blocking"):
                QUEUE.wait()
            if (updated := QUEUE.thread.updated) is not None:
                updated.kernel, updated.args, updated.kwargs = kernel, task.args, task.kwargs
            elif QUEUE.capturing is not None:
                QUEUE.capturing.append(task)
            else:
                QUEUE.held_up.append(task)
                _advance()
        return result

    return launch


def _by_address(tensor: Tensor) -> Tensor:
    return memory.alias(tensor) if memory.is_on_device(tensor) else tensor if tensor.dim() else tensor.clone()
