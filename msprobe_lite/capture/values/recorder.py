"""Chooses the steps whose values are recorded, passes their events to a timeline, and sends the result."""

from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor, nn

from msprobe_lite.capture import devices
from msprobe_lite.capture.call_filter import STEP_VALUES
from msprobe_lite.capture.context.modules import ModuleStack
from msprobe_lite.capture.context.steps import StepTracker
from msprobe_lite.capture.kernel import Args, Kwargs
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.snapshot.copy_queue import CopyQueue
from msprobe_lite.capture.stats import CaptureStats
from msprobe_lite.capture.torch_compat.compiler import is_compiling
from msprobe_lite.capture.torch_compat.state import (
    in_backward,
    in_fake_mode,
    in_func_transform,
    is_jit_tracing,
    no_modes,
)
from msprobe_lite.capture.values.naming import unwrap, unwrapped_path
from msprobe_lite.capture.values.pending import PendingValues
from msprobe_lite.capture.values.timeline import Timeline
from msprobe_lite.operators.schema import Overload
from msprobe_lite.records.module_values import DEFAULT_VALUE_STEPS, MAX_VALUE_STEPS, StepValues
from msprobe_lite.records.trace import TraceChunk

SendValues = Callable[[StepValues | TraceChunk, bytes], None]


class ValueRecorder:
    """Records the values of the first checked step, and of the steps that the user has named.

    An internal error discards the step and is counted. Only an exception that belongs to the user is raised.

    Args:
        options: Names the steps, and may exclude `Step.values`.
        modules: Gives each module's path.
        steps: Gives the current step's number.
        stats: Receives the internal errors.
        copy_queue: Has the samples read once they have reached the host.
        send: Receives each step's values and its sampled numbers. With None, nothing is recorded.

    Attributes:
        steps_sent: How many steps have been sent.
    """

    def __init__(
        self,
        options: CaptureOptions,
        modules: ModuleStack,
        steps: StepTracker,
        stats: CaptureStats,
        copy_queue: CopyQueue,
        send: SendValues | None,
    ) -> None:
        self._options, self._modules, self._steps = options, modules, steps
        self._stats, self._copy_queue, self._send = stats, copy_queue, send
        self._recorded_steps: set[int] = set()
        self._timeline: Timeline | None = None
        # Steps that have ended, and whose copies are not queued yet.
        self._ended: list[Timeline] = []
        self._has_trained = False
        # Whether a timeline is open. Not a property, since it is read for every operator call.
        self.is_recording = False
        self.steps_sent = 0

    def on_module_start(self, module: nn.Module, args: Any, frame: FrameType, is_checked: bool) -> None:
        """Sample a module's inputs, and first start a timeline if this step is wanted.

        `frame` is the one that calls the forward hooks, and `is_checked` tells whether operator calls are seen.
        """
        if self._timeline is None and is_checked and self._is_wanted() and not (in_backward() or _is_traced()):
            self._recorded_steps.add(self._steps.number)
            self._timeline, self.is_recording = Timeline(self._steps.number, self._has_trained, self._run_guarded), True
        if self._timeline is not None:
            self._run_guarded(self._enter, self._timeline, module, args, frame, is_checked)

    def on_module_end(self, module: nn.Module, output: Any) -> None:
        """Sample a module's outputs, and register the hooks that will sample its gradients."""
        if self._timeline is not None:
            self._run_guarded(self._timeline.leave_module, unwrap(module), output)

    def on_operator(self, op: Overload, args: Args, kwargs: Kwargs) -> None:
        """Note an operator that is about to run."""
        try:
            if self._timeline is not None:
                self._timeline.add_operator(op, args, kwargs)
        except Exception as error:
            self._discard(error)

    def on_optimizer_step(self, optimizer: Any) -> None:
        """Sample the weights' gradients before the optimizer uses them."""
        self._has_trained = True
        if self._timeline is not None:
            # If the optimizer steps inside the backward pass, the other gradients are not complete yet.
            parameters: list[Tensor] = [each for group in optimizer.param_groups for each in group["params"]]
            self._run_guarded(self._timeline.sample_weight_gradients, parameters if in_backward() else None)

    def flush(self) -> None:
        """End the step, and queue the copies of its samples. During graph capture, they wait for the next flush."""
        if self._timeline is not None:
            self._run_guarded(self._timeline.sample_weight_gradients)
        if (timeline := self._timeline) is not None:  # an error has not discarded it
            self._ended, self._timeline, self.is_recording = [*self._ended, timeline], None, False
        for timeline in list(self._ended):
            self._run_guarded(self._queue_copies, timeline)

    def _is_wanted(self) -> bool:
        """Return whether to record this step. The later steps of `auto` depend on timing, and differ between runs."""
        options, number, recorded = self._options, self._steps.number, self._recorded_steps
        is_named = options.sample_all if options.steps is None else number in options.steps
        limit = MAX_VALUE_STEPS if options.include else DEFAULT_VALUE_STEPS
        is_in_both_runs = not recorded or (is_named and number not in recorded and len(recorded) < limit)
        return is_in_both_runs and self._send is not None and options.includes(STEP_VALUES)

    def _enter(self, timeline: Timeline, module: nn.Module, args: Any, frame: FrameType, is_checked: bool) -> None:
        module = unwrap(module)
        path = self._modules.path_in_model(module)
        # Torch passes no keyword arguments to a global hook, but the hook's caller has them.
        kwargs = frame.f_locals.get("kwargs") or {}
        timeline.enter_module(module, None if path is None else unwrapped_path(path), frame, args, kwargs, is_checked)

    def _queue_copies(self, timeline: Timeline) -> None:
        sources = timeline.sampled_devices()
        if any(map(devices.is_capturing_graph, sources)):
            return
        self._ended.remove(timeline)
        try:
            if sources:
                pending = PendingValues(timeline)
                self._copy_queue.on_complete(sources, lambda: self._send_values(pending))
        finally:
            timeline.close()

    def _send_values(self, pending: PendingValues) -> None:
        with no_modes():
            values, numbers = pending.read()
        assert self._send is not None
        self._send(values, numbers)
        self.steps_sent += 1

    def _run_guarded(self, action: Callable[..., None], *arguments: Any) -> None:
        try:
            if not (is_compiling() or _is_traced()):
                with no_modes():
                    action(*arguments)
        except Exception as error:
            self._discard(error)

    def _discard(self, error: Exception) -> None:
        """Drop the current step, since a timeline with a missing event would blame the wrong module."""
        timeline, self._timeline, self.is_recording = self._timeline, None, False
        if timeline is not None:
            timeline.close()
        self._stats.internal_error("recording a step's values", error)


def _is_traced() -> bool:
    """Return whether our calls would become a part of the user's graph, or would meet tensors without data."""
    return in_func_transform() or is_jit_tracing() or in_fake_mode()
