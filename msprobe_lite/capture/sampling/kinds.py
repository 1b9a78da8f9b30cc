"""Tells whether a forward pass is unlike those that have been checked in full. It does not import torch."""

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

Shapes = tuple[tuple[int, ...], ...]

# So many modes are told apart, and each one's first so many sets of shapes are always checked.
_MAX_MODES = 32
_ALWAYS_CHECKED_SHAPES = 6
_MAX_REMEMBERED_SHAPES = 4096
# Kernels handle the rest of a length that is not a multiple of this in separate code.
_TILE = 16


class Novelty(Enum):
    """How a forward pass differs from those that have been checked."""

    NONE = auto()
    # One of its lengths is unlike any that was checked, among shapes that keep changing.
    LENGTH = auto()
    # Its mode is new, or it has one of the first few shapes of its mode.
    KIND = auto()


@dataclass(frozen=True)
class Batch:
    """The work of one step of an inference server.

    Attributes:
        phase: What it does, such as `prefill`, `decode` or `mixed`.
        tokens: The number of its real tokens.
        graph_size: The number of tokens to which it is padded for a graph, or 0.
        features: Whatever else selects kernels, such as a way of sampling. The first batch with each one is checked.
    """

    phase: str
    tokens: int
    graph_size: int = 0
    features: frozenset[Hashable] = frozenset()

    @classmethod
    def of_requests(cls, tokens: Collection[int], drafts: Collection[int] = (), **fields: Any) -> "Batch":
        """Return the batch with these numbers of tokens for its requests. `drafts` has those of speculated tokens."""
        decoding = sum(count == 1 for count in tokens) + sum(count > 0 for count in drafts)
        phase = "decode" if decoding >= len(tokens) else "mixed" if decoding else "prefill"
        return cls(phase, sum(tokens), **fields)

    def kinds(self) -> Iterator[tuple[Hashable, Shapes]]:
        """Yield each mode that it has, with the shapes that are told apart in that mode."""
        yield self.phase, ((self.graph_size or self.tokens,),)
        if self.graph_size:
            yield (self.phase == "decode", self.graph_size), ()
        for feature in self.features:
            yield feature, ()


class PassKinds:
    """Remembers the modes and the input shapes of the forward passes that have been checked in full.

    A mode is any hashable value that tells what else selects kernels, such as the model, the grad mode and the dtypes.
    """

    def __init__(self, max_modes: int = _MAX_MODES) -> None:
        self._max_modes = max_modes
        self._shapes: dict[Hashable, set[Shapes]] = {}
        self._lengths: dict[Hashable, set[Hashable]] = {}

    def novelty(self, mode: Hashable, shapes: Shapes) -> Novelty:
        """Return how new a forward pass with these input shapes is."""
        known = self._shapes.get(mode)
        if known is None:
            return Novelty.KIND if len(self._shapes) < self._max_modes else Novelty.NONE
        if shapes in known:
            return Novelty.NONE
        if len(known) < _ALWAYS_CHECKED_SHAPES:
            return Novelty.KIND
        return Novelty.NONE if self._lengths[mode].issuperset(_length_classes(shapes)) else Novelty.LENGTH

    def is_new_mode(self, mode: Hashable) -> bool:
        """Return whether no forward pass in this mode has been checked."""
        return mode not in self._shapes

    def mark_checked(self, mode: Hashable, shapes: Shapes) -> None:
        """Record that such a forward pass is being checked."""
        if mode in self._shapes or len(self._shapes) < self._max_modes:
            known = self._shapes.setdefault(mode, set())
            if len(known) < _MAX_REMEMBERED_SHAPES:
                known.add(shapes)
            self._lengths.setdefault(mode, set()).update(_length_classes(shapes))


def _length_classes(shapes: Shapes) -> Iterator[Hashable]:
    """Yield a class for each length: its axis, its order of magnitude, and how it lies to the edge of a tile."""
    for position, shape in enumerate(shapes):
        for axis, length in enumerate(shape):
            is_power_of_two = length.bit_count() == 1
            yield position, axis, length.bit_length(), is_power_of_two, length % _TILE == 0
