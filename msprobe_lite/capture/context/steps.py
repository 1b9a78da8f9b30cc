"""Tells where one training step ends and the next begins."""

import gc
import sys
import threading
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from msprobe_lite.capture.context.frames import FrameKey, frame_key, is_running
from msprobe_lite.capture.context.framework_models import class_names, is_chunk
from msprobe_lite.capture.torch_compat.state import in_backward, next_sequence_nr
from msprobe_lite.records.tree import tensors_in

# These give torch's optimizer master weights or shards, and none of the model's parameters.
_FRAMEWORK_OPTIMIZERS = frozenset({("megatron", "MegatronOptimizer"), ("deepspeed", "DeepSpeedOptimizer")})


class StepTracker:
    """Counts steps. One ends with the optimizer's step, or without an optimizer at the model's next forward pass.

    If a framework's update steps the optimizer, the step ends with that update. After the first `mark`, only that ends
    a step.
    """

    def __init__(self) -> None:
        # The number that reports show. It differs from `completed` once the user has numbered a step.
        self.number = 0
        self.completed = 0
        # The class of the outermost optimizer that is stepping now, and the name of the running update, or empty.
        self._optimizer_name = self.update_name = ""
        self._is_manual = False
        # None until it is known.
        self._has_optimizer: bool | None = None
        self._optimizer_frame: FrameKey | None = None
        self._optimizer_thread = 0
        self._models_run: set[int] = set()
        self._optimizers_stepped: set[int] = set()
        # While the step's first chunk awaits its backward pass: the first autograd node after its forward pass, or 0
        # until that is known.
        self._first_chunk_end: int | None = None
        # The step's forward passes with gradients, less its backward passes.
        self._open_passes = 0
        # Whether the last forward pass began while an earlier one awaited its backward pass, as in a pipeline.
        self.is_pipelined = False
        self._ends_at_forward = self._reopened = self._has_closure = self._has_run_chunk = self._in_batch = False

    @property
    def optimizer_name(self) -> str:
        """The name of the optimizer that is stepping now, or else of the running update, or empty."""
        return self._optimizer_name or self.update_name

    @property
    def has_begun(self) -> bool:
        """Whether a model has run in the current step."""
        return bool(self._models_run)

    @property
    def in_optimizer(self) -> bool:
        """Whether an update or an optimizer's step is running, and not its closure."""
        return bool(self.update_name) or (bool(self._optimizer_name) and self.in_torch_optimizer)

    @property
    def in_torch_optimizer(self) -> bool:
        """Whether an optimizer's step is running, and not its closure."""
        self._forget_failed_optimizer()
        return bool(self._optimizer_name) and not (self._has_closure and torch.is_grad_enabled())

    @property
    def is_after_training(self) -> bool:
        """Whether an optimizer has ended the last step, and no model has run since. That is no step of its own yet."""
        return bool(self._optimizers_stepped) and not (self._is_manual or self._reopened)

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

    def on_batch_start(self) -> None:
        """Begin a step that lasts until `on_batch_end`, whatever runs in it."""
        if self._models_run and not self._is_manual:
            self._advance()
        self._in_batch = True

    def on_batch_end(self) -> None:
        """End the step of a server's batch."""
        self._in_batch = False
        self._optimizers_stepped.clear()
        if not self._is_manual:
            self._advance()

    def on_model_start(self, model: nn.Module) -> bool:
        """End the step if this forward pass begins a new one.

        Returns:
            Whether the model has already run in the step, as it does under gradient accumulation. In an interleaved
            pipeline, no pass counts as a repeat until every chunk has had a backward pass.
        """
        self._forget_failed_optimizer()
        self._optimizers_stepped.clear()
        if self._reopened:
            self._advance()  # an optimizer whose closure runs the model was not chained after all
        is_repeat = id(model) in self._models_run
        may_end = not (self._is_manual or self._in_batch)
        if may_end and (self._ends_at_forward or (is_repeat and not self._has_optimizer_for(model))):
            self._advance()
            is_repeat = False
        self.is_pipelined = self._open_passes > 0
        self._open_passes += torch.is_grad_enabled()
        if self._first_chunk_end == 0:
            self._first_chunk_end = next_sequence_nr()
        elif not self._has_run_chunk and torch.is_grad_enabled() and is_chunk(model):
            self._first_chunk_end, self._has_run_chunk = 0, True
        self._models_run.add(id(model))
        return is_repeat and self._first_chunk_end is None

    def on_backward_start(self, roots: Any) -> None:
        """Count a backward pass, and note that of the step's first chunk. Those of the others come before it."""
        self._open_passes = max(self._open_passes - (not in_backward()), 0)
        if (end := self._first_chunk_end) is not None:
            nodes = (root.grad_fn for root in tensors_in(roots) if root.grad_fn is not None)
            if not end or any(node._sequence_nr() < end for node in nodes):
                self._first_chunk_end = None

    def on_update_start(self, name: str, owner_id: int) -> None:
        """Note that a framework starts to update the weights. If it directly follows another, reopen their step."""
        self.update_name, self._has_optimizer = name, True
        self._reopen_if_chained(owner_id)

    def on_update_end(self, owner_id: int, has_returned: bool) -> None:
        """End the step, whether or not the update has stepped an optimizer, unless it has raised."""
        self.update_name = ""
        if has_returned and not self._is_manual:
            self._optimizers_stepped.add(owner_id)
            self._advance()

    def on_replay(self, graph_id: int) -> None:
        """End the step if this graph has been replayed in it before."""
        if graph_id in self._models_run and not (self._is_manual or self._in_batch):
            self._advance()
        self._models_run.add(graph_id)

    def on_optimizer_start(self, optimizer: Optimizer, frame: FrameType, has_closure: bool) -> None:
        """Note that an optimizer's step starts in `frame`. If it directly follows another's, reopen their step."""
        self._forget_failed_optimizer()
        self._has_optimizer = True
        if self._optimizer_frame not in (None, frame_key(frame)):
            return  # a wrapper steps the optimizer inside it
        self._optimizer_frame, self._optimizer_name = frame_key(frame), type(optimizer).__name__
        self._has_closure, self._optimizer_thread = has_closure, threading.get_ident()
        if not self.update_name:
            self._reopen_if_chained(id(optimizer))

    def on_optimizer_end(self, optimizer: Optimizer, frame: FrameType) -> None:
        """End the step after the outermost optimizer. For one that runs inside backward, wait for the next forward."""
        if frame_key(frame) != self._optimizer_frame:
            return
        self._optimizer_frame, self._optimizer_name = None, ""
        if in_backward():
            self._ends_at_forward = True
        elif not (self._is_manual or self.update_name):
            self._optimizers_stepped.add(id(optimizer))
            self._advance()

    def _advance(self) -> None:
        self.number += 1
        self.completed += 1
        self._models_run.clear()
        self._ends_at_forward = self._reopened = False
        self._first_chunk_end, self._has_run_chunk, self._open_passes = None, False, 0

    def _reopen_if_chained(self, optimizer_id: int) -> None:
        """Let chained optimizers share the step that the first of them has ended."""
        if optimizer_id in self._optimizers_stepped:
            self._optimizers_stepped.clear()
        elif self._optimizers_stepped and not self._is_manual:
            self.number -= 1
            self.completed -= 1
            self._reopened = True

    def _forget_failed_optimizer(self) -> None:
        """Forget an optimizer whose step has raised, since no hook reports its end."""
        # An accelerator runs a closure's backward pass on a thread of its own, whose stack lacks the optimizer.
        if in_backward() and threading.get_ident() != self._optimizer_thread:
            return
        if self._optimizer_frame is not None and not is_running(self._optimizer_frame):
            self._optimizer_frame, self._optimizer_name = None, ""

    def _has_optimizer_for(self, model: nn.Module) -> bool:
        """Tell gradient accumulation from inference. Before any optimizer has stepped, that needs a search for one."""
        if self._has_optimizer is None:
            own = {id(parameter) for parameter in model.parameters()}
            objects = gc.get_objects()
            optimizers = (found for found in objects if issubclass(type(found), Optimizer))
            groups = (group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ()))
            self._has_optimizer = any(id(parameter) in own for group in groups for parameter in group["params"])
            if "megatron" in sys.modules or "deepspeed" in sys.modules:
                self._has_optimizer |= any(_FRAMEWORK_OPTIMIZERS & class_names(each) for each in {*map(type, objects)})
        return self._has_optimizer
