"""Reads the calls of a run batch by batch, into its counts and its index."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msprobe_lite.errors import SkipCause
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.findings import status_label
from msprobe_lite.records.metadata import Origin
from msprobe_lite.report.aggregate import RunAggregator, worst_output
from msprobe_lite.report.store.database import Store
from msprobe_lite.report.store.reader import RunReader
from msprobe_lite.report.store.rows import decode_outline, from_columns
from msprobe_lite.view.call_index import CallIndex, Entry

# A query must fit between two commits of a live run, which come four times a second. After a slow one, batches shrink.
_BATCH_ROWS, _MIN_BATCH_ROWS, _SLOW_SECONDS = 10_000, 100, 0.15
# A preview must be quick even if most calls are wrong.
_MAX_PREVIEW_CALLS = 10_000
_MAX_WAITING_GROUPS = 50_000
_NO_CAUSE = SkipCause.OTHER


class Scan:
    """What has been read of a run.

    Args:
        path: One of the run's stores.
        reader: The run.
        is_preview: Read only the first calls that did not pass. SQLite finds those much sooner than Python reads all.

    Attributes:
        stores: The run's stores, at the positions that the index uses.
        calls: How many rows of them have been read or left out.
    """

    def __init__(self, path: Path, reader: RunReader, *, is_preview: bool = False) -> None:
        self.aggregator, self.index = RunAggregator(path, reader.name, reader.timestamp), CallIndex()
        self.stores, self.calls, self._is_preview = reader.stores, 0, is_preview
        self._name, self._batch_rows = reader.name, _BATCH_ROWS
        # For each store, the id and the columns of the last row that was read.
        self._last_ids = [0] * len(self.stores)
        self._last_rows: list[list[Any]] = [[] for _ in self.stores]
        self._seen: set[tuple[str, int]] = set()
        # The plain passes that are not counted yet, in groups: their number, and the columns of one of them.
        self._waiting: dict[tuple[object, ...], list[Any]] = {}
        # By `op`, the first one of its kind.
        self._op_of_kind: dict[str, str] = {}

    def can_continue(self, reader: RunReader) -> bool:
        """Return whether the run has the same stores, and they have only grown. Each may be a newer copy."""
        has_same_stores = [store.path for store in self.stores] == [store.path for store in reader.stores]
        last_rows = (
            store.call_columns(last - 1, last) for store, last in zip(reader.stores, self._last_ids, strict=True)
        )
        return has_same_stores and reader.name == self._name and list(last_rows) == self._last_rows

    def read(self) -> Iterator[None]:
        """Read the calls that were added since the last time, and yield after each batch."""
        room = _MAX_PREVIEW_CALLS if self._is_preview else -1
        for position, store in enumerate(self.stores):
            last = store.last_call_id
            while (start := self._last_ids[position]) < last:
                stop = min(start + self._batch_rows, last)
                batch = self._fetch(store, start, stop, room)
                self._add(position, batch if len(self.stores) == 1 else self._not_seen(batch))
                self._last_ids[position], self._last_rows[position] = stop, batch[-1:]
                self.calls += stop - start
                room -= len(batch) * self._is_preview
                if len(self._waiting) > _MAX_WAITING_GROUPS:
                    self._count_waiting()
                yield
        self._count_waiting()

    def _fetch(self, store: Store, start: int, stop: int, limit: int) -> list[Any]:
        started = time.monotonic()
        try:
            return store.call_columns(start, stop, without_passes=self._is_preview, limit=limit)
        finally:
            factor = 0.25 if time.monotonic() - started > _SLOW_SECONDS else 1.5
            self._batch_rows = min(_BATCH_ROWS, max(_MIN_BATCH_ROWS, int(self._batch_rows * factor)))

    def _not_seen(self, batch: list[Any]) -> list[Any]:
        """Leave out the calls that another server has checked too."""
        new = [columns for columns in batch if (columns[1], columns[2]) not in self._seen]
        self._seen.update((columns[1], columns[2]) for columns in new)
        return new

    def _add(self, store: int, batch: list[Any]) -> None:
        """Add rows. Nearly all are plain passes, which are counted in groups and never decoded in full."""
        sites, messages, numbers = self.index.sites, self.index.messages, self.index.numbers
        entries: list[Entry] = []
        places, op_of_kind, waiting = [], self._op_of_kind, self._waiting
        for columns in batch:
            row_id, client, _, name, op, rank, step, phase, module, source, status, message, encoded = columns
            details = decode_outline(encoded)
            role, outputs = details.role, details.outputs
            is_special = details.accepted or details.rerun or details.misuse or details.skip_cause is not _NO_CAUSE
            if status == "pass" and outputs and not is_special:
                worst = outputs[0] if len(outputs) == 1 else max(outputs, key=_outline_sort_key)
                dtype, bound_used = worst.dtype, worst.bound_used
                key = client, op, role, rank, phase, details.signature, dtype, outputs[0].rule
                waiting.setdefault(key, [0, columns])[0] += 1
                places.append((client, op_of_kind.get(op) or self._first_of_kind(op), role, module, step))
            else:
                self.aggregator.add(row := from_columns(columns[1:]))
                status, output = status_label(row.result), worst_output(row.result)
                dtype, bound_used = output.dtype, output.bound_used
            prefix, _, number = name.rpartition(".")
            site = sites[prefix, op, status, role, phase, module, source, dtype]
            share = -math.inf if bound_used is None else bound_used if bound_used == bound_used else math.inf
            entries.append((store, site, messages[message], numbers[number], row_id, rank, step, share))
        for (client, op, role, module, step), calls in Counter(places).items():
            self.aggregator.count_places(client, op, Origin(step=step, module=module, role=role), "pass", calls)
        self.index.add(entries)

    def _count_waiting(self) -> None:
        for calls, columns in self._waiting.values():
            self.aggregator.count_verdicts(from_columns(columns[1:]), calls)
        self._waiting.clear()

    def _first_of_kind(self, op: str) -> str:
        same_kind = (each for each in self._op_of_kind.values() if CallKind.of(each) is CallKind.of(op))
        return self._op_of_kind.setdefault(op, next(same_kind, op))


def _outline_sort_key(output: Any) -> tuple[int, float, int]:
    """Work like `output_sort_key`, for the outputs of a pass, which have no plot data."""
    return output.status, output.bound_used or 0, output.outside
