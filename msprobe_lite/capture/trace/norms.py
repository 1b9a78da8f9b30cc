"""Launches the norms of gradients and weights by top module. Those of a large model take turns."""

import math
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from msprobe_lite.capture import devices
from msprobe_lite.capture.context.framework_models import gradient_of, named_modules
from msprobe_lite.capture.context.modules import ModuleStack
from msprobe_lite.capture.monitors.screen_support import SCREENED_DTYPES, ScreenSupport, two_norms
from msprobe_lite.capture.trace.readback import Pending, Readback
from msprobe_lite.capture.values.naming import unwrapped_path
from msprobe_lite.records.trace import ALL_VECTORS, VECTORS

# Each tensor costs the host more than a vector this long costs the device, so such vectors are concatenated first.
_SHORT_VECTOR = 1 << 14
_MAX_CACHED_PLANS = 1024


class Part(NamedTuple):
    """What one norm belongs to."""

    # The module and the label of its series.
    module: str
    label: str
    # The path of the module that owns the tensor, as reports name it.
    owner: str = ""


_ALL_VECTORS = Part("", ALL_VECTORS)


class Norms(NamedTuple):
    """The norms of some tensors that share a device and a dtype."""

    values: Pending
    device: torch.device
    dtype: torch.dtype
    parts: list[Part]
    sizes: list[int]


class _Turns:
    """Divides items into turns by their top modules, in the same way in every run.

    The period is a power of two, so a run with a longer one reads a subset of what another run reads in that step.
    """

    def __init__(self) -> None:
        self._by_module: dict[str, list[Any]] = {}
        self._by_period: dict[int, dict[int, list[Any]]] = {}
        self._bytes = self._count = 0

    def add(self, module: str, item: Any, tensor: Tensor) -> None:
        self._by_module.setdefault(module, []).append(item)
        self._bytes, self._count = self._bytes + tensor.numel() * tensor.element_size(), self._count + 1

    def take(self, turn: int, max_bytes: float, max_count: float = math.inf) -> tuple[list[Any], bool]:
        """Return the items of a turn, which are within the limits on average, and whether those are all."""
        period = 1 << math.ceil(math.log2(max(1.0, self._bytes / max_bytes, self._count / max_count)))
        if (turns := self._by_period.get(period)) is None:
            turns = {}
            for module, items in self._by_module.items():
                # Numbered layers follow each other, so that the turns are even.
                name, _, last = module.rpartition(".")
                name, number = (name, int(last)) if last.isdecimal() else (module, 0)
                offset = zlib.crc32(name.encode(errors="replace")) + number
                turns.setdefault(offset % period, []).extend(items)
            self._by_period[period] = turns
        return turns.get(turn % period, []), period == 1


class _GradientPlan(NamedTuple):
    """How the parameters of one optimizer are read. Each item is a position among them, and a `Part`."""

    large: _Turns
    short: list[tuple[int, Part]]


class NormLauncher:
    """Launches the norms that both the trace and the gradient check read. It keeps none of the user's tensors alive.

    The caller must be inside `plain_torch` for norms, and otherwise inside `no_modes`.
    """

    def __init__(self, readback: Readback, support: ScreenSupport, modules: ModuleStack) -> None:
        self._readback, self._support, self._modules = readback, support, modules
        self.models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._gradient_plans: dict[tuple[int, ...], _GradientPlan] = {}
        # By the model's id. Each item is a weak reference to a module, a parameter's name in it, and a `Part`.
        self._weight_plans: dict[int, _Turns] = {}

    def track(self, model: nn.Module) -> None:
        """Remember a model, without keeping it alive."""
        if self.models.get(id(model)) is not model:
            self.models[id(model)] = model
            self._weight_plans.pop(id(model), None)

    def of_gradients(
        self, parameters: Sequence[Tensor], step: int, max_bytes: float, *, may_be_freed: bool = False
    ) -> list[Norms]:
        """Launch the norms of all short gradients together, and of the large ones whose turn it is.

        If `max_bytes` is infinite, every gradient also has a norm of its own. Unless an optimizer is about to read
        them, a framework may have freed their memory.
        """
        key, is_full = tuple(map(id, parameters)), max_bytes == math.inf
        if is_full or (plan := self._gradient_plans.get(key)) is None:
            if len(self._gradient_plans) >= _MAX_CACHED_PLANS:
                self._gradient_plans.clear()
            plan = self._gradient_plans[key] = self._plan_gradients(parameters)
        large, are_all = plan.large.take(step, max_bytes)
        # The module nearest to the source of a NaN may be among the others, so none is named.
        parts = [part if are_all else Part(*part[:2]) for _, part in large]
        tensors, short = (self._gradients(parameters, each, may_be_freed) for each in (large, plan.short))
        if is_full:
            tensors, parts = tensors + short, parts + [part for _, part in plan.short]
        return self._launch(tensors, parts, short)

    def of_weights(self, model: nn.Module, turn: int, max_bytes: float, max_count: float) -> list[Norms]:
        """Launch the norms of the model's weights whose turn it is."""
        if max_bytes == math.inf or id(model) not in self._weight_plans:
            self._weight_plans[id(model)] = self._plan_weights(model)
        items, _ = self._weight_plans[id(model)].take(turn, max_bytes, max_count)
        tables = (
            ({} if (module := owner()) is None else module._parameters, name, part) for owner, name, part in items
        )
        return self.of_tensors((table[name], part) for table, name, part in tables if name in table)

    def of_tensors(self, tensors: Iterable[tuple[Tensor | None, Part]]) -> list[Norms]:
        """Launch one norm for each tensor that has floating-point values."""
        pairs = list(tensors)
        return self._launch([self.reducible(tensor) for tensor, _ in pairs], [part for _, part in pairs], [])

    def reducible(self, tensor: Tensor | None) -> Tensor | None:
        """Return the real, dense values of a tensor that may be a DTensor, sparse or complex."""
        if tensor is None:
            return None
        tensor = local_shard(tensor)
        if tensor.layout is not torch.strided and not (tensor.is_nested or tensor.is_mkldnn):
            tensor = tensor._values() if tensor.is_sparse else tensor.values()
        values = self._support.reducible(tensor.conj() if tensor.is_conj() else tensor)
        return values.detach() if values is not None and values.requires_grad else values

    def may_launch(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Return whether a reduction of ours is safe on the device now."""
        return not devices.is_capturing_graph(device) and self._support.allows(device, dtype)

    def _gradients(
        self, parameters: Sequence[Tensor], items: list[tuple[int, Part]], may_be_freed: bool
    ) -> list[Tensor | None]:
        """Return the reducible gradients of the items. This runs in every step, so plain ones are not examined."""
        return [
            each
            if type(each := gradient_of(parameters[position])) is Tensor
            and not may_be_freed
            and each.dtype in SCREENED_DTYPES
            and each.layout is torch.strided
            and (
                each.is_cuda or each.is_cpu or (each.ndim == 1 and not each.is_meta)
            )  # others may be in an NPU's format
            else self.reducible(each)
            for position, _ in items
        ]

    def _launch(self, tensors: list[Tensor | None], parts: list[Part], short: list[Tensor | None]) -> list[Norms]:
        """Launch a norm for each of `tensors`, and one for all of `short`, for each device and dtype."""
        keys, short_keys = (
            [each is not None and (each.device, each.dtype) for each in part] for part in (tensors, short)
        )
        found = []
        for key in dict.fromkeys(keys + short_keys):
            if key and self.may_launch(*key):
                is_own = [each == key for each in keys]
                own: list[Any] = [*compress(tensors, is_own)]
                own_parts = [*compress(parts, is_own)]
                vectors: list[Any] = [*compress(short, (each == key for each in short_keys))]
                if vectors:
                    own.append(torch.cat([each if each.ndim == 1 else each.ravel() for each in vectors]))
                    own_parts.append(_ALL_VECTORS)
                found.append(Norms(self._readback.read(two_norms(own))[0], *key, own_parts, [*map(Tensor.numel, own)]))
        return found

    def _plan_gradients(self, parameters: Sequence[Tensor]) -> _GradientPlan:
        plan, modules = _GradientPlan(_Turns(), []), self._modules
        roots = {modules.path_of(model): modules.path_in_model(model) or "" for model in [*self.models.values()]}
        for position, parameter in enumerate(parameters):
            owner = modules.owner_of(parameter)
            part = _part_of(roots.get(owner, owner), parameter)._replace(owner=owner)
            if part.label == VECTORS:
                plan.short.append((position, part))
            else:
                plan.large.add(part.module, (position, part), local_shard(parameter))
        return plan

    def _plan_weights(self, model: nn.Module) -> _Turns:
        turns, seen = _Turns(), set()
        for path, module, name, parameter in _parameters_under(model, self._modules.path_in_model(model) or ""):
            if id(parameter) not in seen and not nn.parameter.is_lazy(parameter):
                seen.add(id(parameter))
                part = _part_of(path, parameter)
                turns.add(part.module, (weakref.ref(module), name, part), local_shard(parameter))
        return turns


def local_shard(tensor: Any) -> Any:
    """Return a DTensor's shard, and anything else as it is."""
    return tensor if type(tensor) is Tensor else getattr(tensor, "_local_tensor", tensor)


def _parameters_under(model: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    for path, module in named_modules(model, prefix):
        yield from ((path, module, name, each) for name, each in module._parameters.items() if each is not None)


def _part_of(path: str, parameter: Tensor) -> Part:
    """Return the series of a module's parameter. Its top module is the outermost numbered layer, or else itself."""
    names = unwrapped_path(path).split(".")
    depth = next((at + 1 for at, name in enumerate(names) if name.isdecimal()), len(names))
    is_short = not nn.parameter.is_lazy(parameter) and parameter.dim() <= 1 and parameter.numel() <= _SHORT_VECTOR
    return Part(".".join(names[:depth]), VECTORS if is_short else "")
