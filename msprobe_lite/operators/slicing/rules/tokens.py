"""Chooses the heads and the tokens of a slice of attention, for the rules of all its operators.

A slice of a short sequence has all its tokens. A slice of a long one has a few query rows with all their keys, or, for
the gradients of keys and values, a few key columns with all the queries that can see them. The reference is then told
the tokens' positions, so such a slice is not a call that a device can run.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.bench_functions.attention import TOKEN_POSITIONS
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.plan import (
    Blocks,
    Computed,
    DerivedAxis,
    Layout,
    SliceContext,
    SlicePlan,
    fixed_range,
    require,
)

# The names of the axes. A slice has either `HEAD`, which counts query heads, or `GROUP`, which counts key heads.
BATCH, HEAD, GROUP, QUERY_TOKEN, KEY_TOKEN = "batch0", "head", "group", "token", "key token"
# How many rows or columns a slice of a long sequence has.
CHOSEN_TOKENS = 32
# A sequence is long if each head has more weights than this.
_SHORT_WEIGHTS = 128 * 128


@dataclass(frozen=True)
class Tokens:
    """The queries or the keys of one sequence, and which of them a slice takes."""

    axis: str
    # Where the sequence lies in a token dimension of length `total`.
    start: int
    length: int
    total: int
    device: torch.device
    # The slice takes none of the sequence's tokens before this one.
    first: int = 0
    # How many of the others it chooses. With 0 it takes them all.
    count: int = 0

    @classmethod
    def whole(cls, axis: str, length: int, device: torch.device) -> "Tokens":
        """Return the tokens of a sequence that fills its dimension."""
        return cls(axis, 0, length, length, device)

    @property
    def entry(self) -> Any:
        """The layout entry for the token dimension."""
        return self.total if self._fills_dimension and not self.count else self.axis

    @property
    def narrowed_entry(self) -> Any:
        """The layout entry for the dimension that `narrow` returns."""
        return self._free_axis if self.count else self.length - self.first

    def narrow(self, tensor: Tensor, dim: int) -> Tensor:
        """Return the tokens from `first` on, of a dimension that starts with the sequence and may be longer."""
        require(tensor.dim() > dim and tensor.shape[dim] >= self.length)
        return tensor.narrow(dim, self.first, self.length - self.first)

    def positions(self, context: SliceContext) -> Tensor | int:
        """Return the positions of the chosen tokens in the sequence, or that of the first if all are taken."""
        return self._chosen(context, self.first) if self.count else self.first

    def add_to(self, plan: SlicePlan) -> None:
        """Add the axes that the layout entries name."""
        start, end = self.start + self.first, self.start + self.length
        require(0 <= start < end <= self.total)
        if self.count:
            plan.axes[self._free_axis], plan.counts[self._free_axis] = end - start, self.count
        if self._fills_dimension:
            return
        chosen = DerivedAxis(lambda context: self._chosen(context, start), (self._free_axis,), self.total)
        plan.derived[self.axis] = chosen if self.count else fixed_range(start, end, self.total, self.device)

    @property
    def _fills_dimension(self) -> bool:
        return self.length - self.first == self.total

    @property
    def _free_axis(self) -> str:
        return self.axis if self._fills_dimension else f"{self.axis} in its range"

    def _chosen(self, context: SliceContext, offset: int) -> Tensor:
        index = context.index(self._free_axis, self.device)
        return index + offset if offset else index


class Sequence(NamedTuple):
    """The sizes of one sequence of an attention call."""

    query_heads: int
    key_heads: int
    queries: Tokens
    keys: Tokens
    # The width of a query head, plus that of its output and of the output's gradient.
    width: int = 0
    # No query sees a key that lies more than this many positions after it. None if there is no such limit.
    lookahead: int | None = None

    @property
    def is_long(self) -> bool:
        """Whether it is worth slicing by token."""
        return self.queries.length > CHOSEN_TOKENS and self.queries.length * self.keys.length > _SHORT_WEIGHTS


@dataclass(frozen=True)
class Slicing:
    """One way to slice a sequence's heads and tokens, and which gradients it produces."""

    query_head: Blocks
    key_head: Blocks
    queries: Tokens
    keys: Tokens
    derived: dict[str, DerivedAxis] = field(default_factory=dict)
    gives_query: bool = True
    gives_keys: bool = True

    @property
    def is_by_token(self) -> bool:
        """Whether it takes only some rows or columns."""
        return bool(self.queries.count or self.keys.count)

    def plan(
        self, inputs: dict[str, Any], outputs: list[Any], overrides: Arguments, *, reusable: bool = True
    ) -> SlicePlan:
        """Return the plan with these layouts, and with the axes that they name.

        Clear `reusable` if it depends on the lengths of sequences, which change from call to call.
        """
        plan = SlicePlan(inputs, outputs, dict(overrides), derived=dict(self.derived), reusable=reusable)
        self.queries.add_to(plan)
        self.keys.add_to(plan)
        if self.is_by_token:
            plan.overrides[TOKEN_POSITIONS] = self._positions
        return plan

    def mask(self, mask: Tensor, leading: Layout) -> Computed:
        """Slice a mask whose rows and columns start with the sequence. `leading` describes its other dimensions."""
        require(mask.dim() == len(leading) + 2)
        leading = tuple(1 if size == 1 else entry for size, entry in zip(mask.shape, leading, strict=False))
        layout = (*leading, self.queries.narrowed_entry, self.keys.narrowed_entry)

        def slice_mask(context: SliceContext, whole: Tensor) -> Tensor:
            return context.gather(self.keys.narrow(self.queries.narrow(whole, len(leading)), len(leading) + 1), layout)

        return Computed(slice_mask, layout)

    def _positions(self, context: SliceContext) -> list[Any]:
        return [self.queries.positions(context), self.keys.positions(context), self.keys.length - self.queries.length]


def slicings(sequence: Sequence, *, backward: bool, max_elements: int | None) -> Iterator[Slicing]:
    """Yield the ways to slice a sequence: one, or two for a backward call that is long or has grouped heads.

    Args:
        sequence: Its sizes.
        backward: Whether the gradients of keys and values are wanted too.
        max_elements: With None, the tokens stay whole. Otherwise, a slice of key columns holds about this many elements
            of the queries' tensors, if a causal mask allows that.
    """
    query_heads, key_heads, queries, keys = sequence[:4]
    require(query_heads % key_heads == 0)
    head, group = Blocks(HEAD, 1), query_heads // key_heads
    if group == 1:
        by_query = by_key = Slicing(head, head, queries, keys)
    else:
        # Each query head gets a copy of its key head. Only the gradients of keys and values need a whole group.
        key_head = DerivedAxis(lambda context: context.index(HEAD, queries.device) // group, (HEAD,), key_heads)
        by_query = Slicing(head, Blocks("key head", 1), queries, keys, {"key head": key_head}, gives_keys=False)
        by_key = Slicing(Blocks(GROUP, group), Blocks(GROUP, 1), queries, keys, gives_query=False)
    if max_elements is not None and sequence.is_long:
        first_query, first_key = _last_tokens(sequence, max(2 * CHOSEN_TOKENS, max_elements // group // sequence.width))
        by_query = replace(by_query, queries=replace(queries, count=CHOSEN_TOKENS), gives_keys=False)
        columns = replace(keys, first=first_key, count=CHOSEN_TOKENS)
        by_key = replace(by_key, queries=replace(queries, first=first_query), keys=columns, gives_query=False)
    yield by_query
    if backward and by_key is not by_query:
        yield by_key


def _last_tokens(sequence: Sequence, count: int) -> tuple[int, int]:
    """Return where about `count` last queries start, and where the keys start that no earlier query sees."""
    queries, keys, lookahead = sequence.queries.length, sequence.keys.length, sequence.lookahead
    if lookahead is None:
        return 0, 0
    first_key = min(keys, queries + lookahead) - count
    return (first_key - lookahead, first_key) if first_key > max(lookahead, 0) else (0, 0)
