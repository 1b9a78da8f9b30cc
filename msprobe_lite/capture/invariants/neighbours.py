"""Finds writes that leave their tensor, by watching the memory next to it, and caches that two layers overwrite."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from msprobe_lite.capture.invariants.context import CheckContext, Site
from msprobe_lite.capture.invariants.fingerprints import Fingerprint, local_values
from msprobe_lite.capture.invariants.memory_map import CACHE_NAME, Entry, MemoryMap, Span, partial_overlap, span_of
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.ranks import world_size
from msprobe_lite.records.invariants import Invariant
from msprobe_lite.records.tree import tensors_in

# So much is read of each end of a neighbour, and so many samples of a cache that several layers have.
_END_BYTES, _CACHE_SAMPLES = 4 << 20, 1 << 16
_MAX_NEIGHBOURS = 16
_ADVICE = "look for a kernel that writes out of bounds, as with a padded length or a slot of -1"

# The fingerprints of a tensor's half with the lower addresses, and of its other half.
_Ends = tuple[Fingerprint | None, Fingerprint | None]


class _Guard(NamedTuple):
    """A tensor that a module must not write, next to one that it may."""

    own: Entry
    neighbour: Entry
    before: _Ends


@dataclass(eq=False)
class _Scope:
    """One call of a module."""

    module_id: int
    site: Site
    guards: list[_Guard] = field(default_factory=list)
    caches: list[tuple[Entry, Fingerprint | None]] = field(default_factory=list)


class _CacheUse(NamedTuple):
    module_id: int
    site: Site
    step: int
    entry: Entry
    before: Fingerprint
    after: Fingerprint


class NeighbourCheck:
    """Takes fingerprints around each call of a module that has a buffer or a cache, and between checked passes."""

    def __init__(self, context: CheckContext) -> None:
        self._context = context
        self._memory: MemoryMap | None = None
        self._neighbours: dict[Entry, list[Entry]] = {}
        self._scopes: list[_Scope] = []
        # The addresses of the caches that have several names, and the calls that may have written each.
        self._cache_uses: dict[int, list[_CacheUse]] = {}
        # The path of a module, and the name of a tensor of another that its operators are seen to use.
        self._allowed: set[tuple[str, str]] = set()
        # By model and name: the address and the fingerprints of a tensor when the last checked pass ended.
        self._last_seen: dict[tuple[str, str], tuple[int, _Ends]] = {}
        self._blamed: set[str] = set()

    def on_pass_start(self, memory: MemoryMap, *, is_training: bool) -> None:
        """Find the neighbours, and compare the weights that nothing should have written since the last checked pass."""
        self._memory, self._scopes = memory, []
        neighbours = defaultdict(list)
        for one, other in memory.nearby_pairs:
            if one.end <= other.start or _are_interleaved(one, other):
                neighbours[one].append(other)
                neighbours[other].append(one)
        self._neighbours = dict(neighbours)
        shared = (start for start, entries in memory.by_start.items() if len(entries) > 1 and _is_one_cache(entries))
        self._cache_uses = {start: [] for start in shared} | self._cache_uses
        self._compare_with_last_pass(is_training)

    def on_pass_end(self) -> None:
        """Stop watching until the next pass."""
        self._memory, self._neighbours, self._scopes = None, {}, []

    def on_turn_end(self) -> None:
        """Have the shared caches judged."""
        for uses in self._cache_uses.values():
            if len({use.module_id for use in uses}) > 1:
                fingerprints = [each for use in uses for each in (use.before, use.after)]
                self._context.judge_later(fingerprints, partial(self._judge_cache, uses))
        self._cache_uses = {}

    def on_module_start(self, module: nn.Module, site: Site, inputs: Any) -> None:
        """Take fingerprints of the tensors next to those that the module may write."""
        if self._memory is None:
            return
        given = [values for values in map(local_values, tensors_in(inputs)) if values is not None]
        passed = [entry for values in given for entry in self._memory.by_start.get(values.data_ptr(), ())]
        own = [*self._memory.by_owner.get(id(module), ()), *passed]
        if not (writable := [entry for entry in own if not entry.is_parameter]):
            return
        scope, inside = _Scope(id(module), site), {id(each) for each in module.modules()}
        spans = [*map(span_of, given), *((entry.start, entry.end) for entry in writable)]
        pairs = {each.start: (entry, each) for entry in writable for each in self._neighbours.get(entry, ())}
        for entry, neighbour in [*pairs.values()][:_MAX_NEIGHBOURS]:
            names = self._memory.by_start[neighbour.start]
            is_own = any(each.owner in inside for each in names) or _is_within(neighbour, spans)
            if (neighbour.is_parameter or not is_own) and (site.module, neighbour.name) not in self._allowed:
                scope.guards.append(_Guard(entry, neighbour, self._take_ends(neighbour)))
        for entry in {each.start: each for each in writable if each.start in self._cache_uses}.values():
            scope.caches.append((entry, self._context.take(entry.tensor(), _CACHE_SAMPLES)))
        # A module that only hands a cache on is not the one that writes it.
        for outer in self._scopes:
            outer.caches = [each for each in outer.caches if all(each[0].start != e.start for e, _ in scope.caches)]
        self._scopes.append(scope)

    def on_module_end(self, module: nn.Module) -> None:
        """Take the fingerprints again."""
        if not self._scopes or self._scopes[-1].module_id != id(module):
            return
        scope, context = self._scopes.pop(), self._context
        for guard in scope.guards:
            after = self._take_ends(guard.neighbour)
            judge = partial(self._judge_guard, scope.site, guard, after, context.steps.number)
            context.judge_later([*guard.before, *after], judge)
        for entry, before in scope.caches:
            if before and (now := context.take(entry.tensor(), _CACHE_SAMPLES)):
                use = _CacheUse(scope.module_id, scope.site, context.steps.number, entry, before, now)
                self._cache_uses[entry.start].append(use)

    def before_operator(self, kernel: Kernel, args: Args, kwargs: Kwargs) -> None:
        """Allow a module to write a neighbour that its operators are given, or a weight that they write by name."""
        if not (guards := [(scope, guard.neighbour) for scope in self._scopes for guard in scope.guards]):
            return
        named = kernel.named_arguments(args, kwargs)
        used, written = _spans_in(named), _spans_in([*map(named.get, kernel.written)])
        for scope, neighbour in guards:
            span = neighbour.start, neighbour.end
            # A sharded model gathers many weights in one write.
            is_gathered = world_size() > 1 and _is_within(neighbour, written)
            if is_gathered or span in (written if neighbour.is_parameter else used):
                self._allowed.add((scope.site.module, neighbour.name))

    def _take_ends(self, entry: Entry) -> _Ends:
        if (tensor := entry.tensor()) is None or tensor.numel() == 1:
            return self._context.take(tensor), None
        tensor = tensor.view(-1) if tensor.is_contiguous() else tensor
        axis = max(range(tensor.dim()), key=lambda each: tensor.stride(each) * (tensor.shape[each] > 1))
        length, most = tensor.shape[axis], max(_END_BYTES // max(tensor.stride(axis) * tensor.element_size(), 1), 1)
        low, high = min(length // 2, most), min(length - length // 2, most)
        return self._context.take(tensor.narrow(axis, 0, low)), self._context.take(tensor.narrow(axis, -high, high))

    def _judge_guard(self, site: Site, guard: _Guard, after: _Ends, step: int) -> None:
        own, neighbour, before = guard
        near, far = _changed_ends(before, after, is_above=neighbour.start > own.start)
        if own.allocation == neighbour.allocation and world_size() == 1:
            is_hit = near or far
        else:  # they are neighbours by chance, or a copy from another rank may have replaced the whole of it
            is_hit = near and not far and before[1] is not None
        if is_hit and (site.module, neighbour.name) not in self._allowed:
            side = "after" if neighbour.start > own.start else "before"
            cause = f"it changed while that module ran, and lies just {side} {own.name} in memory"
            self._report(site, neighbour, step, f"{site} wrote into {neighbour} in step {step}: {cause}; {_ADVICE}")

    def _compare_with_last_pass(self, is_training: bool) -> None:
        """Find a weight that has changed only at the end next to a rewritten tensor, as after a load that overran."""
        ends: dict[Entry, tuple[_Ends, _Ends]] = {}

        def old_and_new(entry: Entry) -> tuple[_Ends, _Ends]:
            if entry not in ends:
                key, now = (entry.site.module, entry.name), self._take_ends(entry)
                start, before = self._last_seen.get(key, (0, now))
                ends[entry], self._last_seen[key] = (before if start == entry.start else now, now), (entry.start, now)
            return ends[entry]

        # Other ranks may be filling any part of a flat buffer.
        for weight, neighbours in self._neighbours.items() if world_size() == 1 else ():
            if weight.is_parameter and not (is_training and weight.original.requires_grad):
                for other in neighbours:
                    if other.allocation == weight.allocation and not other.intersects((weight.start, weight.end)):
                        seen = old_and_new(weight), old_and_new(other)
                        judge = partial(self._judge_weight, weight, other, *seen, self._context.steps.number)
                        self._context.judge_later([each for pair in seen for half in pair for each in half], judge)

    def _judge_weight(
        self, weight: Entry, other: Entry, own: tuple[_Ends, _Ends], others: tuple[_Ends, _Ends], step: int
    ) -> None:
        near, far = _changed_ends(*own, is_above=weight.start > other.start)
        if near and not far and own[0][1] is not None and all(_changed_ends(*others, is_above=True)):
            cause = "only the end next to it has changed; look for a load or a kernel that writes past its tensor"
            self._report(weight.site, weight, step, f"a write to {other} landed in {weight} by step {step}: {cause}")

    def _judge_cache(self, uses: list[_CacheUse]) -> None:
        """Report a module that has overwritten elements which another has written in the same pass."""
        writers: list[tuple[_CacheUse, Tensor]] = []
        for use in (each for each in uses if each.before.bits != each.after.bits):
            written = use.before.values().nan_to_num() != use.after.values().nan_to_num()
            for first, earlier in writers:
                is_comparable = first.module_id != use.module_id and first.after.shape == use.after.shape
                if is_comparable and torch.any(earlier & written):
                    names = f"{first.entry.name} and {use.entry.name} are" if first.entry is not use.entry else "it is"
                    message = (
                        f"{use.site} overwrote what {first.site} had written to its cache in step {use.step}: "
                        f"{names} the same memory; give each layer a tensor of its own"
                    )
                    self._report(use.site, first.entry, use.step, message)
                    return
            writers.append((use, written))

    def _report(self, site: Site, victim: Entry, step: int, message: str) -> None:
        # The innermost module ends first, and so is the one that is named.
        if victim.name not in self._blamed:
            self._blamed.add(victim.name)
            self._context.report(Invariant.OVERLAP, site, step, "forward", victim.device, victim.name, message)


def _is_one_cache(entries: list[Entry]) -> bool:
    """Return whether tensors at one address are caches of several layers, and not meant to be shared by their names."""
    caches = [each for each in entries if not each.is_parameter and each.end - each.start > 8]
    names = [each.name.rpartition(".")[2].lower() for each in caches]
    is_scratch = any(word in name for name in names for word in ("shared", "scratch", "workspace", "tmp", "temp"))
    return len(caches) > 1 and all(map(CACHE_NAME.search, names)) and not is_scratch


def _are_interleaved(one: Entry, other: Entry) -> bool:
    return one.start != other.start and one.layout == other.layout and not partial_overlap(one, other)


def _changed_ends(before: _Ends, after: _Ends, *, is_above: bool) -> list[bool]:
    """Return whether the near end of a neighbour has changed, and whether its far end has."""
    changed = [bool(old and new and not old.equals(new)) for old, new in zip(before, after, strict=True)]
    return changed if is_above else changed[::-1]


def _is_within(entry: Entry, spans: list[Span]) -> bool:
    return any(start <= entry.start and entry.end <= end for start, end in spans)


def _spans_in(values: Any) -> list[Span]:
    return [span_of(each) for each in map(local_values, tensors_in(values)) if each is not None]
