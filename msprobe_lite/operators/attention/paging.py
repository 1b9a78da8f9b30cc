"""Describes how an operator addresses a cache, and finds addresses that are out of range or that clash.

Servers pad a batch in three ways, and none of them is a mistake: with negative slots, with sequences of length 0 or
without any block, and with slots and blocks that all point into block 0, which they reserve for that.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.bench_functions.attention import TOKEN_POSITIONS
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.records.call import TensorSnapshot


class BadAddress(NamedTuple):
    """One invalid address among a call's arguments."""

    argument: str
    # What is wrong with the argument, as in "names a block outside the cache".
    fault: str
    # Where, and with which numbers. Those mean nothing to the user if they are a slice's.
    detail: str


def integers(value: Any) -> Tensor | None:
    """Return a list or a recorded tensor as int64, or None if it is absent or its values were not recorded."""
    if isinstance(value, TensorSnapshot):
        return value.tensor().long()
    return torch.tensor(value, dtype=torch.int64) if isinstance(value, list | tuple) and value else None


def _first_repeat(values: Tensor, start: int) -> tuple[int, int] | None:
    """Return the positions of two equal values of at least `start`, or None if there are none."""
    ordered, order = values.sort(stable=True)
    repeats = ((ordered[1:] == ordered[:-1]) & (ordered[1:] >= start)).nonzero()
    return (int(order[repeats[0]]), int(order[repeats[0] + 1])) if len(repeats) else None


@dataclass(frozen=True, kw_only=True)
class Paging:
    """The caches that an operator addresses, each of which has its blocks along the first dimension."""

    caches: tuple[str, ...]
    # The dimension of the first cache that counts the slots of a block, or a function that returns their number.
    block_size: int | Callable[[Arguments], int] = 1
    # Whether a call with these arguments is paged at all.
    applies: Callable[[Arguments], bool] = lambda arguments: True

    def slots_per_block(self, arguments: Arguments) -> int:
        """Return the block size. It reads only shapes and host values."""
        size = self.block_size
        return size(arguments) if callable(size) else int(arguments[self.caches[0]].shape[size])

    def bad_address(self, arguments: Arguments) -> BadAddress | None:
        """Return the first invalid address among a recorded call's arguments, as far as their values are there."""
        if not self.applies(arguments):
            return None
        blocks = arguments[self.caches[0]].shape[0]
        return next(self._bad_addresses(arguments, blocks, self.slots_per_block(arguments)), None)

    def _bad_addresses(self, arguments: Arguments, blocks: int, size: int) -> Iterator[BadAddress]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class SlotWrites(Paging):
    """An operator that writes each token, or each sequence's state, to a slot of its own."""

    slots: str
    # Takes the arguments and the slots, and returns those that the call writes, with -1 in place of any other.
    counted: Callable[[Arguments, Tensor], Tensor] = lambda arguments, slots: slots.flatten()

    def _bad_addresses(self, arguments: Arguments, blocks: int, size: int) -> Iterator[BadAddress]:
        if (slots := integers(arguments.get(self.slots))) is None:
            return
        slots = self.counted(arguments, slots)
        for (entry,) in (slots >= blocks * size).nonzero().tolist():
            detail = f"entry {entry} is {int(slots[entry])}, and `{self.caches[0]}` has {blocks * size} slots"
            yield BadAddress(self.slots, "names a slot outside the cache", detail)
        if repeat := _first_repeat(slots, size):
            detail = f"entries {repeat[0]} and {repeat[1]} are both {int(slots[repeat[0]])}"
            yield BadAddress(self.slots, "names one slot twice", detail)


@dataclass(frozen=True, kw_only=True)
class BlockReads(Paging):
    """An operator that reads the first tokens of each sequence through a row of a block table.

    Sequences may share blocks, as they do when a prefix is cached.
    """

    table: str = "block_table"
    # The number of cached tokens of each sequence. A single length applies to all.
    lengths: str
    # A flag that makes `lengths` cumulative, with a leading 0.
    cumulative_if: str = ""
    # The token at which each sequence's reading starts.
    starts: str = ""
    # For a packed `query`: the number of tokens of each sequence, or else the end of each.
    query_lengths: str = ""
    query_ends: str = ""

    def _bad_addresses(self, arguments: Arguments, blocks: int, size: int) -> Iterator[BadAddress]:
        if arguments.get(self.table) is None or (given := integers(arguments.get(self.lengths))) is None:
            return
        table, (rows, width) = integers(arguments[self.table]), arguments[self.table].shape
        lengths = given.diff() if arguments.get(self.cumulative_if) else given.flatten()
        starts, queries = integers(arguments.get(self.starts)), self._query_counts(arguments)
        yield from self._bad_queries(arguments, queries)
        for row, length in enumerate(lengths.tolist() * rows if len(lengths) == 1 else lengths[:rows].tolist()):
            if not length or queries[row : row + 1] == [0] or row >= len(queries) > 0:
                continue
            first = 0 if starts is None else int(starts[row]) // size
            if length < 0 or first < 0 or (end := first - (-length // size)) > width:
                detail = f"sequence {row} has {length} tokens from token {first * size} on, "
                detail += f"and a row of `{self.table}` holds {width} blocks of {size}"
                yield BadAddress(self.lengths, "does not fit the block table", detail)
            elif table is not None and not (table[row, first:end] < 0).all():
                yield from self._bad_blocks(table[row, first:end], row, first, blocks)

    def _bad_blocks(self, used: Tensor, row: int, first: int, blocks: int) -> Iterator[BadAddress]:
        for (column,) in ((used < 0) | (used >= blocks)).nonzero().tolist():
            detail = f"entry [{row}, {first + column}] is {int(used[column])}, "
            detail += f"and `{self.caches[0]}` has {blocks} blocks"
            yield BadAddress(self.table, "names a block outside the cache", detail)
        if repeat := _first_repeat(used, 1):
            one, other = (f"[{row}, {first + column}]" for column in repeat)
            detail = f"entries {one} and {other} are both {int(used[repeat[0]])}"
            yield BadAddress(self.table, "gives a sequence the same block twice", detail)

    def _query_counts(self, arguments: Arguments) -> list[int]:
        """Return the number of queries of each sequence, or an empty list if the query is not packed."""
        if (counts := integers(arguments.get(self.query_lengths))) is not None:
            return list(counts.tolist())
        layout = arguments.get("input_layout") or arguments.get("layout_query") or ""
        if "T" not in layout or (ends := integers(arguments.get(self.query_ends))) is None:
            return []
        # An end of 0 after the others marks an unused entry.
        return [end and end - start for start, end in pairwise([0, *ends.tolist()])]

    def _bad_queries(self, arguments: Arguments, counts: list[int]) -> Iterator[BadAddress]:
        if not counts or TOKEN_POSITIONS in arguments:  # a slice may hold only some of a sequence's queries
            return
        name = self.query_lengths or self.query_ends
        tokens = arguments["query"].shape[int(str(arguments.get("input_layout")).startswith("NTD"))]
        if min(counts) < 0:
            detail = f"sequence {counts.index(min(counts))} would have {min(counts)} queries"
            yield BadAddress(name, "gives a sequence a negative length", detail)
        elif sum(counts) > tokens:
            yield BadAddress(
                name, "does not fit the query", f"it covers {sum(counts)} tokens, and `query` has {tokens}"
            )
