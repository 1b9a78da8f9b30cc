"""Lists where a model's weights, buffers and caches lie in memory, without reading their values."""

import itertools
import math
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from msprobe_lite.capture.invariants.context import CheckContext, Site
from msprobe_lite.capture.invariants.fingerprints import local_values
from msprobe_lite.capture.torch_compat.state import owns_memory, storage_id
from msprobe_lite.records.call import storage_span

CACHE_NAME = re.compile("cache|state|past|running_", re.IGNORECASE)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_SCALARS = (bool, int, float, str, type(None))
_CONTAINERS = (list, tuple, dict)
# How deep and how wide the lists, dicts and objects in a module's attributes are searched.
_MAX_DEPTH, _MAX_ITEMS = 3, 256
# An allocator rounds sizes up, so a neighbour may begin this many bytes after a tensor's end.
_MAX_GAP = 512
# How many of the following tensors each one is compared with, and how many stretches of a strided one are looked at.
_NEARBY, _MAX_RUNS = 8, 256

# The start and the end of a stretch of memory, as addresses.
Span = tuple[int, int]
# The shape and the strides in bytes, with the bytes of an element as the last axis.
_Layout = tuple[tuple[int, int], ...]
_Keys = tuple[Any, ...]


@dataclass(eq=False, slots=True)
class Entry:
    """One name of a tensor. It keeps neither the tensor nor its module alive."""

    name: str
    site: Site
    # The id of the module that has it as an attribute. 0 for an argument of the model.
    owner: int
    is_parameter: bool
    find: Callable[[], Any]
    device: torch.device
    start: int
    end: int
    layout: _Layout
    # The same for the views of one storage. 0 for memory that torch has not allocated, whose extent is unknown.
    allocation: int

    @property
    def original(self) -> Any:
        """The object that its owner has now."""
        return self.find()

    def tensor(self) -> Tensor | None:
        """Return its values, or None if they are no longer at the same address."""
        values = local_values(self.original)
        return values.detach() if values is not None and span_of(values) == (self.start, self.end) else None

    def intersects(self, span: Span) -> bool:
        """Return whether it has a byte between these addresses, or a gap between its rows."""
        return self.start < span[1] and span[0] < self.end

    def __str__(self) -> str:
        return f"{self.name} (in {self.site.module_class})" if self.owner else f"the argument {self.name}"


def span_of(tensor: Tensor) -> Span:
    """Return the addresses of a tensor's first byte, and of the byte after its last."""
    start = tensor.data_ptr()
    count = tensor.numel() if tensor.is_contiguous() else storage_span(tensor.shape, tensor.stride())
    return start, start + count * tensor.element_size()


class MemoryMap:
    """The tensors of a model at one moment, by address. Make and use it inside `no_modes`.

    Args:
        context: Names the modules.
        models: Their parameters, their buffers and the tensors in their modules' attributes are listed.
        arguments: By name, the arguments of the first one's forward pass. The caches among them are listed too.
    """

    def __init__(self, context: CheckContext, models: list[nn.Module], arguments: dict[str, Any]) -> None:
        self.entries: list[Entry] = []
        self.by_owner: defaultdict[int, list[Entry]] = defaultdict(list)
        for module in {id(each): each for model in models for each in model.modules()}.values():
            site, attributes = context.site_of(module), vars(module)
            prefix = f"{path}." if (path := context.modules.path_in_model(module)) else ""
            # The tables of a scripted module cannot be iterated directly.
            tables = [(table, name) for table in ("_parameters", "_buffers") for name, _ in attributes[table].items()]
            reference = weakref.ref(module)
            for start in [*tables, *((name,) for name in sorted(attributes.keys() - _MODULE_INTERNALS))]:
                for tensor, keys, name in _search(_follow(reference, start), start, prefix + start[-1], _MAX_DEPTH):
                    self._add(
                        tensor, partial(_follow, reference, keys), name, site, id(module), keys[0] == "_parameters"
                    )
        for argument in filter(CACHE_NAME.search, arguments):
            for tensor, _, name in _search(arguments[argument], (argument,), argument, _MAX_DEPTH):
                self._add(tensor, weakref.ref(tensor), name, context.site_of(models[0]), 0, False)
        self.entries.sort(key=lambda each: (str(each.device), each.start, each.end))
        self.by_start: defaultdict[int, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            self.by_start[entry.start].append(entry)

    @cached_property
    def nearby_pairs(self) -> list[tuple[Entry, Entry]]:
        """The pairs of entries that intersect or lie next to each other, the one with the lower address first."""
        pairs = []
        for position, one in enumerate(self.entries):
            is_next = True
            for other in self.entries[position + 1 : position + 1 + _NEARBY]:
                # In one allocation, the next tensor is a neighbour however far away it is.
                is_near = other.start <= one.end + _MAX_GAP or (is_next and one.allocation == other.allocation != 0)
                if other.device != one.device or not is_near:
                    break
                pairs.append((one, other))
                is_next &= other.start < one.end
        return pairs

    def _add(
        self, tensor: Tensor, find: Callable[[], Any], name: str, site: Site, owner: int, is_parameter: bool
    ) -> None:
        # One that has a node is an activation, or a view that FSDP has put in a parameter's place.
        if (tensor.requires_grad and not is_parameter) or (values := local_values(tensor)) is None:
            return
        size = values.element_size()
        layout = (*((n, stride * size) for n, stride in zip(values.shape, values.stride(), strict=True)), (size, 1))
        allocation = storage_id(values) if not values.is_cpu or owns_memory(values.untyped_storage()) else 0
        entry = Entry(name, site, owner, is_parameter, find, values.device, *span_of(values), layout, allocation)
        self.entries.append(entry)
        self.by_owner[owner].append(entry)


def partial_overlap(one: Entry, other: Entry) -> int:
    """Return how many bytes the two share if each also has bytes of its own, and else 0. `one` must not begin later.

    A tensor that lies wholly in another is an alias, as a part of a flat buffer is. Interleaved views share nothing.
    """
    return _partial_overlap(one.layout, other.layout, other.start - one.start) if other.start < one.end else 0


@lru_cache(maxsize=1024)
def _partial_overlap(layout: _Layout, other_layout: _Layout, offset: int) -> int:
    ones, others = _runs(layout, 0), _runs(other_layout, offset)
    # Nothing is known beyond the last run of a list that was cut short.
    limit = min((runs[-1][1] for runs in (ones, others) if len(runs) == _MAX_RUNS), default=math.inf)
    edges = [(at, side, step) for side, runs in enumerate((ones, others)) for run in runs for at, step in _edges(run)]
    depth, covered, position = [0, 0], defaultdict[tuple[bool, bool], int](int), 0
    for at, side, step in sorted(edges):
        covered[depth[0] > 0, depth[1] > 0] += int(min(at, limit) - min(position, limit))
        depth[side], position = depth[side] + step, at
    return covered[True, True] if covered[True, False] and covered[False, True] else 0


def _edges(run: Span) -> tuple[tuple[int, int], ...]:
    return (run[0], 1), (run[1], -1)


def _runs(layout: _Layout, offset: int) -> list[Span]:
    """Return the first contiguous stretches of a tensor."""
    axes, length = sorted((stride, size) for size, stride in layout if size > 1 and stride), 1
    while axes and axes[0][0] == length:
        length *= axes.pop(0)[1]
    steps = (range(0, min(size, _MAX_RUNS) * stride, stride) for stride, size in reversed(axes))
    starts = itertools.islice(map(sum, itertools.product(*steps)), _MAX_RUNS)
    return [(offset + start, offset + start + length) for start in starts]


def _search(value: Any, keys: _Keys, name: str, depth: int) -> Iterator[tuple[Tensor, _Keys, str]]:
    """Yield each tensor in a value, with the keys that lead to it and its name."""
    if type(value) in _SCALARS or issubclass(type(value), nn.Module):
        return
    if issubclass(type(value), Tensor):
        yield value, keys, name
    elif depth and type(value) in _CONTAINERS:
        for key in [*itertools.islice(value if type(value) is dict else range(len(value)), _MAX_ITEMS)]:
            if type(key) in (int, str):
                yield from _search(value[key], (*keys, key), f"{name}[{key!r}]", depth - 1)
    elif depth and type(value).__dictoffset__ and CACHE_NAME.search(f"{keys[-1]} {type(value).__name__}"):
        for key, item in [*itertools.islice(_items_of(value).items(), _MAX_ITEMS)]:
            yield from _search(item, (*keys, key), f"{name}.{key}", depth - 1)


def _items_of(value: Any) -> Any:
    """Return a container as it is, and else the attributes. No code of the user's runs for that."""
    return value if isinstance(value, _CONTAINERS) else object.__getattribute__(value, "__dict__")


def _follow(module: weakref.ref[nn.Module], keys: _Keys) -> Any:
    """Return what a module has under these keys now. A weak reference to a weight would make `swap_tensors` fail."""
    value = module()
    try:
        for key in keys:
            value = _items_of(value)[key]
    except (AttributeError, LookupError, TypeError):
        return None
    return value
