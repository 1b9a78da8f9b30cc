"""Writes the page of a run as one file.

`background` runs this module as a program, with a store and the reason why its run is incomplete as arguments.
"""

import os
import sys
from pathlib import Path

from msprobe_lite.errors import FormatError
from msprobe_lite.report.aggregate import RunAggregate, aggregate_run
from msprobe_lite.report.files import FILE_MODE
from msprobe_lite.report.html.calls import EmbeddedCalls, HasEvidence
from msprobe_lite.report.html.curves import TraceCurves
from msprobe_lite.report.html.run_data import run_data
from msprobe_lite.report.html.shell import render_shell, write_atomically
from msprobe_lite.report.store.evidence import evidence_finder
from msprobe_lite.report.store.reader import open_run
from msprobe_lite.report.summary_text import describe_outcome


def write_page(store: Path, incomplete: str = "") -> tuple[Path, RunAggregate]:
    """Write a run's page beside its store, atomically. Return the page's path, and the run as it was read."""
    html, run = render_page(store, incomplete)
    page = store.with_suffix(".html")
    write_atomically(page, html, store.stat().st_mode & FILE_MODE)
    return page, run


def render_page(store: Path, incomplete: str = "") -> tuple[str, RunAggregate]:
    """Return a run's page, and the run as it was read."""
    with open_run(store) as reader:
        (trace := TraceCurves()).update(reader)
    has_evidence = _evidence_test(store)
    calls = EmbeddedCalls(store, has_evidence)
    run = aggregate_run(store, incomplete, calls.add)
    data = run_data(run, trace, has_evidence) | {"listed_calls": calls.count}
    return render_shell("run", f"{run.title}: {describe_outcome(run.summary)}", data, calls=calls.finish()), run


def _evidence_test(store: Path) -> HasEvidence:
    try:
        return evidence_finder(store)
    except (FormatError, OSError):  # the page then only lacks its `repro` commands
        return lambda row: None


if __name__ == "__main__":
    os.nice(10)
    write_page(Path(sys.argv[1]), incomplete=sys.argv[2])
