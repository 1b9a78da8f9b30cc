"""Finds what to trace of a graph's replay, which runs no hook of the modules in it."""

import weakref
from collections.abc import Sequence

from torch import Tensor, nn

from msprobe_lite.capture.sources.graphs.memory import View

_MAX_GRAPHS = 4096


class ReplayOutputs:
    """Matches the outputs of captured graphs with the models that ran during their capture."""

    def __init__(self) -> None:
        # By the address and the shape of an output that a model returned during a capture.
        self._models: dict[tuple[int, tuple[int, ...]], weakref.ref[nn.Module]] = {}
        # By the id of a graph's list of outputs, which is kept so that the id stays its own.
        self._chosen: dict[int, tuple[Sequence[View], View | None, weakref.ref[nn.Module] | None]] = {}

    def note_captured(self, model: nn.Module, output: Tensor) -> None:
        """Remember where a model that is being captured leaves its output."""
        if len(self._models) < _MAX_GRAPHS:
            self._models[output.data_ptr(), tuple(output.shape)] = weakref.ref(model)

    def find(self, outputs: Sequence[View]) -> tuple[Tensor | None, nn.Module | None]:
        """Return a model's output with that model, or else the graph's last floating-point result without one."""
        if id(outputs) not in self._chosen:
            if len(self._chosen) >= _MAX_GRAPHS:
                self._chosen.clear()
            # Memory from outside the graph may be freed, or be a large cache.
            own = [view for view in reversed(outputs) if view.dtype.is_floating_point and not view.memory.is_external]
            matches = ((view, model) for view in own if (model := self._models.get(_key_of(view))))
            view, model = next(matches, (own[0] if own else None, None))
            self._chosen[id(outputs)] = (outputs, view, model)
        _, view, model = self._chosen[id(outputs)]
        return None if view is None else view.on(view.memory.storage()), None if model is None else model()


def _key_of(view: View) -> tuple[int, tuple[int, ...]]:
    return view.memory.address + view.offset * view.dtype.itemsize, view.shape
