"""Opens and closes the windows at the boundaries that the controller reports, in the forward and the backward pass."""

import sys
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from msprobe_lite.capture.context.graph import nodes_made_in
from msprobe_lite.capture.context.modules import ModuleStack, RunningModule
from msprobe_lite.capture.context.steps import StepTracker
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.snapshot.copy_queue import CopyQueue
from msprobe_lite.capture.sources.dispatcher import DispatcherSource
from msprobe_lite.capture.step_policy import StepPolicy
from msprobe_lite.capture.torch_compat.compiler import has_compiled_code
from msprobe_lite.capture.torch_compat.state import in_backward, in_func_transform, next_sequence_nr
from msprobe_lite.capture.windows.cost import CostMeter
from msprobe_lite.capture.windows.rotation import Rotation
from msprobe_lite.capture.windows.window import SECTION_END, Window

# A pipeline runs several forward passes before the first backward pass. So many windows of a section wait for theirs.
_MAX_AWAITING = 2


class SectionKind(Enum):
    """What starts a section. Each section lasts until the next one starts, or until a backward pass."""

    # A model's forward pass, with the loss after it.
    FORWARD = auto()
    # Gradient clipping and unscaling are here.
    AFTER_BACKWARD = auto()
    OPTIMIZER = auto()
    BETWEEN_STEPS = auto()
    # The user has called `session.step()`.
    AFTER_MARK = auto()
    # A graph has been replayed outside any module.
    AFTER_REPLAY = auto()


@dataclass(eq=False)
class _Visit:
    """A window, from the start of its section until its backward calls have run."""

    key: Hashable
    window: Window
    meter: CostMeter
    thread: threading.Thread
    # The stack of running modules of that thread.
    running: list[RunningModule]
    # How many steps had ended when its section started.
    step: int
    # The sequence numbers of the autograd nodes that were made while it was open.
    nodes: range = range(0)
    node_hooks: list[Any] = field(default_factory=list)


class WindowDriver:
    """Turns the sources on for the windows that `Rotation` plans.

    In the forward pass the dispatch mode is on between two boundaries. In the backward pass it is on only inside the
    autograd nodes that were made between them.

    Args:
        rotation: Plans the windows, and is charged for them.
        policy: Says whether the current step has windows.
        update_sources: Tells the sources the new value of `is_active`.
    """

    def __init__(
        self,
        rotation: Rotation,
        policy: StepPolicy,
        update_sources: Callable[[], object],
        *,
        steps: StepTracker,
        modules: ModuleStack,
        pipeline: CapturePipeline,
        dispatcher: DispatcherSource,
        copy_queue: CopyQueue,
    ) -> None:
        self._rotation, self._policy, self._update_sources = rotation, policy, update_sources
        self._steps, self._modules, self._copy_queue = steps, modules, copy_queue
        self._pipeline, self._dispatcher = pipeline, dispatcher
        # Whether the sources should be on.
        self.is_active = False
        # The window of the current section until it closes, and the thread of that section.
        self._current: _Visit | None = None
        self._thread = 0
        self._awaiting_backward: list[_Visit] = []

    @property
    def needs_modules(self) -> bool:
        """Whether the starts and ends of inner modules matter now."""
        return self._current is not None or self.is_active

    @property
    def is_on_this_thread(self) -> bool:
        """Whether the section that started last belongs to the calling thread."""
        return self._thread == threading.get_ident()

    def begin_section(self, kind: SectionKind, owner: Hashable = None, *, ends_backward_windows: bool = False) -> None:
        """End the current section, and plan a window for the one that starts now.

        Args:
            kind: What starts the section.
            owner: Tells sections of one kind apart, as those of two optimizers.
            ends_backward_windows: No backward pass will follow for the windows so far.
        """
        if not self._can_end_section():
            return
        self._end_section()
        key, self._thread = (kind, owner), threading.get_ident()
        step = self._steps.completed
        for visit in [*self._awaiting_backward]:
            if ends_backward_windows or (visit.key == key and (visit.step != step or kind is not SectionKind.FORWARD)):
                self._finish(visit)
        if self._policy.checks_collectives():
            self._pipeline.select_collectives()
            self._set_active(True)
            return
        self._set_active(False)
        if sum(visit.key == key for visit in self._awaiting_backward) >= _MAX_AWAITING:
            return
        is_model = kind is SectionKind.FORWARD
        if window := self._policy.plan_window(
            key, expects_backward=is_model and torch.is_grad_enabled(), is_model=is_model
        ):
            meter = CostMeter(window, self._copy_queue, self._rotation.device_charger(window))
            visit = _Visit(key, window, meter, threading.current_thread(), self._modules.stack.entries, step)
            self._current = visit
            self._at_boundary(visit, None)

    def count_boundary(self) -> bool:
        """Count the start or end of a module, and return whether `on_boundary` has to be called for it.

        This runs for every module up to the window, so it is written for speed.
        """
        visit = self._current
        if visit is None or threading.get_ident() != self._thread:
            return False
        visit.window.boundary += 1
        return self.is_active or visit.window.boundary >= visit.window.position.start

    def on_boundary(self, frame: FrameType) -> None:
        """Open or close the window at the boundary that was counted last. `frame` is the one that calls the hooks."""
        if (visit := self._current) is not None and not in_backward():
            self._at_boundary(visit, frame)

    def on_backward_start(self, roots: Any) -> None:
        """End the current section, and have the mode pushed inside the autograd nodes of the windows."""
        if not self._can_end_section():
            return
        self._end_section()
        self._thread = threading.get_ident()
        for visit in [each for each in self._awaiting_backward if each.thread is threading.current_thread()]:
            began, on_start = perf_counter(), partial(self._pipeline.select_window, visit.meter)
            _remove_hooks(visit)
            visit.node_hooks += self._dispatcher.watch_nodes(nodes_made_in(roots, visit.nodes), on_start)
            visit.window.other_seconds += perf_counter() - began
        if hooked := [visit for visit in self._awaiting_backward if visit.node_hooks]:
            self._pipeline.select_window(hooked[0].meter)
            self._set_active(True)
            self._dispatcher.leave_thread()  # or every node would inherit the mode

    def on_backward_end(self) -> None:
        """Finish the windows whose nodes have run."""
        if not in_backward() and self.is_on_this_thread:
            for visit in [each for each in self._awaiting_backward if each.node_hooks]:
                self._finish(visit)

    def cancel(self) -> None:
        """Drop the windows in progress, when a full step begins or the session ends. The caller updates the sources."""
        visits, self._current, self._awaiting_backward = [self._current, *self._awaiting_backward], None, []
        self.is_active = False
        for visit in filter(None, visits):
            _remove_hooks(visit)
            self._rotation.cancel(visit.window)

    def _at_boundary(self, visit: _Visit, frame: FrameType | None) -> None:
        window = visit.window
        is_inner = frame is not None and bool(self._modules.stack.entries)
        if is_inner and has_compiled_code():  # the hooks of inner modules may run between two compiled graphs
            return
        if window.should_open:
            if frame is not None:
                self._modules.enter_callers_of(frame)
            self._open(visit)
        elif window.start is not None and window.should_close and self._dispatcher.close_window():
            self._close(visit, window.boundary)
            self._set_active(False)

    def _open(self, visit: _Visit) -> None:
        self._pipeline.select_window(visit.meter)
        self._set_active(True)
        if self._dispatcher.sees_calls:
            visit.window.start, visit.nodes = visit.window.boundary, range(next_sequence_nr(), 0)
        else:  # the mode cannot be pushed here, so the next boundary is tried
            self._set_active(False)

    def _close(self, visit: _Visit, end: int) -> None:
        self._current = None
        if visit.window.start is not None:
            # Another thread's sequence number cannot be read.
            is_own = visit.thread is threading.current_thread()
            last = next_sequence_nr() if is_own else sys.maxsize * visit.window.expects_backward
            visit.window.end, visit.nodes = end, range(visit.nodes.start, last)
        self._awaiting_backward.append(visit)
        if not visit.nodes:
            self._finish(visit)

    def _can_end_section(self) -> bool:
        """Return False inside a backward pass or a transform, and while another thread is working on its window."""
        if in_backward() or in_func_transform():
            return False
        if self.is_on_this_thread:
            return True
        busy = [each for each in self._awaiting_backward if each.node_hooks]
        busy += [self._current] if self._current and self._current.running else []
        return not any(visit.thread.is_alive() for visit in busy)

    def _end_section(self) -> None:
        if self._current is not None:
            self._close(self._current, SECTION_END)
            self._set_active(False)

    def _finish(self, visit: _Visit) -> None:
        self._awaiting_backward = [each for each in self._awaiting_backward if each is not visit]
        _remove_hooks(visit)
        self._rotation.finish(visit.window, self._steps.completed)

    def _set_active(self, active: bool) -> None:
        if active != self.is_active:
            self.is_active = active
            self._update_sources()


def _remove_hooks(visit: _Visit) -> None:
    while visit.node_hooks:
        visit.node_hooks.pop().remove()
