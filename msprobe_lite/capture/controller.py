"""Follows modules and optimizers through torch's hooks, and turns the sources on and off at step boundaries."""

import logging
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from msprobe_lite.capture import devices, ranks
from msprobe_lite.capture.call_filter import STEP_VALUES
from msprobe_lite.capture.context.framework_updates import Update, UpdateHooks
from msprobe_lite.capture.context.module_hooks import ModuleHooks
from msprobe_lite.capture.context.modules import ModuleStack, is_capture_disabled
from msprobe_lite.capture.context.passes import RunningPasses, describe_pass, inputs_of
from msprobe_lite.capture.context.steps import StepTracker
from msprobe_lite.capture.invariants.context import CheckContext
from msprobe_lite.capture.invariants.monitor import InvariantMonitor
from msprobe_lite.capture.monitors.screen_support import ScreenSupport
from msprobe_lite.capture.monitors.step_warnings import StepInfo, StepWarnings
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.padding import Padding, rows_of
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.sampling.kinds import Batch
from msprobe_lite.capture.sampling.sampler import Sampler
from msprobe_lite.capture.sampling.scheduler import StepScheduler
from msprobe_lite.capture.snapshot.copy_queue import CopyQueue
from msprobe_lite.capture.sources.base import Source
from msprobe_lite.capture.sources.collectives import CollectiveSource
from msprobe_lite.capture.sources.dispatcher import DispatcherSource
from msprobe_lite.capture.sources.graphs.memory import View
from msprobe_lite.capture.stats import CaptureStats, Sink
from msprobe_lite.capture.step_policy import StepPolicy
from msprobe_lite.capture.step_state import StepState
from msprobe_lite.capture.torch_compat import training_hooks
from msprobe_lite.capture.torch_compat.compiler import is_compiling, never_compiled
from msprobe_lite.capture.torch_compat.ddp_teardown import pause_before_freeing
from msprobe_lite.capture.torch_compat.state import in_backward, in_fake_mode, in_func_transform, is_jit_tracing
from msprobe_lite.capture.torch_compat.subclasses import allow_subclasses
from msprobe_lite.capture.trace.gradients import GradientMonitor
from msprobe_lite.capture.trace.norms import NormLauncher
from msprobe_lite.capture.trace.readback import Readback
from msprobe_lite.capture.trace.recorder import TraceRecorder
from msprobe_lite.capture.values.recorder import SendValues, ValueRecorder
from msprobe_lite.capture.window_driver import SectionKind, WindowDriver
from msprobe_lite.capture.windows.rotation import Rotation
from msprobe_lite.records.gaps import GRADIENT_CHECK_OP, UnseenWork
from msprobe_lite.records.result import api_name
from msprobe_lite.records.tally import Tally
from msprobe_lite.util import interrupts

log = logging.getLogger(__name__)


class CaptureController:
    """Builds the capture layer of one session, and drives it from torch's module and optimizer hooks.

    A boundary is a point where the state of the step may change: the start of an outermost forward pass, the start or
    end of an optimizer's step, and `mark_step`. There the controller asks `StepPolicy` for the state, and tells it to
    every source. The same points, and the backward pass, divide a step into the sections in which `WindowDriver`
    opens windows.

    Args:
        models: Supply module names and step boundaries. May be empty.
        options: What to check.
        sink: Takes the captured calls.
        on_step: Called when a step has ended.
        send_values: Takes a step's sampled activations, and the trace. Without it, neither is recorded.
        sources: Further sources. The dispatcher and the collectives are always there.

    Example:
        controller = CaptureController([model], CaptureOptions(), sink, on_step=lambda: None)
        controller.start()
        train(model)
        controller.stop()
        controller.finish()
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        options: CaptureOptions,
        sink: Sink,
        on_step: Callable[[], None],
        send_values: SendValues | None = None,
        sources: Sequence[Source] = (),
    ) -> None:
        self._options, self._on_step = options, on_step
        self._modules, self._steps = modules, steps = ModuleStack(models), StepTracker()
        self._stats = stats = CaptureStats(sink)
        self._copy_queue = copy_queue = CopyQueue(partial(stats.internal_error, "reading a copy"))
        sampler, screen_support = Sampler(options), ScreenSupport(stats, copy_queue)
        self._sampler, self._flushed_step = sampler, sampler.step
        self._rotation = rotation = Rotation(options)
        scheduler, environment = StepScheduler(options.overhead), _Environment(sink, stats)
        self._policy = StepPolicy(options, steps, sampler, scheduler, rotation, environment)
        self._checks_gradients = not options.excludes(GRADIENT_CHECK_OP)
        norms = NormLauncher(readback := Readback(copy_queue), screen_support, modules)
        self._trace = TraceRecorder(readback, norms, modules, send_values if options.includes(STEP_VALUES) else None)
        step_warnings = StepWarnings(stats, self._policy.request_extra_step, self._checks_gradients)
        self._gradients = GradientMonitor(step_warnings, readback, norms, modules, self._trace)
        self._values = ValueRecorder(options, modules, steps, stats, copy_queue, send_values)
        self._pipeline = CapturePipeline(
            options,
            sink,
            modules=modules,
            steps=steps,
            policy=self._policy,
            sampler=sampler,
            stats=stats,
            copy_queue=copy_queue,
            screen_support=screen_support,
            values=self._values,
        )
        self._pipeline.on_replay = partial(self._run_guarded, self._on_replay)
        collectives = CollectiveSource(options, copy_queue)
        self._dispatcher = DispatcherSource(collectives)
        context = CheckContext(options, modules, steps, stats, copy_queue)
        self._invariants = InvariantMonitor(options, context, self._policy, rotation.charge)
        self._sources = (self._dispatcher, collectives, self._invariants, *sources)
        self._windows = WindowDriver(
            rotation,
            self._policy,
            self._update_sources,
            steps=steps,
            modules=modules,
            pipeline=self._pipeline,
            dispatcher=self._dispatcher,
            copy_queue=copy_queue,
        )
        for model in models:
            self._pipeline.note_model(model)
            self._gradients.track(model)
        self._hooks: list[Any] = []
        self._module_hooks = ModuleHooks(self._before_module, self._after_module)
        self._update_hooks = UpdateHooks(
            partial(self._run_guarded, self._on_update_start), partial(self._run_guarded, self._on_update_end)
        )
        self._last_model: weakref.ref[nn.Module] | None = None
        # Whether the step is checked in full, and whether the sources are on for that or for a window.
        self._is_checking = self._follows_modules = False
        self._has_logged_patterns = self._has_seen_optimizer = self._optimizer_has_closure = False
        self._new_passes = RunningPasses()
        # The thread whose modules give the values of this step.
        self._values_thread: int | None = None
        # The id of the optimizer that stepped last.
        self._last_optimizer: int | None = None
        # What the current step does, if a server has said so.
        self.batch: Batch | None = None

    def start(self, *, on_main_thread: bool = False) -> None:
        """Start checking the calling thread now, and every other one from its start or its next boundary on.

        With `on_main_thread`, a calling thread that is not the main one counts as any other.
        """
        # Hooks on the modules themselves would be copied and pickled with them, and would turn off fast paths.
        warnings.filterwarnings("ignore", "Using `torch.compile\\(module\\)` when there are global hooks")
        for source in self._sources:
            source.install(self._pipeline)
        self._add_hooks()
        self._update_sources()
        if on_main_thread and threading.current_thread() is not threading.main_thread():
            self._dispatcher.leave_thread()
        else:
            self._dispatcher.bind_thread()
            self._dispatcher.enter_block()

    def stop(self) -> None:
        """Capture nothing from now on. The mode and the hooks go now, or at the first boundary where that is safe."""
        self._policy.stop()
        self._pipeline.lock = threading.RLock()  # after a fork, a thread that is gone may hold the old one
        for source in self._sources:
            source.uninstall()
        self._on_boundary()

    def finish(self, timeout: float | None = None) -> None:
        """Wait until every captured call has gone to the sink. Call this after `stop`, or while nothing computes.

        Raises:
            RuntimeError: The device has failed, and would not tell the user again.
        """
        flushes = (self._pipeline.flush, self._gradients.finish, self._values.flush)
        self._flushed_step = self._sampler.step
        try:
            for source in self._sources:
                source.finish()
            for flush in (*(source.flush for source in self._sources), *flushes):
                self._run_guarded(flush)
            undelivered = self._copy_queue.finish(timeout)
            self._stats.dropped += undelivered
        except RuntimeError as error:
            if interrupts.is_from_signal_handler(error):
                raise
            self._stats.add_problem("the device failed before the last calls were read from it")
            if not devices.repeats_failures():
                raise
        finally:
            abandoned = self._copy_queue.abandon()
            self._stats.dropped += abandoned

    def poll(self) -> None:
        """Send the calls that the device has copied by now. On a thread that does not train, this does nothing."""
        if self._dispatcher.has_thread_trained:
            self._run_guarded(self._copy_queue.poll)

    def tally(self) -> Tally:
        """Return the totals so far."""
        rotations, rotation_steps = self._rotation.progress(self._steps.completed)
        tally = replace(self._pipeline.tally(), rotations=rotations, rotation_steps=rotation_steps)
        tally = replace(tally, invariants=self._invariants.counts)
        if not self._checks_gradients:
            tally = replace(tally, excluded_gaps=(*tally.excluded_gaps, api_name(GRADIENT_CHECK_OP)))
        if self._policy.has_missed_a_kind:
            tally = replace(tally, lost=(*tally.lost, "the calls of a new kind of step"))
        return tally

    def mark_step(self, number: int | None) -> None:
        """End the current step, and turn step detection off. `number` is the number of the step that begins."""
        self._steps.mark(number, started=self._policy.has_checked_a_call)
        self._run_guarded(self._on_mark)

    def add_models(self, models: Sequence[nn.Module]) -> None:
        """Name the modules of models that were not known at the start."""
        self._run_guarded(self._on_models, models)

    def suspend(self) -> None:
        """Check nothing and count no step until the matching `resume`. Graphs are still noted for their later runs."""
        with self._pipeline.lock:
            self._policy.suspend()
        # This ends the open window, so that its section moves on. None is planned now.
        self._run_guarded(self._windows.begin_section, SectionKind.BETWEEN_STEPS)
        self._run_guarded(self._update_sources)

    def resume(self) -> None:
        """Undo one `suspend`."""
        with self._pipeline.lock:
            self._policy.resume()
        self._run_guarded(self._update_sources)

    def begin_batch(self, batch: Batch) -> None:
        """Begin a step of an inference server on the calling thread, and check it in full if it is of a new kind."""
        self._run_guarded(self._on_batch_start, batch)

    def end_batch(self) -> None:
        """End the step that `begin_batch` has begun, if any."""
        self._run_guarded(self._on_batch_end)

    def forget_kinds(self) -> None:
        """Treat every kind of work as new again, because what has been checked was a dummy run."""
        self._policy.forget_kinds()

    @property
    def has_unsent_calls(self) -> bool:
        """Whether `finish` has captured calls to wait for."""
        return self._copy_queue.backlog > 0

    @property
    def has_unsent_full_step(self) -> bool:
        """Whether a step has been checked in full since the last `finish`."""
        return self._flushed_step < self._sampler.step

    def request_step(self) -> None:
        """Check one of the next steps in full."""
        self._policy.request_step()

    def report_unchecked_process(self, description: str) -> None:
        """Report another process that has computed without being checked."""
        self._pipeline.report_blind_spot(UnseenWork.PROCESS, description)

    def report_blind_spot(self, kind: UnseenWork, description: str) -> None:
        """Report work that runs where no source can see it."""
        self._pipeline.report_blind_spot(kind, description)

    def report_problem(self, description: str) -> None:
        """Make the run incomplete, for the reason that this sentence gives."""
        self._stats.add_problem(description)

    def report_internal_error(self, where: str, error: Exception) -> None:
        """Count an exception in our own code, or raise it again if it is the user's."""
        self._stats.internal_error(where, error)

    def training_threads(self) -> set[threading.Thread]:
        """Return the other living threads that have run a model or an optimizer."""
        return self._dispatcher.other_threads(only_trained=True)

    def enter_thread(self) -> None:
        """Start checking the calling thread now, without waiting for its next boundary."""
        self._dispatcher.bind_thread()
        self._dispatcher.enter_thread()

    def leave_thread(self) -> None:
        """Stop checking the calling thread until its next boundary."""
        self._dispatcher.leave_thread()

    # Torch's hooks.

    def _add_hooks(self) -> None:
        self._hooks = [
            register_optimizer_step_pre_hook(self._before_optimizer),
            register_optimizer_step_post_hook(self._after_optimizer),
            training_hooks.around_backward(
                partial(self._run_guarded, self._on_backward_start), partial(self._run_guarded, self._on_backward_end)
            ),
            *training_hooks.around_inference_mode(self._dispatcher.around_inference_mode),
            training_hooks.on_loss_scaler(partial(self._run_guarded, self._on_loss_scaler)),
            *allow_subclasses(),
            self._update_hooks,
        ]
        self._module_hooks.add()

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._module_hooks.remove()

    @never_compiled
    def _before_module(self, module: nn.Module, args: Any, frame: FrameType) -> None:
        is_boundary = self._windows.count_boundary()
        if is_boundary or self._follows_modules or not self._modules.is_inner(module):
            self._run_guarded(self._on_module_start, module, args, frame, is_boundary)

    @never_compiled
    def _after_module(self, module: nn.Module, output: Any, frame: FrameType) -> None:
        is_boundary = self._windows.count_boundary()
        if is_boundary or self._follows_modules or not self._modules.is_inner(module):
            self._run_guarded(self._on_module_end, module, output, frame, is_boundary)

    def _before_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_compiling():
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            self._run_guarded(self._on_optimizer_start, optimizer, sys._getframe(1), has_closure)

    def _after_optimizer(self, optimizer: Any, _args: Any, _kwargs: Any) -> None:
        if not is_compiling():
            self._run_guarded(self._on_optimizer_end, optimizer, sys._getframe(1))

    @never_compiled
    def _run_guarded(self, action: Callable[..., object], *arguments: Any) -> None:
        """Run an action so that an exception in it is counted, and does not reach the user's code."""
        try:
            # `torch.jit.trace` would warn about each tensor that we read.
            if not (is_capture_disabled() or is_jit_tracing()):
                with self._pipeline.lock:
                    action(*arguments)
        except Exception as error:
            self._stats.internal_error("following modules and steps", error)

    # What happens in training.

    def _on_module_start(self, module: nn.Module, args: Any, frame: FrameType, is_window_boundary: bool) -> None:
        if not (self._dispatcher.has_thread_trained or self._modules.stack.entries or in_backward()):
            self._modules.enter_callers_of(frame)  # the thread's model may have started while the hooks were paused
        if is_outermost := self._modules.is_outermost(frame):
            pause_before_freeing(module)
        if is_window_boundary:
            self._windows.on_boundary(frame)
        if is_outermost and self.batch is not None and self._modules.path_in_model(module) == "":
            rows = rows_of(inputs_of(args, frame)) or self.batch.graph_size
            self._pipeline.padding = Padding.of(self.batch.tokens, rows)
        if self._modules.enter(module, frame) and self._policy.is_on:
            self._on_model_start(module, args, frame)
        elif is_outermost:
            self._on_boundary()
        if self._invariants.needs_modules:
            self._invariants.on_module_start(module, args, frame)
        if self._records_values_here():
            self._values.on_module_start(module, args, frame, self._is_checking and self._dispatcher.sees_calls)
        self._pause_module_hooks_if_idle()

    def _on_module_end(self, module: nn.Module, output: Any, frame: FrameType, is_window_boundary: bool) -> None:
        if self._invariants.needs_modules:
            self._invariants.on_module_end(module, output)
        self._modules.leave(module)
        is_outermost = not self._modules.stack.entries
        if is_outermost and self._follows_modules:
            self._trace.note_if_captured(module, output)
        if is_outermost and not in_backward() and self._monitors_gradients_here():
            real_rows = padding.cut(output) if (padding := self._pipeline.padding) else output
            self._gradients.on_forward_end(self._step_info(), module, real_rows, self._policy.gradient_bytes())
        if self._records_values_here():
            self._values.on_module_end(module, output)
        if is_window_boundary:
            self._windows.on_boundary(frame)
        self._pause_module_hooks_if_idle()

    def _on_model_start(self, model: nn.Module, args: Any, frame: FrameType) -> None:
        self._gradients.track(model)
        self._update_hooks.add()
        self._dispatcher.bind_thread()
        grad_enabled = torch.is_grad_enabled()
        self._policy.on_forward(is_repeat=self._steps.on_model_start(model), grad_enabled=grad_enabled)
        # Backward calls get their modules from their forward pass, so an extra step does not begin between the two.
        self._on_boundary(may_start_step=not self._steps.is_pipelined)
        # Without an optimizer, the second forward pass is often another kind of work: the first step of decoding.
        is_second = self._steps.completed == 1 and not self._has_seen_optimizer and not grad_enabled
        mode, shapes = describe_pass(model, args, frame)
        if self.batch is None and self._policy.select_if_new_kind(mode, shapes, is_new=is_second):
            self._on_boundary()
            self._new_passes.add(self._modules.stack.entries)
        if self._invariants.on_model_start(model, args, frame):
            self._update_sources()
        self._last_model = weakref.ref(model)
        if self._trace.is_on and self._monitors_gradients_here():
            self._trace.on_model_start(self._step_info(), model, args, frame, self._pipeline.padding)
        self._windows.begin_section(SectionKind.FORWARD, (id(model), grad_enabled))

    def _on_replay(self, graph_id: int, outputs: Sequence[View]) -> None:
        """Treat a replay outside any module like a model's forward pass. It runs no hook of the modules in it."""
        if self._modules.current is None and not in_backward() and self._policy.is_on:
            self._dispatcher.bind_thread()
            self._steps.on_replay(graph_id)
            self._on_boundary(may_start_step=True)
            if self._monitors_gradients_here() and not self._must_leave_alone():
                self._trace.on_replay(self._step_info(), outputs, self._pipeline.padding, self._policy.gradient_bytes())
            self._windows.begin_section(SectionKind.AFTER_REPLAY)

    def _on_optimizer_start(self, optimizer: Any, frame: FrameType, has_closure: bool) -> None:
        is_outermost = not self._steps.in_torch_optimizer
        self._steps.on_optimizer_start(optimizer, frame, has_closure)
        if not in_backward():
            self._dispatcher.bind_thread()
        self._has_seen_optimizer = True
        self._policy.on_optimizer_start()
        self._on_boundary(in_optimizer_hook=True)
        self._optimizer_has_closure = has_closure
        if is_outermost and not has_closure:
            self._on_gradients_ready(optimizer)
            if self._is_checking and self._dispatcher.sees_calls and not in_backward():
                self._pipeline.unseen_writes.on_optimizer_start(optimizer)
        if is_outermost and not self._steps.update_name:
            self._windows.begin_section(SectionKind.OPTIMIZER, id(optimizer), ends_backward_windows=not has_closure)

    def _on_optimizer_end(self, optimizer: Any, frame: FrameType) -> None:
        if self._optimizer_has_closure:  # the closure has only now computed the gradients
            self._on_gradients_ready(optimizer)
        self._steps.on_optimizer_end(optimizer, frame)
        if not self._steps.in_torch_optimizer:
            self._pipeline.unseen_writes.on_optimizer_end(
                was_in_sight=self._is_checking and self._dispatcher.sees_calls
            )
        self._last_optimizer = id(optimizer)
        self._on_boundary(in_optimizer_hook=True)
        if not self._steps.optimizer_name:
            self._windows.begin_section(SectionKind.BETWEEN_STEPS, ends_backward_windows=True)

    def _on_update_start(self, update: Update) -> None:
        self._steps.on_update_start(update.name, id(update.owner))
        self._dispatcher.bind_thread()
        self._has_seen_optimizer = True
        self._policy.on_optimizer_start()
        self._on_boundary()
        self._gradients.on_update_start(update)
        self._invariants.on_update(update.owner)
        if update.has_dynamic_scale:
            self._pipeline.note_loss_scaler()
        self._windows.begin_section(SectionKind.OPTIMIZER, id(update.owner), ends_backward_windows=True)

    def _on_update_end(self, update: Update, has_returned: bool) -> None:
        step = self._step_info()
        self._steps.on_update_end(id(update.owner), has_returned)
        if has_returned and self._monitors_gradients_here():
            self._gradients.on_update_end(step, update)
        self._last_optimizer = id(update.owner)
        self._on_boundary()
        self._windows.begin_section(SectionKind.BETWEEN_STEPS, ends_backward_windows=True)

    def _on_gradients_ready(self, optimizer: Any) -> None:
        self._values.on_optimizer_step(optimizer)
        if not self._steps.update_name:
            self._invariants.on_update(optimizer)
        if self._monitors_gradients_here():
            self._gradients.on_optimizer_step(self._step_info(), optimizer, self._policy.gradient_bytes())

    def _on_mark(self) -> None:
        self._on_boundary()
        self._windows.begin_section(SectionKind.AFTER_MARK, ends_backward_windows=True)

    def _on_models(self, models: Sequence[nn.Module]) -> None:
        self._modules.add_models(models)
        for model in models:
            self._pipeline.note_model(model)

    def _on_batch_start(self, batch: Batch) -> None:
        self._on_batch_end()
        self._dispatcher.bind_thread()
        self._steps.on_batch_start()
        self.batch, self._pipeline.padding = batch, Padding.of(batch.tokens, batch.graph_size)
        self._on_boundary(may_start_step=True)
        self._policy.on_batch(batch)
        self._on_mark()

    def _on_batch_end(self) -> None:
        if self.batch is not None:
            self.batch = self._pipeline.padding = None
            self._steps.on_batch_end()
            self._on_boundary()
            self._windows.begin_section(SectionKind.BETWEEN_STEPS, ends_backward_windows=True)

    def _on_backward_start(self, roots: Any) -> None:
        self._steps.on_backward_start(roots)
        self._invariants.on_backward_start(roots)
        self._dispatcher.avoid_nodes(roots)
        self._windows.on_backward_start(roots)

    def _on_backward_end(self, roots: Any, returned: Any) -> None:
        # The compiler differentiates tensors that have no data.
        if not (in_backward() or in_fake_mode()) and self._monitors_gradients_here():
            self._gradients.on_backward_end(self._step_info(), roots, returned, self._policy.gradient_bytes())
        self._invariants.on_backward_end()
        self._windows.on_backward_end()
        self._windows.begin_section(SectionKind.AFTER_BACKWARD)

    def _on_loss_scaler(self, scaler: Any, updates: bool) -> None:
        self._pipeline.note_loss_scaler()
        if self._monitors_gradients_here():
            self._gradients.on_loss_scaler(self._step_info(), scaler, updates)

    # Boundaries.

    def _on_boundary(self, *, may_start_step: bool = False, in_optimizer_hook: bool = False) -> None:
        """Finish the step if it has ended, tell the sources the new state, and remove the hooks after `stop`.

        Args:
            may_start_step: This is a good point at which to start checking an extra step.
            in_optimizer_hook: Torch is iterating over its optimizer hooks without a copy, so none may be removed.
        """
        if self._policy.state is not StepState.STOPPED:
            self._module_hooks.add()
            if self._policy.has_step_ended:
                may_start_step = True
                self._end_step()
            if may_start_step or not self._is_checking:
                self._copy_queue.poll()
            if may_start_step:
                self._policy.grant_extra_step(was_checking=self._is_checking)
        is_stopped = self._update_sources() is StepState.STOPPED
        if is_stopped and not (self._dispatcher.is_mode_on_stack or in_optimizer_hook or self._steps.optimizer_name):
            self._remove_hooks()

    def _end_step(self) -> None:
        was_checked = self._policy.end_step(self._last_optimizer)
        self._values_thread, had_values = None, self._values.is_recording
        if self._new_passes.are_running_elsewhere():
            self._policy.continue_checking()
        if was_checked and not self._has_logged_patterns:
            self._has_logged_patterns = True
            for pattern, nearest in self._pipeline.unmatched_includes().items():
                hint = f"; the nearest name is {nearest!r}" if nearest else ""
                log.warning("the include pattern %r has matched nothing so far%s", pattern, hint)
        for source in self._sources:
            source.flush()
        if was_checked:
            self._pipeline.flush()
        self._values.flush()
        self._gradients.end_step()
        if not self._must_leave_alone():
            self._trace.end_step(is_urgent=was_checked or had_values)
        self._on_step()

    def _update_sources(self) -> StepState:
        saw_calls, was_checking = self._dispatcher.sees_calls, self._is_checking
        state = self._policy.update()
        self._is_checking = state is StepState.CHECKING
        if self._is_checking or not self._policy.is_on:
            self._windows.cancel()
            self._pipeline.select_all()
        is_active = self._is_checking or self._windows.is_active
        self._follows_modules = is_active or any(source.needs_modules for source in self._sources)
        if is_active and (not saw_calls or self._is_checking != was_checking):
            self._pipeline.resume()
        if self._follows_modules:
            self._module_hooks.add()
        for source in self._sources:
            source.set_active(is_active)
        if is_active and not (self._is_checking or self._windows.is_on_this_thread):
            self._dispatcher.leave_thread()
        return state

    def _pause_module_hooks_if_idle(self) -> None:
        """Let the rest of the running model's forward pass do without module hooks, if nothing in it is checked."""
        if self._follows_modules or self._windows.needs_modules or self._values.is_recording or in_backward():
            return
        model = self._last_model() if self._last_model else None
        if model is not None and self._policy.state is not StepState.STOPPED:
            entries = self._modules.stack.entries
            # The hooks are global, so other threads would lose them too.
            if entries and entries[0].module_id == id(model) and not self._dispatcher.other_threads(only_trained=False):
                del entries[1:]
                self._module_hooks.pause_during(model)

    def _records_values_here(self) -> bool:
        if not (self._is_checking or self._values.is_recording) or not self._policy.is_on:
            return False
        if not in_backward():
            self._values_thread = self._values_thread or threading.get_ident()
        return (self._values_thread == threading.get_ident() or in_backward()) and not ranks.is_worker_process()

    def _monitors_gradients_here(self) -> bool:
        if not (self._checks_gradients or self._trace.is_on) or not self._policy.is_on or in_func_transform():
            return False
        return ranks.is_process_checked(self._options.ranks)

    def _must_leave_alone(self) -> bool:
        return (must_leave_alone := self._pipeline.must_leave_alone) is not None and must_leave_alone()

    def _step_info(self) -> StepInfo:
        return StepInfo(self._steps.number, self._is_checking)


class _Environment:
    """Answers the questions of `StepPolicy`, which cannot ask torch itself."""

    rank = staticmethod(ranks.current_rank)
    world_size = staticmethod(ranks.world_size)
    is_worker_process = staticmethod(ranks.is_worker_process)

    def __init__(self, sink: Sink, stats: CaptureStats) -> None:
        self._sink, self._stats = sink, stats

    def suspects(self) -> Collection[int]:
        return self._sink.suspects

    def has_room(self, nbytes: int) -> bool:
        return self._sink.has_room(nbytes)

    def backlog(self) -> int:
        return self._sink.backlog

    def note_throttled(self) -> None:
        self._stats.note_throttled()
