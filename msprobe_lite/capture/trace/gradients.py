"""Checks in every step, checked or not, that the loss and the gradients are finite. It never waits for the device."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from msprobe_lite.capture import devices
from msprobe_lite.capture.context.framework_updates import Update
from msprobe_lite.capture.context.modules import ModuleStack
from msprobe_lite.capture.monitors.screen_support import as_real_dense
from msprobe_lite.capture.monitors.step_warnings import ClearedBy, NonFiniteStep, StepInfo, StepWarnings
from msprobe_lite.capture.torch_compat.state import no_modes, plain_torch
from msprobe_lite.capture.trace.checksums import wide_norm
from msprobe_lite.capture.trace.norms import NormLauncher, Norms, Part, local_shard
from msprobe_lite.capture.trace.readback import Pending, Readback
from msprobe_lite.capture.trace.recorder import TraceRecorder
from msprobe_lite.records.call import torch_name
from msprobe_lite.records.trace import Reading, Series
from msprobe_lite.records.tree import tensors_in

# After this many times the usual number of backward passes with no update, each further pass has its gradients checked.
_STALL_FACTOR = 4


class GradientMonitor:
    """Reads each step's loss and gradients, or else its output, and gives the same numbers to the trace and the check.

    It keeps none of the user's tensors alive.

    Args:
        warnings: Is told of each step that is not finite.
        readback: Brings the numbers to the host.
        norms: Launches the norms of the gradients.
        modules: Names the module that owns a parameter.
        trace: Receives the numbers.
    """

    def __init__(
        self,
        warnings: StepWarnings,
        readback: Readback,
        norms: NormLauncher,
        modules: ModuleStack,
        trace: TraceRecorder,
    ) -> None:
        self._warnings, self._readback, self._norms, self._modules = warnings, readback, norms, modules
        self._trace = trace
        # The backward passes since the last update, and those before it.
        self._passes = self._usual_passes = 0
        # Adds the gradients after the last backward pass to the trace, unless an optimizer gets them.
        self._trace_last_gradients: Callable[[], None] | None = None
        self._has_scaler = False
        # The frameworks' optimizers whose master weights have their modules' names, by id.
        self._known_owners: set[int] = set()
        # The step of the scaler's first call since its last update. The optimizer may end that step before the update.
        self._scaler_step: StepInfo | None = None

    def track(self, model: nn.Module) -> None:
        """Check this model's gradients if no optimizer steps, and its outputs if it runs without gradients."""
        self._norms.track(model)

    def on_optimizer_step(self, step: StepInfo, optimizer: Any, max_bytes: float = math.inf) -> None:
        """Check the gradients that the optimizer is given: all short ones, and large ones in turn, up to `max_bytes`.

        A NaN that spreads through the backward pass reaches the short gradients of biases and norms too. One that stays
        in a single large gradient reaches that weight, and so the next step's loss.
        """
        self._count_update()
        # A fused optimizer is called even for a step that the loss scaler skips, and is told so in `found_inf`.
        groups = optimizer.param_groups if getattr(optimizer, "found_inf", None) is None else ()
        with plain_torch():
            parameters = [each for group in groups for each in group["params"]]
            norms = self._norms.of_gradients(parameters, step.number, max_bytes)
        self._trace.add_norms(step, "gradient", norms)
        self._trace.on_optimizer_step(step, optimizer)
        has_scaler = self._has_scaler

        def read() -> None:
            self._warnings.clear(ClearedBy.OPTIMIZER_STEP)
            if found := self._non_finite_gradients(norms, step):
                self._warnings.hold(found, ClearedBy.SCALER_SKIP)
            if not has_scaler:
                self._warnings.send_held(ClearedBy.SCALER_SKIP)

        self._readback.then(read)

    def on_backward_end(self, step: StepInfo, roots: Any, returned: Any, max_bytes: float = math.inf) -> None:
        """Check the loss, and also the gradients if neither an optimizer nor a loss scaler uses them.

        `roots` has the tensors that were differentiated, and `returned` is the result of `torch.autograd.grad`.
        """
        with no_modes():
            for root in tensors_in(roots):
                if loss := self._check_loss(step, root):
                    self._readback.then(partial(self._trace_loss, step, loss, torch_name(root.dtype)))
        self._passes += 1
        if self._has_scaler or self._passes <= _STALL_FACTOR * self._usual_passes:
            return
        with plain_torch():
            if gradients := tensors_in(returned):
                norms = self._norms.of_tensors((gradient, Part("", "")) for gradient in gradients)
            else:
                # FSDP replaces the parameters with views, and torch warns if their `grad` is read.
                models = [*self._norms.models.values()]
                leaves = [each for model in models for each in model.parameters() if each.is_leaf]
                norms = self._norms.of_gradients(leaves, step.number, max_bytes, may_be_freed=True)
        self._trace_last_gradients = partial(self._trace.add_norms, step, "gradient", norms)

        def read() -> None:
            if found := self._non_finite_gradients(norms, step):
                self._warnings.hold(found, ClearedBy.OPTIMIZER_STEP)

        self._readback.then(read)

    def on_forward_end(self, step: StepInfo, module: nn.Module, output: Any, max_bytes: float = math.inf) -> None:
        """Check the first floating-point output of an outermost model or loss module, if it ran without gradients.

        The trace also gets it with gradients, as long as there has been no backward pass, and a model's weights.
        """
        is_model, is_checked = id(module) in self._norms.models, not torch.is_grad_enabled()
        if is_model:
            self._trace.on_model_end(step, module, max_bytes, has_gradients=not is_checked)
        is_traced = is_model and self._trace.traces(step) and (is_checked or not (self._passes or self._usual_passes))
        if not (is_traced or (is_checked and (is_model or isinstance(module, nn.modules.loss._Loss)))):
            return
        with no_modes():
            floats = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
            if has_loss := bool(floats) and floats[0].dim() == 0:
                if is_checked:
                    self._check_loss(step, floats[0])
                floats = floats[1:] + floats[:1] if is_traced else []
            if (values := self._norms.reducible(floats[0] if floats else None)) is None:
                return
            if not self._norms.may_launch(device := values.device, values.dtype):
                return
            norm = (
                self._trace.read_output(step, module, values)
                if is_traced
                else self._readback.read(wide_norm(values))[0]
            )

        def read() -> None:
            if math.isnan(norm.value):  # an infinity may be a mask
                self._warnings.report(NonFiniteStep(step, device, "the model's output has a NaN", "forward"))

        if is_checked and not has_loss:
            self._readback.then(read)

    def on_loss_scaler(self, step: StepInfo, scaler: Any, updates: bool) -> None:
        """Note a call of a `GradScaler`, and if it `updates` its scale, check whether it has skipped the step.

        A scaler that skips a step does not call the optimizer, so only its own flags show that.
        """
        self._has_scaler, self._trace_last_gradients, scale = True, None, scaler._scale
        step = self._scaler_step or step
        self._scaler_step = None if updates else step
        if not updates or devices.is_capturing_graph(device := scale.device):
            return
        states = scaler._per_optimizer_states.values()
        flags = [flag for state in states for flag in state["found_inf_per_device"].values()]
        with no_modes():
            value, *found_inf = (self._readback.read(tensor.view(()).clone())[0] for tensor in (scale, *flags))

        def read() -> None:
            skipped = any(flag.value for flag in found_inf)
            self._trace.add(step, Series("loss scale"), Reading((value.value, float(skipped))))
            self._warnings.on_scaler_update(step, device, value.value, skipped=skipped)

        self._readback.then(read)

    def on_update_start(self, update: Update) -> None:
        """Learn of a framework's loss scaler and master weights, before it steps torch's optimizer."""
        self._has_scaler |= update.has_dynamic_scale
        if id(update.owner) not in self._known_owners:
            self._known_owners.add(id(update.owner))
            self._modules.add_master_weights(update.master_weights())

    def on_update_end(self, step: StepInfo, update: Update) -> None:
        """Check whether a framework has skipped its update. Torch's optimizer never gets those gradients."""
        self._count_update()
        device, skipped = self._model_device(), update.was_skipped
        if update.has_dynamic_scale:
            with no_modes():
                scale = update.loss_scale() if skipped else math.inf
            self._readback.then(partial(self._trace.add, step, Series("loss scale"), Reading((0.0, float(skipped)))))
            self._readback.then(partial(self._warnings.on_scaler_update, step, device, scale, skipped=skipped))
        elif skipped and not self._has_scaler:
            found = NonFiniteStep(step, device, "its gradients are not finite, so its update was skipped")
            self._readback.then(partial(self._warnings.report, found))

    def end_step(self) -> None:
        """Give the trace the gradients of a step in which no optimizer has used them."""
        if self._trace_last_gradients:
            self._trace_last_gradients()
            self._trace_last_gradients = None

    def finish(self) -> None:
        """Have the trace and the Warnings that are still held sent, after all earlier copies have been read."""
        self.end_step()
        self._readback.then(self._warnings.send_held)
        self._trace.end_step(is_urgent=True)

    def _count_update(self) -> None:
        self._passes, self._usual_passes = 0, self._passes or self._usual_passes or 1
        self._trace_last_gradients = None

    def _model_device(self) -> torch.device:
        parameters = (each for model in [*self._norms.models.values()] for each in model.parameters())
        return next((each.device for each in parameters), torch.device("cpu"))

    def _non_finite_gradients(self, norms: list[Norms], step: StepInfo) -> NonFiniteStep | None:
        device = next((each.device for each in norms if not all(map(math.isfinite, each.values.value))), None)
        if device is None:
            return None
        pairs = (pair for each in norms for pair in zip(each.values.value, each.parts, strict=True))
        # Backward runs from the last module to the first, so the last affected one is nearest to the source.
        module = self._modules.last_in_model(part.owner for norm, part in pairs if not math.isfinite(norm))
        return NonFiniteStep(step, device, "its gradients are not finite", module=module)

    def _check_loss(self, step: StepInfo, root: Tensor) -> Pending | None:
        """Check a scalar loss, and return it. It is only copied, so this works even where the screens are off."""
        values = as_real_dense(local_shard(root))
        if values is None or values.numel() != 1 or devices.is_capturing_graph(device := values.device):
            return None
        (loss,) = self._readback.read(values.detach().view(()).clone())

        def read() -> None:
            if math.isfinite(loss.value):
                return
            found = NonFiniteStep(step, device, f"its loss is {loss.value}", "forward")
            if math.isnan(loss.value):
                self._warnings.report(found)
            else:  # a scaled loss may overflow
                self._warnings.hold(found, ClearedBy.SCALER_SKIP)

        self._readback.then(read)
        return loss

    def _trace_loss(self, step: StepInfo, loss: Pending, dtype: str) -> None:
        self._trace.add(step, Series("loss"), Reading((loss.value,), dtype=dtype))
