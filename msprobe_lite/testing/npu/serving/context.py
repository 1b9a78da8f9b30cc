"""Holds the forward context, in which a wrapper finds its layer and the layout of the batch."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.testing.npu.memory import alias

npu: Any = torch.ops.npu
ascend: Any = torch.ops._C_ascend
vllm: Any = torch.ops.vllm
# The module `torch.npu`.
backend: Any = vars(torch)["npu"]


class GraphMode(Enum):
    """How one batch runs."""

    NONE = auto()
    # Attention runs eagerly, between graphs of the other layers.
    PIECEWISE = auto()
    # One graph holds it all, and attention gets its lengths by task updates.
    FULL = auto()


@dataclass(frozen=True)
class Batch:
    """The requests of one step. Those that decode come first. Under a full graph, it includes the padding."""

    # For each request: its tokens in this step, and those together with the ones in the cache.
    query_lengths: list[int]
    lengths: list[int]
    decodes: int
    slots: Tensor
    block_table: Tensor
    # The fixed triangle of the causal sparse modes.
    mask: Tensor
    # The rows of the MLA model's rotary tables for each token, as [tokens, 1, 1, width].
    cos: Tensor
    sin: Tensor

    @property
    def tokens(self) -> int:
        """The number of tokens that attention is given."""
        return sum(self.query_lengths)


@dataclass(frozen=True)
class Task:
    """A call of attention in a full graph. `launch` makes that call again, with the lengths of a batch."""

    handle: Any
    event: Any
    launch: Callable[[Batch], None]


@dataclass
class ForwardContext:
    """What is known of the batch that is running."""

    layers: dict[str, Any]
    # None in the dummy runs in which attention returns zeros.
    batch: Batch | None
    rows: int
    mode: GraphMode
    # What the rows of padding hold where no kernel writes them.
    stale_value: float
    # The tasks of the full graph with this many rows.
    tasks: list[Task] = field(default_factory=list)
    is_capturing: bool = False

    def add_task(self, launch: Callable[..., Any], *tensors: Tensor) -> None:
        """Capture `launch(*tensors, batch)`. In each replay it waits until `update_tasks` has given it new lengths."""
        assert self.batch is not None
        stream, event = backend.current_stream(), backend.ExternalEvent()
        event.wait(stream)
        event.reset(stream)
        backend.graph_task_group_begin(stream)
        launch(*tensors, self.batch)
        # Only the tensors' addresses in the graph's pool are kept.
        self.tasks.append(Task(backend.graph_task_group_end(stream), event, partial(launch, *map(alias, tensors))))

    def update_tasks(self, stream: Any) -> None:
        """Give the batch's lengths to the replay that has just been started, and let it go on."""
        assert self.batch is not None
        with backend.stream(stream):
            for task in self.tasks:
                backend.graph_task_update_begin(stream, task.handle)
                task.launch(self.batch)
                backend.graph_task_update_end(stream)
                task.event.record(stream)


_contexts: list[ForwardContext] = []


def current_context() -> ForwardContext:
    """Return the context of the batch that is running."""
    return _contexts[-1]


@contextlib.contextmanager
def forward_context(context: ForwardContext) -> Iterator[None]:
    """Make this the current context."""
    _contexts.append(context)
    try:
        yield
    finally:
        _contexts.pop()
