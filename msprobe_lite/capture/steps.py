"""Tells where one training step ends and the next begins."""

import gc
import threading
from types import FrameType

import torch
from torch import nn
from torch.optim import Optimizer

from msprobe_lite.capture.frames import FrameKey, is_running, key_of
from msprobe_lite.capture.mode import in_backward


class Steps:
    def __init__(self) -> None:
        self.number = 0
        # Differs from `number` once the user has numbered a step.
        self.completed = 0
        self.optimizer_name = ""
        self._by_hand = False
        self._has_optimizer: bool | None = None
        self._optimizer_frame: FrameKey | None = None
        self._optimizer_thread = 0
        self._models_run: set[int] = set()
        self._optimizers_stepped: set[int] = set()
        self._ends_at_forward = self._reopened = self._has_closure = False

    @property
    def is_updating(self) -> bool:
        """Inside an optimizer's step, but not inside its closure."""
        if not self.optimizer_name:
            return False
        self._forget_failed_optimizer()
        return bool(self.optimizer_name) and not (self._has_closure and torch.is_grad_enabled())

    def mark(self, number: int | None, started: bool) -> None:
        """Ends this step by hand. With a number, that is the step which begins."""
        # The first mark may follow an optimizer step that has ended the step already, or come before any work.
        nothing_to_end = bool(self._optimizers_stepped) or (number is not None and not started)
        if self._by_hand or self._models_run or not nothing_to_end:
            self._advance()
        self._by_hand = True
        if number is not None:
            self.number = number

    def model_starts(self, model: nn.Module) -> bool:
        """Returns whether the model has run before in this step, as it does under gradient accumulation."""
        self._forget_failed_optimizer()
        self._optimizers_stepped.clear()
        if self._reopened:
            self._advance()  # an optimizer whose closure runs the model was not chained after all
        again = id(model) in self._models_run
        if not self._by_hand and (self._ends_at_forward or (again and not self._is_optimized(model))):
            self._advance()
            again = False
        self._models_run.add(id(model))
        return again

    def optimizer_starts(self, optimizer: Optimizer, frame: FrameType, has_closure: bool) -> None:
        self._forget_failed_optimizer()
        self._has_optimizer = True
        if self._optimizer_frame not in (None, key_of(frame)):
            return  # a wrapper steps the optimizer inside it
        self._optimizer_frame, self.optimizer_name = key_of(frame), type(optimizer).__name__
        self._has_closure, self._optimizer_thread = has_closure, threading.get_ident()
        if id(optimizer) in self._optimizers_stepped:
            self._optimizers_stepped.clear()
        elif self._optimizers_stepped and not self._by_hand:
            # Chained optimizers share the step that the first of them ended.
            self.number -= 1
            self.completed -= 1
            self._reopened = True

    def optimizer_ends(self, optimizer: Optimizer, frame: FrameType) -> None:
        if key_of(frame) != self._optimizer_frame:
            return
        self._optimizer_frame, self.optimizer_name = None, ""
        if in_backward():
            self._ends_at_forward = True
        elif not self._by_hand:
            self._optimizers_stepped.add(id(optimizer))
            self._advance()

    def _advance(self) -> None:
        self.number += 1
        self.completed += 1
        self._models_run.clear()
        self._ends_at_forward = self._reopened = False

    def _forget_failed_optimizer(self) -> None:
        """An optimizer that raises never reports its end."""
        # An accelerator runs a closure's backward pass on a thread of its own, whose stack lacks the optimizer.
        if in_backward() and threading.get_ident() != self._optimizer_thread:
            return
        if self._optimizer_frame is not None and not is_running(self._optimizer_frame):
            self._optimizer_frame, self.optimizer_name = None, ""

    def _is_optimized(self, model: nn.Module) -> bool:
        """Before the first optimizer step, only a search tells gradient accumulation from inference."""
        if self._has_optimizer is None:
            own = {id(parameter) for parameter in model.parameters()}
            optimizers = (found for found in gc.get_objects() if issubclass(type(found), Optimizer))
            groups = (group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ()))
            self._has_optimizer = any(id(parameter) in own for group in groups for parameter in group["params"])
        return self._has_optimizer
