"""Checks in every step, checked or not, that the loss and the gradients are finite. It never waits for the device."""

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from msprobe_lite.capture import devices
from msprobe_lite.capture.context.framework_models import gradient_of
from msprobe_lite.capture.context.framework_updates import Update
from msprobe_lite.capture.context.modules import ModuleStack
from msprobe_lite.capture.monitors.screen_support import DeviceDtype, ScreenSupport, as_real_dense, magnitudes
from msprobe_lite.capture.monitors.step_warnings import ClearedBy, NonFiniteStep, StepInfo, StepWarnings
from msprobe_lite.capture.snapshot.copy_queue import CopyQueue
from msprobe_lite.capture.snapshot.host_copy import HostCopy
from msprobe_lite.capture.stats import CaptureStats
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.records.tree import tensors_in

# Each tensor costs the host more than a vector this long costs the device, so such vectors are concatenated first.
_SHORT_VECTOR = 1 << 14
_MAX_CACHED_GROUPINGS = 1024
# After this many times the usual number of backward passes with no update, each further pass has its gradients checked.
_STALL_FACTOR = 4
# If no step ends, the copies are read once more than this many are waiting.
_MAX_UNREAD = 32


class _Group(NamedTuple):
    """The positions of the gradients that share a device and a dtype."""

    device: torch.device
    dtype: torch.dtype
    large: list[int]
    short: list[int]
    # The module of each large one.
    modules: list[str]
    large_bytes: int = 0


class _Norms(NamedTuple):
    """The norms of one `_Group`: one for each large gradient, and a last one for all the short ones."""

    copy: HostCopy
    device: torch.device
    modules: list[str]


class GradientMonitor:
    """Sends a Warning for a step whose loss or gradients are not finite. It keeps none of the user's tensors alive.

    Args:
        stats: Receives the Warnings.
        copy_queue: Has the norms read once they have reached the host.
        support: Tells which devices and tensors can be screened.
        modules: Names the module that owns a parameter.
        on_warning: Called to have the next step checked.
    """

    def __init__(
        self,
        stats: CaptureStats,
        copy_queue: CopyQueue,
        support: ScreenSupport,
        modules: ModuleStack,
        on_warning: Callable[[], None],
    ) -> None:
        self._copy_queue, self._support, self._modules = copy_queue, support, modules
        self._warnings = StepWarnings(stats, on_warning)
        self._models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._groupings: dict[tuple[Any, ...], list[_Group]] = {}
        # The backward passes since the last update, and those before it.
        self._passes = self._usual_passes = 0
        # For each group, how many of its large gradients have had their turn.
        self._turns = Counter[tuple[Any, ...]]()
        self._unread = 0
        self._has_scaler = False
        # The frameworks' optimizers whose master weights have their modules' names, by id.
        self._known_owners: set[int] = set()
        # The step of the scaler's first call since its last update. The optimizer may end that step before the update.
        self._scaler_step: StepInfo | None = None

    def track(self, model: nn.Module) -> None:
        """Check this model's gradients if no optimizer steps, and its outputs if it runs without gradients."""
        if self._models.get(id(model)) is not model:
            self._models[id(model)] = model

    def on_optimizer_step(self, step: StepInfo, optimizer: Any, max_bytes: float = math.inf) -> None:
        """Check the gradients that the optimizer is given: all short ones, and large ones in turn, up to `max_bytes`.

        A NaN that spreads through the backward pass reaches the short gradients of biases and norms too. One that stays
        in a single large gradient reaches that weight, and so the next step's loss.
        """
        self._count_update()
        # A fused optimizer is called even for a step that the loss scaler skips, and is told so in `found_inf`.
        groups = optimizer.param_groups if getattr(optimizer, "found_inf", None) is None else ()
        norms = self._gradient_norms([each for group in groups for each in group["params"]], max_bytes)
        has_scaler = self._has_scaler

        def read() -> None:
            self._warnings.clear(ClearedBy.OPTIMIZER_STEP)
            if found := self._non_finite_gradients(norms, step):
                self._warnings.hold(found, ClearedBy.SCALER_SKIP)
            if not has_scaler:
                self._warnings.send_held(ClearedBy.SCALER_SKIP)

        self._read_later((each.device for each in norms), read)

    def on_backward_end(self, step: StepInfo, roots: Any, returned: Any) -> None:
        """Check the loss, and also the gradients if neither an optimizer nor a loss scaler uses them.

        `roots` has the tensors that were differentiated, and `returned` is the result of `torch.autograd.grad`.
        """
        for root in tensors_in(roots):
            self._check_loss(step, root)
        self._passes += 1
        if self._has_scaler or self._passes <= _STALL_FACTOR * self._usual_passes:
            return
        if gradients := tensors_in(returned):
            norms = self._norms_of(gradients, [""] * len(gradients))
        else:
            # FSDP replaces the parameters with views, and torch warns if their `grad` is read.
            leaves = [each for model in [*self._models.values()] for each in model.parameters() if each.is_leaf]
            norms = self._norms_of(_gradients_of(leaves), [*map(self._modules.owner_of, leaves)])

        def read() -> None:
            if found := self._non_finite_gradients(norms, step):
                self._warnings.hold(found, ClearedBy.OPTIMIZER_STEP)

        if norms:
            self._read_later((each.device for each in norms), read)

    def on_forward_end(self, step: StepInfo, module: nn.Module, output: Any) -> None:
        """Check the first floating-point output of an outermost model or loss module that ran without gradients."""
        if id(module) not in self._models and not isinstance(module, nn.modules.loss._Loss):
            return
        with no_modes():
            first = next((tensor for tensor in tensors_in(output) if tensor.is_floating_point()), None)
            if first is not None and first.dim() == 0:
                self._check_loss(step, first)
                return
        norms = self._norms_of([first], [""])

        def read() -> None:
            for copy, device, _ in norms:
                if math.isnan(copy.tolist()[0]):  # an infinity may be a mask
                    self._warnings.report(NonFiniteStep(step, device, "the model's output has a NaN", "forward"))

        if norms:
            self._read_later((each.device for each in norms), read)

    def on_loss_scaler(self, step: StepInfo, scaler: Any, updates: bool) -> None:
        """Note a call of a `GradScaler`, and if it `updates` its scale, check whether it has skipped the step.

        A scaler that skips a step does not call the optimizer, so only its own flags show that.
        """
        self._has_scaler, scale = True, scaler._scale
        step = self._scaler_step or step
        self._scaler_step = None if updates else step
        if not updates or devices.is_capturing_graph(device := scale.device):
            return
        states = scaler._per_optimizer_states.values()
        flags = [flag for state in states for flag in state["found_inf_per_device"].values()]
        with no_modes():
            copies = [HostCopy(tensor.view(()), blocking=False) for tensor in (scale, *flags)]

        def read() -> None:
            value, *found_inf = (copy.tolist() for copy in copies)
            self._warnings.on_scaler_update(step, device, value, skipped=any(found_inf))

        self._read_later((tensor.device for tensor in (scale, *flags)), read)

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
            self._read_later([device], partial(self._warnings.on_scaler_update, step, device, scale, skipped=skipped))
        elif skipped and not self._has_scaler:
            found = NonFiniteStep(step, device, "its gradients are not finite, so its update was skipped")
            self._read_later([device], partial(self._warnings.report, found))

    def finish(self) -> None:
        """Have the Warnings that are still held sent, after all earlier copies have been read."""
        self._copy_queue.on_complete((), self._warnings.send_held)

    def _count_update(self) -> None:
        self._passes, self._usual_passes = 0, self._passes or self._usual_passes or 1

    def _model_device(self) -> torch.device:
        parameters = (each for model in [*self._models.values()] for each in model.parameters())
        return next((each.device for each in parameters), torch.device("cpu"))

    def _non_finite_gradients(self, norms: list[_Norms], step: StepInfo) -> NonFiniteStep | None:
        groups = [(copy.tolist(), device, modules) for copy, device, modules in norms]
        device = next((device for values, device, _ in groups if not all(map(math.isfinite, values))), None)
        if device is None:
            return None
        pairs = (pair for values, _, modules in groups for pair in zip(values, modules, strict=False))
        # Backward runs from the last module to the first, so the last affected one is nearest to the source.
        module = self._modules.last_in_model(module for norm, module in pairs if not math.isfinite(norm))
        return NonFiniteStep(step, device, "its gradients are not finite", module=module)

    def _check_loss(self, step: StepInfo, root: Tensor) -> None:
        """Check a scalar loss. It is only copied, so this works even where the screens are off."""
        with _plain_torch():
            loss = as_real_dense(_local_shard(root))
            if loss is None or loss.numel() != 1 or devices.is_capturing_graph(device := loss.device):
                return
            copy = HostCopy(loss.view(()), blocking=False)

        def read() -> None:
            value = copy.tolist()
            found = NonFiniteStep(step, device, f"its loss is {value}", "forward")
            if math.isnan(value):
                self._warnings.report(found)
            elif math.isinf(value):  # a scaled loss may overflow
                self._warnings.hold(found, ClearedBy.SCALER_SKIP)

        self._read_later([device], read)

    def _gradient_norms(self, parameters: list[Tensor], max_bytes: float) -> list[_Norms]:
        """Launch the norms of the gradients. This runs in every step, so the grouping of plain gradients is cached."""
        grads = _gradients_of(parameters)
        with _plain_torch():
            kinds = (None if grad is None else (grad.dtype, grad.device, grad.layout, grad.numel()) for grad in grads)
            key = (*map(id, parameters), *kinds)
            # Removed while it is in use, so that a grouping which raises is made again.
            values, groups = grads, self._groupings.pop(key, None)
            if groups is None:
                values = [*map(self._reducible, grads)]
                groups = _group(values, [*map(self._modules.owner_of, parameters)])
            norms = self._launch_norms(values, [self._next_turn(group, values, max_bytes) for group in groups])
        if values is grads or all(value is None or value is grad for value, grad in zip(values, grads, strict=True)):
            if len(self._groupings) >= _MAX_CACHED_GROUPINGS:
                self._groupings.clear()
            self._groupings[key] = groups
        return norms

    def _next_turn(self, group: _Group, values: list[Any], max_bytes: float) -> _Group:
        """Return the group with only those large gradients whose turn it is."""
        if group.large_bytes <= max_bytes:
            return group
        key, chosen, nbytes = (group.device, group.dtype, len(group.large)), [], 0
        while nbytes < max_bytes:
            chosen.append(group.large[self._turns[key] % len(group.large)])
            nbytes += values[chosen[-1]].numel() * values[chosen[-1]].element_size()
            self._turns[key] += 1
        # The module nearest to the source may be among the others, so none is named.
        return group._replace(large=chosen, modules=[""] * len(chosen))

    def _norms_of(self, tensors: Sequence[Tensor | None], modules: list[str]) -> list[_Norms]:
        with _plain_torch():
            values = [*map(self._reducible, tensors)]
            return self._launch_norms(values, _group(values, modules))

    def _reducible(self, tensor: Tensor | None) -> Tensor | None:
        """Return the real, dense values of a tensor that may be a DTensor, sparse or complex."""
        if tensor is None:
            return None
        tensor = _local_shard(tensor)
        if tensor.layout is not torch.strided and not (tensor.is_nested or tensor.is_mkldnn):
            tensor = tensor._values() if tensor.is_sparse else tensor.values()
        return self._support.reducible(tensor.conj() if tensor.is_conj() else tensor)

    def _launch_norms(self, values: list[Any], groups: list[_Group]) -> list[_Norms]:
        norms = []
        for device, dtype, large, short, modules, _ in groups:
            if not devices.is_capturing_graph(device) and self._support.allows(device, dtype):
                tensors = [values[position] for position in large]
                tensors += [torch.cat([values[position] for position in short])] if short else []
                norms.append(_Norms(HostCopy(magnitudes(tensors), blocking=False), device, modules))
        return norms

    def _read_later(self, sources: Iterable[torch.device], read: Callable[[], None]) -> None:
        def callback() -> None:
            with no_modes():
                read()
            self._unread = 0

        self._copy_queue.on_complete(set(sources), callback)
        self._unread += 1
        if self._unread > _MAX_UNREAD:
            self._copy_queue.poll()


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """Disable modes, autograd and autocast. Autocast would refuse to concatenate the other 16-bit dtype."""
    with no_modes(), torch.no_grad(), torch._C._DisableAutocast():
        yield


def _local_shard(tensor: Any) -> Any:
    """Return a DTensor's shard, and anything else as it is."""
    return tensor if type(tensor) is Tensor else getattr(tensor, "_local_tensor", tensor)


def _gradients_of(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    with no_modes():
        return [_local_shard(gradient_of(each)) for each in parameters]


def _group(values: list[Tensor | None], modules: list[str]) -> list[_Group]:
    groups: dict[DeviceDtype, _Group] = {}
    for position, tensor in enumerate(values):
        if tensor is None:
            continue
        key = (tensor.device, tensor.dtype)
        group = groups.get(key) or groups.setdefault(key, _Group(*key, [], [], []))
        if tensor.dim() == 1 and len(tensor) <= _SHORT_VECTOR:
            group.short.append(position)
        else:
            group.large.append(position)
            group.modules.append(modules[position])
    sizes = [0 if tensor is None else tensor.numel() * tensor.element_size() for tensor in values]
    return [group._replace(large_bytes=sum(sizes[position] for position in group.large)) for group in groups.values()]
