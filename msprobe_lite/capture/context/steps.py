"""Tells where one training step ends and the next begins."""

import gc
import threading
from types import FrameType

import torch
from torch import nn
from torch.optim import Optimizer

from msprobe_lite.capture.context.frames import FrameKey, frame_key, is_running
from msprobe_lite.capture.torch_compat.state import in_backward


class StepTracker:
    """Counts steps. One ends with the optimizer's step, or without an optimizer at the model's next forward pass.

    After the first `mark`, only that ends a step.
    """

    def __init__(self) -> None:
        # The number that reports show. It differs from `completed` once the user has numbered a step.
        self.number = 0
        self.completed = 0
        # The class of the outermost optimizer that is stepping now, or empty.
        self.optimizer_name = ""
        self._is_manual = False
        # None until it is known.
        self._has_optimizer: bool | None = None
        self._optimizer_frame: FrameKey | None = None
        self._optimizer_thread = 0
        self._models_run: set[int] = set()
        self._optimizers_stepped: set[int] = set()
        self._ends_at_forward = self._reopened = self._has_closure = False

    @property
    def in_optimizer(self) -> bool:
        """Whether an optimizer's step is running, and not its closure."""
        if not self.optimizer_name:
            return False
        self._forget_failed_optimizer()
        return bool(self.optimizer_name) and not (self._has_closure and torch.is_grad_enabled())

    def mark(self, number: int | None, started: bool) -> None:
        """End the step at the user's request.

        Args:
            number: The number of the step that begins, or None to count on.
            started: Some call has been checked already.
        """
        # The first mark may follow an optimizer step that has ended the step already, or come before any work.
        nothing_to_end = bool(self._optimizers_stepped) or (number is not None and not started)
        if self._is_manual or self._models_run or not nothing_to_end:
            self._advance()
        self._is_manual = True
        if number is not None:
            self.number = number

    def on_model_start(self, model: nn.Module) -> bool:
        """End the step if this forward pass begins a new one.

        Returns:
            Whether the model has already run in the step, as it does under gradient accumulation.
        """
        self._forget_failed_optimizer()
        self._optimizers_stepped.clear()
        if self._reopened:
            self._advance()  # an optimizer whose closure runs the model was not chained after all
        is_repeat = id(model) in self._models_run
        if not self._is_manual and (self._ends_at_forward or (is_repeat and not self._has_optimizer_for(model))):
            self._advance()
            is_repeat = False
        self._models_run.add(id(model))
        return is_repeat

    def on_replay(self, graph_id: int) -> None:
        """End the step if this graph has been replayed in it before."""
        if graph_id in self._models_run and not self._is_manual:
            self._advance()
        self._models_run.add(graph_id)

    def on_optimizer_start(self, optimizer: Optimizer, frame: FrameType, has_closure: bool) -> None:
        """Note that an optimizer's step starts in `frame`. If it directly follows another's, reopen their step."""
        self._forget_failed_optimizer()
        self._has_optimizer = True
        if self._optimizer_frame not in (None, frame_key(frame)):
            return  # a wrapper steps the optimizer inside it
        self._optimizer_frame, self.optimizer_name = frame_key(frame), type(optimizer).__name__
        self._has_closure, self._optimizer_thread = has_closure, threading.get_ident()
        if id(optimizer) in self._optimizers_stepped:
            self._optimizers_stepped.clear()
        elif self._optimizers_stepped and not self._is_manual:
            # Chained optimizers share the step that the first of them ended.
            self.number -= 1
            self.completed -= 1
            self._reopened = True

    def on_optimizer_end(self, optimizer: Optimizer, frame: FrameType) -> None:
        """End the step after the outermost optimizer. For one that runs inside backward, wait for the next forward."""
        if frame_key(frame) != self._optimizer_frame:
            return
        self._optimizer_frame, self.optimizer_name = None, ""
        if in_backward():
            self._ends_at_forward = True
        elif not self._is_manual:
            self._optimizers_stepped.add(id(optimizer))
            self._advance()

    def _advance(self) -> None:
        self.number += 1
        self.completed += 1
        self._models_run.clear()
        self._ends_at_forward = self._reopened = False

    def _forget_failed_optimizer(self) -> None:
        """Forget an optimizer whose step has raised, since no hook reports its end."""
        # An accelerator runs a closure's backward pass on a thread of its own, whose stack lacks the optimizer.
        if in_backward() and threading.get_ident() != self._optimizer_thread:
            return
        if self._optimizer_frame is not None and not is_running(self._optimizer_frame):
            self._optimizer_frame, self.optimizer_name = None, ""

    def _has_optimizer_for(self, model: nn.Module) -> bool:
        """Tell gradient accumulation from inference. Before any optimizer has stepped, that needs a search for one."""
        if self._has_optimizer is None:
            own = {id(parameter) for parameter in model.parameters()}
            optimizers = (found for found in gc.get_objects() if issubclass(type(found), Optimizer))
            groups = (group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ()))
            self._has_optimizer = any(id(parameter) in own for group in groups for parameter in group["params"])
        return self._has_optimizer
