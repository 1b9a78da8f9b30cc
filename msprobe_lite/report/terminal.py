"""The short table at the end of a run."""

import os
from collections.abc import Callable, Iterable
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from msprobe_lite.records.summary import Finding, Summary
from msprobe_lite.util.text import counted, printable

_STYLES = {"error": "bold red", "accepted": "magenta", "Warning": "yellow", "SKIP": "dim"}
# Every wrong or accepted operator is listed; the CSV has the rest of the others.
_LISTED_OTHERS = 5
# A log file has no width to keep to.
_FILE_WIDTH = 200


def headline(summary: Summary) -> str:
    if summary.errors:
        line = f"{counted(len(summary.wrong_operators), 'wrong operator')}, in {counted(summary.errors, 'call')}"
    elif not summary.checked:
        line = "nothing was checked"
    else:
        line = "no wrong operator" + ("" if summary.ok else " so far, but the check is incomplete")
    holes = {"not seen": summary.tally.unseen, "never judged": summary.never_judged}
    listed = "; ".join(f"{hole}: {', '.join(names)}" for hole, names in holes.items() if names)
    return f"{line} ({listed})" if listed else line


def counts_line(summary: Summary) -> str:
    tally = summary.tally
    parts = [f"{summary.checked:,} checked", f"{summary.not_sampled:,} not sampled", f"{summary.skipped:,} skipped"]
    rare = {"with a Warning": summary.warnings, "dropped": summary.dropped, "without a verdict": summary.unanswered}
    parts += [f"{number:,} {what}" for what, number in rare.items() if number]
    return f"calls: {', '.join(parts)}; {tally.watched_steps:,} of {counted(tally.steps, 'step')} watched"


def next_step(summary: Summary) -> tuple[str, str] | None:
    """Advice and its command, for a clean run that has kept values."""
    if not (summary.ok and summary.tally.steps_with_values):
        return None
    return "if the loss still differs from a GPU's, watch a run there too", "msprobe-lite diff --values GPU_RUN NPU_RUN"


def print_summary(summary: Summary, file: TextIO, title: str = "msprobe_lite") -> None:
    print_findings(summary, file, title, _place, (counts_line(summary), *_notes(summary)))


def print_findings(
    summary: Summary, file: TextIO, title: str, place_of: Callable[[Finding], str], lines: Iterable[str]
) -> None:
    """In one write, so that the tables of ranks that end together do not mix."""
    console = Console(file=file, highlight=False, width=None if file.isatty() else _FILE_WIDTH)
    colour = "bold red" if summary.errors else "bold green" if summary.ok else "bold yellow"
    with console.capture() as captured:
        console.print(Text.assemble(printable(f"{title}: "), (printable(headline(summary)), colour)), soft_wrap=True)
        if summary.findings:
            console.print(_table(summary.findings, place_of))
        for line in lines:
            console.print(Text(f"  {printable(line)}"), soft_wrap=True)
    file.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))
    file.flush()


def _place(finding: Finding) -> str:
    parts = (finding.module, _short(finding.source), finding.role, f"rank {finding.rank}", f"step {finding.step}")
    return ", ".join(filter(None, parts))


def _table(findings: tuple[Finding, ...], place_of: Callable[[Finding], str]) -> Table:
    table = Table(box=None, padding=(0, 0, 0, 2), header_style="dim")
    table.add_column("status", no_wrap=True)
    table.add_column("operator", no_wrap=True)
    table.add_column("calls", justify="right", no_wrap=True)
    table.add_column("the first of them", overflow="fold")
    for status, style in _STYLES.items():
        alike = [finding for finding in findings if finding.status == status]
        listed = alike if status in ("error", "accepted") else alike[:_LISTED_OTHERS]
        for finding in listed:
            first = Text.assemble((printable(place_of(finding)), "cyan"), "\n", printable(finding.message))
            for hint in filter(None, (finding.alone, finding.rerun)):
                first.append(f"\n{printable(hint)}")
            table.add_row(Text(status, style), Text(printable(finding.operator)), f"{finding.calls:,}", first)
        if rest := alike[len(listed) :]:
            table.add_row(Text(status, style), f"{len(rest)} more", f"{sum(finding.calls for finding in rest):,}", "")
    return table


def _short(source: str) -> str:
    return os.sep.join(source.split(os.sep)[-2:]) if "-packages" in source else source.rpartition(os.sep)[2]


def _notes(summary: Summary) -> list[str]:
    tally, notes = summary.tally, []
    if tally.not_sampled and tally.coverage[1]:
        notes.append("checked so far: {:,} of {:,} signatures, {:,} of {:,} call sites".format(*tally.coverage))
    if tally.too_large:
        notes.append("too large, and cannot be cut: " + ", ".join(f"{n:,} {op}" for op, n in tally.too_large.items()))
    if tally.held_back:
        notes.append(f"less was sampled because the server was slow or gone ({counted(tally.held_back, 'time')})")
    if tally.passed_over:
        notes.append(
            "nothing to check in: " + ", ".join(f"{n:,} {why}" for why, n in sorted(tally.passed_over.items()))
        )
    if tally.capture_faults:
        notes.append(
            f"{counted(tally.capture_faults, 'fault')} in msprobe_lite itself; the first is in the training log"
        )
    if summary.incomplete:
        notes.append(f"incomplete: {summary.incomplete}")
    if advice := next_step(summary):
        notes.append(": ".join(advice))
    results = summary.files[::2]
    if results:
        notes.append(results[0] + (f" and {counted(len(results) - 1, 'more rank')}" if len(results) > 1 else ""))
    return notes
