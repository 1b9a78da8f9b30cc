"""Follows modules and optimizers, and keeps the dispatch mode on the stack during watched steps alone."""

import logging
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from msprobe_lite.capture import compiler, composites, training_hooks
from msprobe_lite.capture.compiler import is_compiling, never_compiled
from msprobe_lite.capture.forwarding import forward
from msprobe_lite.capture.ledger import Sink
from msprobe_lite.capture.mode import Mode, in_backward, is_wrapper_subclass
from msprobe_lite.capture.modules import Modules, is_looking_away
from msprobe_lite.capture.non_finite_steps import Moment
from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.recorder import Recorder, is_helping_process
from msprobe_lite.capture.selection import Selection
from msprobe_lite.capture.steps import Steps
from msprobe_lite.capture.teardown import pause_before_freeing
from msprobe_lite.capture.values.keeper import Keeper, SendValues
from msprobe_lite.records.call import tensors_in
from msprobe_lite.records.gaps import GRADIENT_CHECK, Unseen
from msprobe_lite.records.result import api_name
from msprobe_lite.records.summary import Tally
from msprobe_lite.util import interrupts

log = logging.getLogger(__name__)

_OVERLOAD = torch._ops.OpOverload
_is_inference_mode_enabled = torch.is_inference_mode_enabled
# Of a step that shows no backward pass, so many forwards are watched whatever they cost.
_WATCHED_FORWARDS = 4
# More than any call costs us that is not taken.
_MOST_SECONDS_A_CALL = 300e-6


def _may_join_in_inference() -> bool:
    """In an old torch, `.data` of an inference tensor raises under any dispatch mode."""
    return _is_inference_mode_enabled() and torch.__version__ >= "2.5"


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()


class Watcher:
    """`on_step` is called when a step has ended. Without `send_values`, no step's values are kept."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        selection: Selection,
        sink: Sink,
        on_step: Callable[[], None],
        send_values: SendValues | None = None,
    ) -> None:
        self._selection, self._sink, self._on_step = selection, sink, on_step
        self._modules, self._steps = Modules(models), Steps()
        self._recorder = Recorder(selection, self._modules, self._steps, sink, self._doubt)
        self._recorder.uses_accelerator = any(
            parameter.device.type not in ("cpu", "meta") for model in models for parameter in model.parameters()
        )
        ledger, courier = self._recorder.ledger, self._recorder.courier
        self._values = Keeper(selection, self._modules, self._steps, ledger, courier, send_values)
        self._first_mode = Mode(self._dispatch)
        # Each thread has a mode stack of its own. Empty unless we follow the training from thread to thread.
        self.modes: weakref.WeakKeyDictionary[threading.Thread, Mode] = weakref.WeakKeyDictionary()
        self._hooks: list[Any] = []
        self._module_hooks: list[Any] = []
        self._step_seen = self._suspects = self._reruns_of_model = 0
        self._kinds_held_back: set[Hashable] = set()
        # The module for whose forward alone the mode has joined the stack.
        self._joined_for: int | None = None
        self._last_optimizer: int | None = None
        for model in models:
            self._recorder.gradients.follow(model)
        self._checks_gradients = not selection.excludes(GRADIENT_CHECK)
        self._has_doubt = self._has_seen_optimizer = self._checks_after_closure = False
        self._watching = self._paused = self._stopped = False

    @property
    def _mode(self) -> Mode:
        if not self.modes or in_backward():
            return self._first_mode
        thread = threading.current_thread()
        return self.modes.get(thread) or self.modes.setdefault(thread, Mode(self._dispatch))

    def follow_threads(self) -> None:
        """From now on, any thread is watched from its next boundary."""
        self._recorder.unseen.reports_threads = False
        if not self.modes:
            first = (thread for thread in threading.enumerate() if thread.ident == self._first_mode.thread)
            self.modes[threading.main_thread()] = Mode(self._dispatch)
            self.modes.update(dict.fromkeys(first, self._first_mode))

    def enter_thread(self) -> None:
        if self._watching:
            self._mode.join()

    def leave_thread(self) -> None:
        self._mode.leave()

    def start(self, *, on_main_thread: bool = False) -> None:
        """Watches this thread, or the main one from its next boundary on."""
        if on_main_thread:
            self._mode.thread = threading.main_thread().ident
        # Hooks on the modules themselves would be copied and pickled with them, and would turn off fast paths.
        warnings.filterwarnings("ignore", "Using `torch.compile\\(module\\)` when there are global hooks")
        self._hooks = [
            register_optimizer_step_pre_hook(self._before_optimizer),
            register_optimizer_step_post_hook(self._after_optimizer),
            training_hooks.after_backward(partial(self._shielded, self._backward_ends)),
            training_hooks.on_loss_scaler(partial(self._shielded, self._scaler_acts)),
        ]
        self._recorder.unseen.start()
        self._follow_modules()
        self._decide()
        if self._watching:
            self._mode.join(even_in_inference=True)
            self._recorder.places.resume()

    def stop(self, *, same_block_as_start: bool = False) -> None:
        """Nothing is recorded from now on. The mode leaves now, or at the first boundary where it safely can."""
        self._stopped, self._watching = True, False
        self._recorder.unseen.stop()
        self._mode.leave(same_block_as_join=same_block_as_start)
        self._settle()

    def report_process(self, description: str) -> None:
        """Reports a child process that computed without being watched."""
        self._recorder.unseen.report(Unseen.PROCESS, description)

    def finish(self, timeout: float | None = None) -> None:
        """After `stop`, or while nothing computes: waits until all that was taken has gone to the sink."""
        recorder = self._recorder
        try:
            self._shielded(recorder.unseen.look_for_compiled_code)
            self._shielded(recorder.collectives.flush)
            self._shielded(recorder.births.flush)
            self._shielded(recorder.gradients.finish)
            self._shielded(self._values.flush)
            recorder.ledger.counts["dropped"] += recorder.courier.finish(timeout)
        except RuntimeError as error:
            if interrupts.is_users(error):
                raise
            recorder.ledger.problems.add("the device failed before the last calls were read from it")
            # CUDA raises its failure again at the user's next call. An NPU's task queue raises it only once.
            if "CUDA" not in str(error):
                raise
        finally:
            recorder.ledger.counts["dropped"] += recorder.courier.abandon()

    def ask_for_a_step(self) -> None:
        self._recorder.schedule.ask(self._steps.completed)

    def poll(self) -> None:
        """Passes on what the device has copied by now."""
        if threading.get_ident() == self._mode.thread:
            self._shielded(self._recorder.courier.poll)

    def mark_step(self, number: int | None) -> None:
        self._steps.mark(number, started=self._recorder.last_watched is not None)
        self._shielded(self._settle)

    def active_recorder(self) -> Recorder | None:
        """For calls that the mode does not see whole."""
        transformed = torch._C._functorch.peek_interpreter_stack() is not None
        return self._recorder if self._watching and not is_looking_away() and not transformed else None

    def tally(self) -> Tally:
        tally = self._recorder.tally()
        if not self._checks_gradients:
            tally = replace(tally, excluded_gaps=(*tally.excluded_gaps, api_name(GRADIENT_CHECK)))
        if any(self._recorder.schedule.was_never_checked(kind) for kind in self._kinds_held_back.copy()):
            return replace(tally, lost=(*tally.lost, "the calls of a new kind of step"))
        return tally

    def _dispatch(self, op: Any, types: tuple[type, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(op, _OVERLOAD):
            if self._watching:
                self._recorder.unseen.report(Unseen.COMPILED_CODE, f"the inside of {op} is not checked")
            return op(*args, **kwargs)
        if types and any(map(is_wrapper_subclass, types)):
            return NotImplemented
        if not self._watching:
            return forward(op, args, kwargs)
        if _is_inference_mode_enabled() and composites.is_composite(op, args, kwargs):
            return composites.run_in_parts(self._mode, op, args, kwargs)
        if self._values.timeline is not None:
            self._values.see(op, args, kwargs)
        if self._recorder.sampler.overdue:
            self._recorder.ledger.counts["not sampled"] += 1
            self._recorder.births.forget()
            return forward(op, args, kwargs)
        return self._recorder.handle(op, args, kwargs)

    def _register_module_hooks(self) -> list[Any]:
        """They are plain functions, because torch 2.1 breaks a compiled graph at a hook that is a bound method."""

        def before_module(module: nn.Module, args: Any) -> None:
            if not is_compiling() and (self._watching or not self._modules.is_inner(module)):
                self._shielded(self._module_starts, module, args, sys._getframe(1))

        def after_module(module: nn.Module, _args: Any, output: Any) -> None:
            if not is_compiling() and (self._watching or not self._modules.is_inner(module)):
                self._shielded(self._module_ends, module, output)

        return [
            register_module_forward_pre_hook(before_module),
            register_module_forward_hook(after_module, always_call=True),
        ]

    def _before_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_compiling():
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            self._shielded(self._optimizer_starts, optimizer, sys._getframe(1), has_closure)

    def _after_optimizer(self, optimizer: Any, _args: Any, _kwargs: Any) -> None:
        if not is_compiling():
            self._shielded(self._optimizer_ends, optimizer, sys._getframe(1))

    @never_compiled
    def _shielded(self, action: Callable[..., None], *arguments: Any) -> None:
        try:
            # `torch.jit.trace` would warn of each tensor that we read.
            if not (is_looking_away() or torch._C._get_tracing_state()):
                action(*arguments)
        except Exception as error:
            self._recorder.ledger.fault("following modules and steps", error)

    def _module_starts(self, module: nn.Module, args: Any, frame: FrameType) -> None:
        if outermost := self._modules.is_outermost(frame):
            pause_before_freeing(module)
            self._notice_thread(f"a {type(module).__name__}", module.parameters)
        if self._modules.enter(module, frame):
            self._recorder.gradients.follow(module)
            self._model_starts(module)
            if self._can_do_without_modules():
                self._modules.leave(module)
                _remove(self._module_hooks)
        elif outermost:
            self._settle()
        if outermost and self._watching and not self._mode.on_stack and _may_join_in_inference():
            # The end of that block would switch our mode off, so the mode stays only for this forward.
            self._mode.join(even_in_inference=True)
            self._joined_for = id(module) if self._mode.on_stack else None
            self._recorder.births.forget()
        if self._keeps_values_here():
            self._values.module_starts(module, args, frame, self._watching and self._mode.on_stack)

    def _notice_thread(self, what: str, parameters: Callable[[], Iterable[torch.Tensor]]) -> None:
        """Hooks run on every thread, so they also show a thread that was started before `attach`."""
        if threading.get_ident() != self._first_mode.thread and not (in_backward() or is_helping_process()):
            parameter = next(iter(parameters()), None)
            if parameter is not None and not parameter.is_meta:
                self._recorder.unseen.report_thread(what, parameter.device, is_model=True)

    def _module_ends(self, module: nn.Module, output: Any) -> None:
        self._modules.leave(module)
        if not (torch.is_grad_enabled() or self._modules.stack.entries or in_backward()) and self._wants_gradients():
            self._recorder.gradients.forward_ends(self._moment(), module, output)
        if self._keeps_values_here():
            self._values.module_ends(module, output)
        if self._joined_for == id(module) and not self._modules.stack.entries:
            self._mode.leave(same_block_as_join=True)
            self._joined_for = self._joined_for if self._mode.on_stack else None

    def _keeps_values_here(self) -> bool:
        is_open = (self._watching or self._values.timeline is not None) and not self._stopped
        return is_open and (threading.get_ident() == self._mode.thread or in_backward()) and not is_helping_process()

    def _follow_modules(self) -> None:
        if not self._module_hooks and not self._stopped:
            self._module_hooks = self._register_module_hooks()

    def _can_do_without_modules(self) -> bool:
        """Until the optimizer ends this step. Compiled code would be compiled again without the hooks."""
        idle = not (self._watching or self._paused or self._mode.on_stack)
        return idle and self._has_seen_optimizer and torch.is_grad_enabled() and not compiler.graphs_compiled()

    def _model_starts(self, model: nn.Module) -> None:
        """A step that goes on and on stops being watched, but not before it has shown a backward pass."""
        sampler, again = self._recorder.sampler, self._steps.model_starts(model)
        self._reruns_of_model = self._reruns_of_model + 1 if again else 0
        if sampler.saw_backward:
            self._paused |= again and (sampler.spent or sampler.overdue)
        elif self._paused or sampler.overdue or (self._reruns_of_model >= _WATCHED_FORWARDS and sampler.spent):
            self._paused = not torch.is_grad_enabled()
            sampler.renew()
        self._settle(may_begin=True)
        # Without an optimizer, a second forward is often another kind of work: the first step of decoding.
        is_second = self._steps.completed == 1 and not self._has_seen_optimizer and not torch.is_grad_enabled()
        kind = (id(model), torch.is_grad_enabled(), is_second)
        if not self._stopped and self._recorder.schedule.is_unchecked(kind, self._watching or self._paused):
            if not self._check_this_step(is_new_kind=True):
                self._kinds_held_back.add(kind)
            self._settle()
            self._recorder.schedule.is_unchecked(kind, self._watching)

    def _optimizer_starts(self, optimizer: Any, frame: FrameType, has_closure: bool) -> None:
        outermost = not self._steps.is_updating
        self._steps.optimizer_starts(optimizer, frame, has_closure)
        self._notice_thread(f"the step of {type(optimizer).__name__}", lambda: optimizer.param_groups[0]["params"])
        self._paused, self._has_seen_optimizer = False, True
        self._recorder.sampler.renew()
        self._settle(may_unhook=False)
        self._checks_after_closure = has_closure
        if outermost and not has_closure:
            self._check_gradients(optimizer)

    def _optimizer_ends(self, optimizer: Any, frame: FrameType) -> None:
        if self._checks_after_closure:
            self._check_gradients(optimizer)
        self._steps.optimizer_ends(optimizer, frame)
        self._last_optimizer = id(optimizer)
        self._settle(may_unhook=False)

    def _wants_gradients(self) -> bool:
        transformed = torch._C._functorch.peek_interpreter_stack() is not None
        return self._checks_gradients and not (self._stopped or transformed) and self._is_own_rank()

    def _moment(self) -> Moment:
        return Moment(self._steps.number, self._watching)

    def _check_gradients(self, optimizer: Any) -> None:
        self._values.optimizer_steps(optimizer)
        if self._wants_gradients():
            self._recorder.gradients.optimizer_steps(self._moment(), optimizer)

    def _backward_ends(self, roots: Any, returned: Any) -> None:
        self._notice_thread("a backward pass", lambda: tensors_in(roots))
        if not in_backward() and self._wants_gradients():
            self._recorder.gradients.backward_ends(self._moment(), roots, returned)

    def _scaler_acts(self, scaler: Any, updates: bool) -> None:
        self._recorder.births.has_loss_scaler = True
        if self._wants_gradients():
            self._recorder.gradients.scaler_acts(self._moment(), scaler, updates)

    def _doubt(self) -> None:
        self._has_doubt = True

    def _end_step(self) -> None:
        recorder, sampler = self._recorder, self._recorder.sampler
        was_watched = recorder.last_watched is not None and recorder.last_watched >= self._step_seen
        self._step_seen, self._paused = self._steps.completed, False
        recorder.schedule.end_step(2 * sampler.seconds + sampler.calls * _MOST_SECONDS_A_CALL if was_watched else None)
        sampler.renew()
        sampler.saw_backward = False
        is_new_kind = recorder.schedule.ends_before_a_new_kind(self._last_optimizer, was_watched)
        if recorder.schedule.is_due(self._step_seen) or is_new_kind:
            self._check_this_step(is_new_kind)
        elif sampler.has_missed and self._sink.has_room(self._selection.step_bytes // 4):
            self._check_this_step()
        if was_watched and recorder.ledger.counts["watched steps"] == 1:
            for pattern, nearest in recorder.filter.unmatched_includes().items():
                hint = f"; the nearest name is {nearest!r}" if nearest else ""
                log.warning("the include pattern %r has matched nothing so far%s", pattern, hint)
        recorder.unseen.look_for_compiled_code()
        recorder.collectives.flush()
        recorder.births.flush()
        self._values.flush()
        self._on_step()

    def _check_this_step(self, is_new_kind: bool = False) -> bool:
        """Returns False if the step should be checked, but the server has no room for it."""
        if self._selection.everything or self._selection.steps is not None or not self._is_own_rank():
            return True
        if has_room := self._sink.has_room(self._selection.step_bytes // 4):
            self._recorder.schedule.check(self._steps.completed, is_new_kind)
        else:
            self._recorder.ledger.hold_back()
        return has_room

    def _settle(self, may_unhook: bool = True, may_begin: bool = False) -> None:
        """Torch iterates over its optimizer hooks without a copy, so they cannot be removed from inside one."""
        if not self._stopped:
            self._follow_modules()
            if self._steps.completed > self._step_seen:
                may_begin = True
                self._end_step()
            if may_begin or not self._watching:
                self._recorder.courier.poll()
            # A doubt, or new suspects, earn one more checked step that does not wait for the schedule.
            in_vain = self._recorder.last_watched == self._steps.completed and self._watching
            if may_begin and not in_vain and (self._has_doubt or len(self._sink.suspects) > self._suspects):
                self._has_doubt, self._suspects, self._paused = False, len(self._sink.suspects), False
                self._check_this_step()
        was_watching = self._watching and self._mode.on_stack
        self._decide()
        if self._watching:
            self._mode.join()
            if not was_watching:
                self._recorder.births.forget()
                self._recorder.places.resume()
        else:
            self._mode.leave()
            if self._recorder.collectives.pending and not self._stopped:
                self._recorder.collectives.flush()
        if self._stopped and not self._mode.on_stack and may_unhook and not self._steps.optimizer_name:
            _remove(self._hooks)
            _remove(self._module_hooks)

    def _is_own_rank(self) -> bool:
        ranks = self._selection.ranks
        return (ranks is None or current_rank() in ranks) and not is_helping_process()

    def _decide(self) -> None:
        selection, steps = self._selection, self._steps
        if selection.steps is not None:
            chosen = steps.number in selection.steps
        else:
            chosen = selection.everything or self._recorder.schedule.checks(steps.completed)
        chosen = chosen or self._recorder.schedule.asked_step == steps.completed
        in_rank = selection.ranks is None or current_rank() in selection.ranks
        self._watching = chosen and in_rank and not (self._stopped or self._paused)
