"""Follows modules and optimizers, and keeps the dispatch mode on the stack during watched steps alone."""

import importlib
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from msprobe_lite.capture.forwarding import forward
from msprobe_lite.capture.mode import Mode
from msprobe_lite.capture.modules import Modules, is_looking_away
from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.recorder import Recorder, Sink
from msprobe_lite.capture.sampling import Selection
from msprobe_lite.capture.steps import Steps
from msprobe_lite.records.summary import Tally

is_compiling = getattr(torch.compiler, "is_compiling", None) or importlib.import_module("torch._dynamo").is_compiling


class Watcher:
    """`on_step` is called when a step has ended."""

    def __init__(self, models: Sequence[nn.Module], selection: Selection, sink: Sink, on_step: Callable[[], None]):
        self._selection, self._sink, self._on_step = selection, sink, on_step
        self._modules, self._steps = Modules(models), Steps()
        self._recorder = Recorder(selection, self._modules, self._steps, sink)
        self._recorder.uses_accelerator = any(
            parameter.device.type not in ("cpu", "meta") for model in models for parameter in model.parameters()
        )
        self._mode = Mode(self._dispatch)
        self._hooks: list[Any] = []
        self._step_seen = self._suspects = 0
        self._has_new_suspects = False
        self._watching = self._paused = self._stopped = False

    def start(self, *, on_main_thread: bool = False) -> None:
        """Watches this thread, or the main one from its next boundary on."""
        if on_main_thread:
            self._mode.thread = threading.main_thread().ident
        # Hooks on the modules themselves would be copied and pickled with them, and would turn off fast paths.
        warnings.filterwarnings("ignore", "Using `torch.compile\\(module\\)` when there are global hooks")
        self._hooks = [
            register_module_forward_pre_hook(self._before_module),
            register_module_forward_hook(self._after_module, always_call=True),
            register_optimizer_step_pre_hook(self._before_optimizer),
            register_optimizer_step_post_hook(self._after_optimizer),
        ]
        self._decide()
        if self._watching:
            self._mode.join(even_in_inference=True)
            self._recorder.places.resume()

    def stop(self, *, same_block_as_start: bool = False) -> None:
        """Nothing is recorded from now on. The mode leaves now, or at the first boundary where it safely can."""
        self._stopped, self._watching = True, False
        self._mode.leave(same_block_as_join=same_block_as_start)
        self._settle()

    def mark_step(self, number: int | None) -> None:
        self._steps.mark(number, started=self._recorder.has_seen_calls)
        self._settle()

    def active_recorder(self) -> Recorder | None:
        """For calls that the mode does not see whole."""
        transformed = torch._C._functorch.peek_interpreter_stack() is not None
        return self._recorder if self._watching and not is_looking_away() and not transformed else None

    def tally(self) -> Tally:
        dynamo = sys.modules.get("torch._dynamo.utils")
        if dynamo and getattr(dynamo, "counters", {}).get("stats", {}).get("unique_graphs"):
            self._recorder.note_unseen("compiled code")
        return self._recorder.tally()

    def _dispatch(self, op: Any, types: tuple[type, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(op, torch._ops.OpOverload):
            if self._watching:
                self._recorder.note_unseen(f"the inside of {op}")
            return op(*args, **kwargs)
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # DTensor and its like then show us their local calls
        if not self._watching or self._recorder.sampler.overdue:
            return forward(op, args, kwargs)
        return self._recorder.handle(op, args, kwargs)

    def _before_module(self, module: nn.Module, _args: Any) -> None:
        if not is_compiling():
            self._shielded(self._module_starts, module, sys._getframe(1))

    def _after_module(self, module: nn.Module, _args: Any, _output: Any) -> None:
        if not is_compiling():
            self._shielded(self._modules.leave, module)

    def _before_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_compiling():
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            self._shielded(self._optimizer_starts, optimizer, sys._getframe(1), has_closure)

    def _after_optimizer(self, optimizer: Any, _args: Any, _kwargs: Any) -> None:
        if not is_compiling():
            self._shielded(self._optimizer_ends, optimizer, sys._getframe(1))

    # A hook that runs between two compiled graphs must not be compiled itself.
    @torch._disable_dynamo  # type: ignore[attr-defined,untyped-decorator,unused-ignore]
    def _shielded(self, action: Callable[..., None], *arguments: Any) -> None:
        try:
            if not is_looking_away():
                action(*arguments)
        except Exception as error:
            self._recorder.note_fault("following modules and steps", error)

    def _module_starts(self, module: nn.Module, frame: FrameType) -> None:
        outermost = self._modules.current is None
        if self._modules.enter(module, frame):
            self._model_starts(module)
        elif outermost:
            self._settle()

    def _model_starts(self, model: nn.Module) -> None:
        """A step that goes on and on stops being watched, but not before it has shown a backward pass."""
        sampler, again = self._recorder.sampler, self._steps.model_starts(model)
        if sampler.saw_backward:
            self._paused |= again and (sampler.spent or sampler.overdue)
        elif self._paused or sampler.overdue:
            self._paused = not torch.is_grad_enabled()
            sampler.renew()
        self._settle()

    def _optimizer_starts(self, optimizer: Any, frame: FrameType, has_closure: bool) -> None:
        self._steps.optimizer_starts(optimizer, frame, has_closure)
        self._paused = False
        self._recorder.sampler.renew()
        self._settle(may_unhook=False)

    def _optimizer_ends(self, optimizer: Any, frame: FrameType) -> None:
        self._steps.optimizer_ends(optimizer, frame)
        self._settle(may_unhook=False)

    def _settle(self, may_unhook: bool = True) -> None:
        """Torch iterates over its optimizer hooks without a copy, so they cannot be removed from inside one."""
        if self._steps.completed > self._step_seen and not self._stopped:
            self._step_seen, self._paused = self._steps.completed, False
            self._recorder.sampler.begin_step()
            self._on_step()
            # New suspects earn one more watched step, so that their reruns need not wait for the schedule.
            known, self._suspects = self._suspects, len(self._sink.suspects)
            self._has_new_suspects = self._suspects > known
        was_watching = self._watching and self._mode.on_stack
        self._decide()
        if self._watching:
            self._mode.join()
            if not was_watching:
                self._recorder.places.resume()
        else:
            self._mode.leave()
        if self._stopped and not self._mode.on_stack and may_unhook and not self._steps.optimizer_name:
            while self._hooks:
                self._hooks.pop().remove()

    def _decide(self) -> None:
        ranks = self._selection.ranks
        self._watching = (
            not (self._stopped or self._paused)
            and (ranks is None or current_rank() in ranks)
            and self._recorder.sampler.watches(self._steps.number, self._steps.completed, self._has_new_suspects)
        )
