"""Finds the call that a user has named in a run, and the file that holds its tensors."""

from pathlib import Path

from msprobe_lite.errors import MsprobeError
from msprobe_lite.records.result import Result, Status, api_name
from msprobe_lite.report.aggregate import output_sort_key, worst_output
from msprobe_lite.report.store.evidence import MAX_FILES_PER_SIGNATURE, evidence_finder, was_pruned
from msprobe_lite.report.store.paths import list_stores
from msprobe_lite.report.store.reader import open_run
from msprobe_lite.report.store.rows import CallRow
from msprobe_lite.util.text import escape_controls, to_halfwidth

_MAX_SUGGESTIONS = 8


def find_evidence(store: Path, name: str | None, rank: int | None = None) -> tuple[CallRow, Path]:
    """Return the row and the evidence file of a named call, or of a named operator's worst call that has evidence.

    Without a name, it is the worst such call of the whole run.

    Raises:
        MsprobeError: There is no such call. The message says why, and lists the names that can be reproduced.
    """
    evidence_of, wanted = evidence_finder(store), to_halfwidth(name or "").strip().lower()

    def is_named(row: CallRow) -> bool:
        return name is None or wanted in _spellings(row)

    worst_named: Result | None = None
    kept: list[tuple[CallRow, Path]] = []
    with open_run(store) as reader:
        for row in reader.rows():
            if rank not in (None, row.result.origin.rank):
                continue
            if is_named(row) and (worst_named is None or row.result.status > worst_named.status):
                worst_named = row.result
            if row.result.status > Status.PASS and (evidence := evidence_of(row)):
                kept.append((row, evidence))
    kept.sort(key=lambda pair: (pair[0].result.status, output_sort_key(worst_output(pair[0].result))), reverse=True)
    for row, evidence in kept:
        if is_named(row):
            return row, evidence

    on_rank = f" on rank {rank}" if rank is not None else ""
    if name is None and (worst_named is None or worst_named.status <= Status.PASS):
        problem = f"{store} has no wrong call{on_rank}, so there is nothing to reproduce"
    elif worst_named is None:
        problem = f"{store} has no call named {name}{on_rank}"
    else:
        problem = _why_no_evidence(name or api_name(worst_named.op), worst_named, store, has_other_evidence=bool(kept))
    if suggestions := _suggestions([row for row, _ in kept], worst_named):
        problem += f"; these can be reproduced: {', '.join(suggestions)}"
    elif (worst_named is None or worst_named.status <= Status.PASS) and len(list_stores(store.parent)) > 1:
        problem += "; --run picks another run of that folder"
    raise MsprobeError(escape_controls(problem))


def _spellings(row: CallRow) -> tuple[str, ...]:
    """Return the lower-case names that select a row, as in `aten.mm.12`, `aten.mm`, `mm` and `aten.mm.default`."""
    op = row.result.op.lower()
    return tuple(map(to_halfwidth, (row.name.lower(), api_name(op).lower(), api_name(op).partition(".")[2], op)))


def _why_no_evidence(name: str, result: Result, store: Path, *, has_other_evidence: bool) -> str:
    if result.status is Status.PASS:
        return f"{name} passed, so there is nothing to reproduce"
    if result.status is Status.SKIP:
        return f"{name} was not checked ({result.message})"
    if was_pruned(store):
        return f"the tensors of {name} are not there: `msprobe-lite prune` has deleted this run's evidence"
    if has_other_evidence:
        cause = f"a run keeps {MAX_FILES_PER_SIGNATURE} calls of a signature, within its --evidence-bytes"
    else:
        cause = f"they would be in {store.with_suffix('.evidence')}, which belongs beside the store"
    return f"the tensors of {name} were not kept ({cause})"


def _suggestions(kept: list[CallRow], named: Result | None) -> list[str]:
    """Return the kept rows of the named operator, or else the operators that have kept rows."""
    names = [row.name for row in kept if named and row.result.op == named.op]
    return list(dict.fromkeys(names or [api_name(row.result.op) for row in kept]))[:_MAX_SUGGESTIONS]
