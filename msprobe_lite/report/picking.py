"""Finds the call that a user has named, and its evidence."""

from pathlib import Path

from msprobe_lite.records.result import Status, api_name
from msprobe_lite.report.digest import badness, worst_output
from msprobe_lite.report.evidence import PER_SIGNATURE, kept_bodies
from msprobe_lite.report.reading import reading
from msprobe_lite.report.store import Row
from msprobe_lite.util.text import halfwidth, printable

_LISTED = 8


def pick_call(store: Path, name: str, rank: int | None = None) -> tuple[Row, Path]:
    """Of an operator, the worst call that was kept. Raises `FileNotFoundError`, which says what to name instead."""
    body_of, wanted = kept_bodies(store), halfwidth(name).strip().lower()
    named: dict[Status, Row] = {}
    kept: list[tuple[Row, Path]] = []
    with reading(store) as reader:
        for row in reader.rows():
            if rank in (None, row.result.origin.rank):
                if wanted in _spellings(row):
                    named.setdefault(row.result.status, row)
                if row.result.status > Status.PASS and (body := body_of(row)):
                    kept.append((row, body))
    kept.sort(key=lambda pair: (pair[0].result.status, badness(worst_output(pair[0].result))), reverse=True)
    for row, body in kept:
        if wanted in _spellings(row):
            return row, body
    problem = f"{store} has no call named {name}" + (f" on rank {rank}" if rank is not None else "")
    offers = [api_name(row.result.op) for row, _ in kept]
    if named:
        worst = named[max(named)].result
        problem = {
            Status.PASS: f"{name} passed, so there is nothing to reproduce",
            Status.SKIP: f"{name} was not judged ({worst.message})",
        }.get(worst.status, f"the tensors of {name} were not kept ({_why_not_kept(store, bool(kept))})")
        offers = [row.name for row, _ in kept if row.result.op == worst.op] or offers
    listed = ", ".join(list(dict.fromkeys(offers))[:_LISTED])
    raise FileNotFoundError(printable(problem + (f"; these can be reproduced: {listed}" if listed else "")))


def _spellings(row: Row) -> tuple[str, ...]:
    op = row.result.op.lower()
    return tuple(map(halfwidth, (row.name.lower(), api_name(op).lower(), api_name(op).partition(".")[2], op)))


def _why_not_kept(store: Path, has_others: bool) -> str:
    if has_others:
        return f"a run keeps {PER_SIGNATURE} calls of a signature, within its --evidence-bytes"
    return f"they would be in {store.with_suffix('.evidence')}, which belongs beside the store"
