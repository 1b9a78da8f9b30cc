"""Writes the page of a sweep."""

import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.report.html.calls import repro_command
from msprobe_lite.report.html.saved import PageOverview, save_page, store_of
from msprobe_lite.report.summary_text import describe_outcome
from msprobe_lite.sweep.command import SweepReport

_MAX_NAMED_OPERATORS = 8


def save_sweep_page(report: SweepReport, out: Path, repro_flags: Sequence[str]) -> str:
    """Write the page into `out`, and return a line that says where it is. `repro` needs the `repro_flags`."""
    summary, operators = report.summary, list(dict.fromkeys(result.operator for result in report.results))
    subject = ", ".join(operators[:_MAX_NAMED_OPERATORS]) + (", ..." if operators[_MAX_NAMED_OPERATORS:] else "")
    cases = [
        {
            **{name: getattr(result, name) for name in ("operator", "dtypes", "direction", "inputs", "note", "nbytes")},
            "status": result.status.value,
            "baseline": result.baseline_seconds if result.is_correct else None,
            "candidate": result.candidate_seconds if result.is_correct else None,
            "speed_up": result.speed_up,
        }
        for result in report.results
    ]
    store = store_of(summary)
    reproducible = [each for each in summary.wrong_operators if CallKind.of(each) is CallKind.OPERATOR]
    data = {
        "candidate": report.candidate,
        "baseline": report.baseline,
        "cases": cases,
        "gaps": [(gap.description, gap.action) for gap in summary.open_gaps],
        "repro": [repro_command(store, each, *repro_flags) for each in reproducible] if store else [],
    }
    path = out / f"sweep_{datetime.now():%Y%m%d%H%M%S}_{os.getpid()}.html"
    return save_page(path, PageOverview("sweep", summary.outcome, describe_outcome(summary), subject), data)
