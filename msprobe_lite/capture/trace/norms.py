"""Launches the norms of gradients and weights by top module. Those of a large model take turns."""

import math
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from msprobe_lite.capture import devices
from msprobe_lite.capture.context.framework_models import gradient_of, named_modules
from msprobe_lite.capture.context.modules import ModuleStack
from msprobe_lite.capture.monitors.screen_support import SCREENED_DTYPES, DeviceDtype, ScreenSupport, two_norms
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
                name, _, last = module.rpartition(".")
                offset = zlib.crc32(name.encode(errors="replace")) + int(last) if last.isdecimal() else None
                offset = zlib.crc32(module.encode(errors="replace")) if offset is None else offset
                turns.setdefault(offset % period, []).extend(items)
            self._by_period[period] = turns
        return turns.get(turn % period, []), period == 1


class _GradientPlan(NamedTuple):
    """How the parameters of one optimizer are read. Each item is a position among them, and a `Part`."""

    large: _Turns
    short: list[tuple[int, Part]]


class NormLauncher:
    """Launches the norms that both the trace and the gradient check read. It keeps none of the user's tensors alive.

    The caller must be inside `plain_torch`.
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
        single = [(gradient_of(parameters[at]), part if are_all else part._replace(owner="")) for at, part in large]
        short = [gradient_of(parameters[at]) for at, _ in plan.short]
        if is_full:
            single += zip(short, (part for _, part in plan.short), strict=True)
        if may_be_freed:
            return self._launch([(self.reducible(each), part) for each, part in single], map(self.reducible, short))
        return self._launch(single, short)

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
        return self._launch((self.reducible(tensor), part) for tensor, part in tensors)

    def reducible(self, tensor: Tensor | None) -> Tensor | None:
        """Return the real, dense values of a tensor that may be a DTensor, sparse or complex."""
        if tensor is None:
            return None
        tensor = local_shard(tensor)
        if tensor.layout is not torch.strided and not (tensor.is_nested or tensor.is_mkldnn):
            tensor = tensor._values() if tensor.is_sparse else tensor.values()
        return self._support.reducible(tensor.conj() if tensor.is_conj() else tensor)

    def may_launch(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Return whether a reduction of ours is safe on the device now."""
        return not devices.is_capturing_graph(device) and self._support.allows(device, dtype)

    def _launch(self, single: Iterable[tuple[Tensor | None, Part]], short: Iterable[Tensor | None] = ()) -> list[Norms]:
        """Launch a norm for each of `single`, and one for all of `short`. This runs in every step."""
        groups: dict[DeviceDtype, list[tuple[Tensor, Part]]] = {}
        vectors: dict[DeviceDtype, list[Tensor]] = {}
        for tensor, part in single:
            is_plain = _is_plain(tensor) and (tensor.is_cuda or tensor.is_cpu) and tensor.numel()  # type: ignore[union-attr]
            if (values := tensor if is_plain else self.reducible(tensor)) is not None:
                groups.setdefault((values.device, values.dtype), []).append((values, part))
        for tensor in short:
            if (values := tensor if _is_plain(tensor) else self.reducible(tensor)) is not None:
                vectors.setdefault((values.device, values.dtype), []).append(
                    values if values.ndim == 1 else values.ravel()
                )
        found = []
        for key in groups | vectors:
            if key[0].type != "meta" and self.may_launch(*key):
                entries = groups.get(key, []) + ([(torch.cat(vectors[key]), _ALL_VECTORS)] if key in vectors else [])
                tensors = [tensor for tensor, _ in entries]
                (pending,) = self._readback.read(two_norms(tensors))
                found.append(Norms(pending, *key, [part for _, part in entries], [*map(Tensor.numel, tensors)]))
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


def _is_plain(tensor: Tensor | None) -> bool:
    return type(tensor) is Tensor and tensor.dtype in SCREENED_DTYPES and tensor.layout is torch.strided


def _parameters_under(model: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    for path, module in named_modules(model, prefix):
        yield from ((path, module, name, each) for name, each in module._parameters.items() if each is not None)


def _part_of(path: str, parameter: Tensor) -> Part:
    """Return the series of a module's parameter. Its top module is the outermost numbered layer, or else itself."""
    names = unwrapped_path(path).split(".")
    depth = next((at + 1 for at, name in enumerate(names) if name.isdecimal()), len(names))
    is_short = not nn.parameter.is_lazy(parameter) and parameter.dim() <= 1 and parameter.numel() <= _SHORT_VECTOR
    return Part(".".join(names[:depth]), VECTORS if is_short else "")
