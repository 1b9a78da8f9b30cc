"""Filters and sorts the calls of a run in memory, at a cost of about 60 bytes for each call.

The store has no index, and `view` may not add one. A scan of a million rows there takes longer than a user waits.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from msprobe_lite.records.findings import WORST_FIRST
from msprobe_lite.records.result import api_name
from msprobe_lite.report.html.calls import CallsQuery

Key = TypeVar("Key", bound=Hashable)
Mask = NDArray[np.bool_]
# What `CallIndex.add` takes of a call. The site, the message and the number are codes.
_ENTRY = np.dtype(
    [
        *((name, np.int32) for name in ("store", "site", "message", "number")),
        *((name, np.int64) for name in ("id", "rank", "step")),
        ("bound_used", np.float64),
    ]
)
Entry = tuple[int, int, int, int, int, int, int, float]


class Site(NamedTuple):
    """The texts that many calls share."""

    # The call's name without its number.
    prefix: str
    op: str
    status: str
    role: str
    phase: str
    module: str
    source: str
    dtype: str


class Codes(dict[Key, int], Generic[Key]):
    """Gives each new key the next number."""

    def __missing__(self, key: Key) -> int:
        code = self[key] = len(self)
        return code


_SITE_SORT_KEYS: dict[str, Callable[[Site], Any]] = {
    "status": lambda site: WORST_FIRST.index(site.status),
    "name": lambda site: site.prefix,
    "phase": lambda site: site.phase,
    "module": lambda site: site.module,
    "dtype": lambda site: site.dtype,
}


class CallIndex:
    """The columns of a run's calls. One thread adds calls, and any thread may search them.

    Attributes:
        sites: The code of each tuple with the fields of `Site`.
        messages: The code of each message.
        numbers: The code of each number that ends a call's name.
    """

    def __init__(self) -> None:
        self.sites, self.messages, self.numbers = Codes[tuple[str, ...]](), Codes[str](), Codes[str]()
        self._lock = threading.Lock()
        self._columns = {name: np.empty(0, _ENTRY[name]) for name in _ENTRY.names or ()}
        self._batches: list[NDArray[np.void]] = []

    def add(self, entries: Sequence[Entry]) -> None:
        """Add calls. A call without a `bound_used` has minus infinity there."""
        batch = np.array(entries, _ENTRY)
        with self._lock:
            self._batches.append(batch)

    def search(self, query: CallsQuery) -> tuple[int, list[tuple[int, int]]]:
        """Return how many calls match, and the store and the id of each call on the page that the query asks for."""
        columns = self._merged_columns()
        sites = list(map(Site._make, list(self.sites)))
        matches = _mask(_site_matches(site, query) for site in sites)[columns["site"]]
        for mask in self._other_masks(query, columns, sites):
            matches &= mask
        found = np.flatnonzero(matches)
        keys = self._sort_keys(query.sort, columns, sites)[found]
        page = found[_first(-keys if query.descending else keys, query.offset + query.limit)[query.offset :]]
        return len(found), list(zip(columns["store"][page].tolist(), columns["id"][page].tolist(), strict=True))

    def _merged_columns(self) -> dict[str, NDArray[Any]]:
        with self._lock:
            if batches := self._batches:
                self._columns = {
                    name: np.concatenate([column, *(batch[name] for batch in batches)])
                    for name, column in self._columns.items()
                }
                self._batches = []
            return self._columns

    def _other_masks(self, query: CallsQuery, columns: dict[str, NDArray[Any]], sites: list[Site]) -> Iterator[Mask]:
        if query.rank is not None:
            yield columns["rank"] == query.rank
        if query.first_step is not None:
            yield columns["step"] >= query.first_step
        if query.last_step is not None:
            yield columns["step"] <= query.last_step
        for word in set((query.text or "").lower().split()):
            in_sites = _mask(word in f"{site.prefix}. {site.module} {site.source}".lower() for site in sites)
            in_messages = _mask(word in message.lower() for message in list(self.messages))
            found = in_sites[columns["site"]] | in_messages[columns["message"]]
            # The word may end in a call's number, as `mm.12` does.
            start, dot, digits = word.rpartition(".")
            if digits.isdigit():
                numbers = _mask(each.startswith(digits) if dot else digits in each for each in list(self.numbers))
                prefixes = _mask(site.prefix.lower().endswith(start) for site in sites)
                found |= numbers[columns["number"]] & prefixes[columns["site"]]
            yield found

    def _sort_keys(self, sort: str, columns: dict[str, NDArray[Any]], sites: list[Site]) -> NDArray[Any]:
        if sort not in _SITE_SORT_KEYS:
            return columns[sort]
        keys: NDArray[np.int64] = _positions(list(map(_SITE_SORT_KEYS[sort], sites)))[columns["site"]]
        if sort == "name":
            numbers = np.unique(np.array(list(map(int, list(self.numbers))), np.int64), return_inverse=True)[1]
            keys = keys * len(numbers) + numbers[columns["number"]]
        return keys


def _site_matches(site: Site, query: CallsQuery) -> bool:
    module = query.module
    return (
        query.status in (None, site.status)
        and query.role in (None, site.role)
        and query.phase in (None, site.phase)
        and query.dtype in (None, site.dtype)
        and query.operator in (None, api_name(site.op))
        and (not module or f"{site.module}.".startswith("." if module == "." else f"{module}."))
    )


def _mask(values: Iterable[bool]) -> Mask:
    return np.fromiter(values, np.bool_)


def _positions(values: list[Any]) -> NDArray[np.int64]:
    """Return the position of each value among the distinct values, in their order."""
    positions = {value: position for position, value in enumerate(sorted(set(values)))}
    return np.array([positions[value] for value in values], np.int64)


def _first(keys: NDArray[Any], count: int) -> NDArray[np.intp]:
    """Return the positions of the `count` lowest keys in order, without sorting the rest. Ties keep their order."""
    if count >= len(keys):
        return np.argsort(keys, kind="stable")
    limit = np.partition(keys, count)[count]
    lower = np.flatnonzero(keys < limit)
    return np.concatenate([lower[np.argsort(keys[lower], kind="stable")], np.flatnonzero(keys == limit)])[:count]
