"""The check that every step gets: whether its loss and gradients are finite. It never waits for the device."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from msprobe_lite.capture import devices
from msprobe_lite.capture.courier import Courier
from msprobe_lite.capture.ledger import Ledger
from msprobe_lite.capture.modules import Modules
from msprobe_lite.capture.non_finite_steps import Finding, Moment, NonFiniteSteps
from msprobe_lite.capture.screening import Screening, magnitudes, readable
from msprobe_lite.capture.snapshots import unobserved
from msprobe_lite.capture.staging import Staged
from msprobe_lite.records.call import tensors_in

# Each tensor costs the host more than a vector this long costs the device, so such vectors are joined first.
_SHORT_VECTOR = 1 << 14
_REMEMBERED_GROUPINGS = 1024
# After this many times the usual backward passes with no update, each further pass has its gradients checked.
_STALLED = 4
# Where no step ends, the copies are read once this many are waiting.
_MOST_UNREAD = 32


class _Group(NamedTuple):
    """The positions of the gradients that share a device and a dtype."""

    device: torch.device
    dtype: torch.dtype
    large: list[int]
    small: list[int]
    # Of the large ones.
    modules: list[str]


# The copy of a number for each gradient, and the modules of the first of them.
_Sizes = tuple[Staged, torch.device, list[str]]


class GradientCheck:
    """It keeps none of the user's tensors. `on_trip` asks for the next step to be checked."""

    def __init__(
        self, ledger: Ledger, courier: Courier, screening: Screening, modules: Modules, on_trip: Callable[[], None]
    ) -> None:
        self._courier, self._screening, self._modules = courier, screening, modules
        self._steps = NonFiniteSteps(ledger, on_trip)
        self._models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._groups: dict[tuple[Any, ...], list[_Group]] = {}
        # The backward passes since the last update, and those that the last update took.
        self._passes = self._usual_passes = self._unread = 0
        self._has_scaler = False
        # When the scaler first acted since its last update. An optimizer may end the step before the next one.
        self._scaled_at: Moment | None = None

    def follow(self, model: nn.Module) -> None:
        """Its gradients are checked if no optimizer takes them."""
        self._models[id(model)] = model

    def optimizer_steps(self, moment: Moment, optimizer: Any) -> None:
        self._passes, self._usual_passes = 0, self._passes or self._usual_passes or 1
        # A fused optimizer is called even for a step that the loss scaler skips, and is told so in `found_inf`.
        groups = optimizer.param_groups if getattr(optimizer, "found_inf", None) is None else ()
        sizes = self._sizes_for_optimizer([each for group in groups for each in group["params"]])
        has_scaler = self._has_scaler

        def read() -> None:
            self._steps.excuse("update")
            if finding := _finding_in(sizes, moment):
                self._steps.hold(finding, "skip")
            if not has_scaler:
                self._steps.release("skip")

        self._later((device for _, device, _ in sizes), read)

    def backward_ends(self, moment: Moment, roots: Any, returned: Any) -> None:
        """Checks the loss, and also the gradients if neither an optimizer nor a loss scaler takes them."""
        for root in tensors_in(roots):
            self._check_loss(moment, root)
        self._passes += 1
        if self._has_scaler or self._passes <= _STALLED * self._usual_passes:
            return
        if gradients := tensors_in(returned):
            sizes = self._sizes_of(gradients, [""] * len(gradients))
        else:
            # FSDP puts views in place of the parameters, and torch warns if their `grad` is read.
            leaves = [each for model in [*self._models.values()] for each in model.parameters() if each.is_leaf]
            sizes = self._sizes_of(_gradients_of(leaves), [*map(self._modules.owner_of, leaves)])

        def read() -> None:
            if finding := _finding_in(sizes, moment):
                self._steps.hold(finding, "update")

        if sizes:
            self._later((device for _, device, _ in sizes), read)

    def forward_ends(self, moment: Moment, module: nn.Module, output: Any) -> None:
        """For an outermost module that ran without gradients. Checks the first output of a model or of a loss."""
        if id(module) not in self._models and not isinstance(module, nn.modules.loss._Loss):
            return
        with unobserved():
            first = next((tensor for tensor in tensors_in(output) if tensor.is_floating_point()), None)
            if first is not None and first.dim() == 0:
                self._check_loss(moment, first)
                return
        sizes = self._sizes_of([first], [""])

        def read() -> None:
            for copy, device, _ in sizes:
                if math.isnan(copy.numbers()[0]):  # an infinity may be a mask
                    self._steps.report(Finding(moment, device, "the model's output has a NaN", "forward"))

        if sizes:
            self._later((device for _, device, _ in sizes), read)

    def scaler_acts(self, moment: Moment, scaler: Any, updates: bool) -> None:
        """A scaler that skips a step does not call the optimizer, so its own flags are all that shows."""
        self._has_scaler, scale = True, scaler._scale
        moment = self._scaled_at or moment
        self._scaled_at = None if updates else moment
        if not updates or devices.is_capturing_graph(device := scale.device):
            return
        states = scaler._per_optimizer_states.values()
        flags = [flag for state in states for flag in state["found_inf_per_device"].values()]
        with unobserved():
            copies = [Staged(tensor.view(()), waits=False) for tensor in (scale, *flags)]

        def read() -> None:
            value, *found = (copy.numbers() for copy in copies)
            self._steps.scaler_updates(moment, device, value, any(found))

        self._later({tensor.device for tensor in (scale, *flags)}, read)

    def finish(self) -> None:
        """Has the findings reported that nothing has excused."""
        self._courier.when_copied((), self._steps.release)

    def _check_loss(self, moment: Moment, root: Tensor) -> None:
        """Only copies it, so this works even where the screens are off."""
        with _plain_torch():
            loss = readable(_local(root))
            if loss is None or loss.numel() != 1 or devices.is_capturing_graph(device := loss.device):
                return
            copy = Staged(loss.view(()), waits=False)

        def read() -> None:
            value = copy.numbers()
            if math.isnan(value):
                self._steps.report(Finding(moment, device, "its loss is nan", "forward"))
            elif math.isinf(value):  # a scaled loss may overflow
                self._steps.hold(Finding(moment, device, f"its loss is {value}", "forward"), "skip")

        self._later([device], read)

    def _sizes_for_optimizer(self, parameters: list[Tensor]) -> list[_Sizes]:
        """Runs in every step, so it remembers how ordinary gradients are grouped."""
        grads = _gradients_of(parameters)
        with _plain_torch():
            kinds = (None if grad is None else (grad.dtype, grad.device, grad.layout, grad.numel()) for grad in grads)
            key = (*map(id, parameters), *kinds)
            # Taken out while it is in use, so that one which no longer fits is made anew.
            values, groups = grads, self._groups.pop(key, None)
            if groups is None:
                values = [*map(self._values_of, grads)]
                groups = _grouped(values, [*map(self._modules.owner_of, parameters)])
            sizes = self._sizes(values, groups)
        if values is grads or all(value is None or value is grad for value, grad in zip(values, grads, strict=True)):
            if len(self._groups) >= _REMEMBERED_GROUPINGS:
                self._groups.clear()
            self._groups[key] = groups
        return sizes

    def _sizes_of(self, tensors: Sequence[Tensor | None], modules: list[str]) -> list[_Sizes]:
        with _plain_torch():
            values = [*map(self._values_of, tensors)]
            return self._sizes(values, _grouped(values, modules))

    def _values_of(self, tensor: Tensor | None) -> Tensor | None:
        """Returns the real, dense values of a tensor that may be a DTensor, sparse or complex."""
        if tensor is None:
            return None
        tensor = _local(tensor)
        if tensor.layout is not torch.strided and not (tensor.is_nested or tensor.is_mkldnn):
            tensor = tensor._values() if tensor.is_sparse else tensor.values()
        return self._screening.values_of(tensor.conj() if tensor.is_conj() else tensor)

    def _sizes(self, values: list[Any], groups: list[_Group]) -> list[_Sizes]:
        sizes = []
        for device, dtype, large, small, modules in groups:
            if not devices.is_capturing_graph(device) and self._screening.allows(device, dtype):
                tensors = [values[position] for position in large]
                tensors += [torch.cat([values[position] for position in small])] if small else []
                sizes.append((Staged(magnitudes(tensors), waits=False), device, modules))
        return sizes

    def _later(self, places: Iterable[torch.device], read: Callable[[], None]) -> None:
        def errand() -> None:
            with unobserved():
                read()
            self._unread = 0

        self._courier.when_copied(set(places), errand)
        self._unread += 1
        if self._unread > _MOST_UNREAD:
            self._courier.poll()


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """Autocast would refuse to join gradients of the other 16-bit dtype."""
    with unobserved(), torch.no_grad(), torch._C._DisableAutocast():
        yield


def _local(tensor: Any) -> Any:
    """Returns a DTensor's shard, and anything else as it is."""
    return tensor if type(tensor) is Tensor else getattr(tensor, "_local_tensor", tensor)


def _gradients_of(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Megatron accumulates in `main_grad`, and leaves None or a placeholder in `grad`."""
    with unobserved():
        return [
            _local(each.grad if (main := getattr(each, "main_grad", None)) is None else main) for each in parameters
        ]


def _grouped(values: list[Tensor | None], modules: list[str]) -> list[_Group]:
    groups: dict[tuple[torch.device, torch.dtype], _Group] = {}
    for position, tensor in enumerate(values):
        if tensor is None:
            continue
        kind = (tensor.device, tensor.dtype)
        group = groups.get(kind) or groups.setdefault(kind, _Group(*kind, [], [], []))
        if tensor.dim() == 1 and len(tensor) <= _SHORT_VECTOR:
            group.small.append(position)
        else:
            group.large.append(position)
            group.modules.append(modules[position])
    return list(groups.values())


def _finding_in(sizes: list[_Sizes], moment: Moment) -> Finding | None:
    read = [(copy.numbers(), device, modules) for copy, device, modules in sizes]
    device = next((device for numbers, device, _ in read if not all(map(math.isfinite, numbers))), None)
    if device is None:
        return None
    pairs = (pair for numbers, _, modules in read for pair in zip(numbers, modules, strict=False))
    spoilt = [module for size, module in pairs if not math.isfinite(size)]
    # Backward runs from the last parameter to the first, so the last that is spoilt is nearest the source.
    return Finding(moment, device, "its gradients are not finite", module=spoilt[-1] if spoilt else "")
