"""The short table at the end of a run."""

import os
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from msprobe_lite.records.gaps import GRADIENT_CHECK
from msprobe_lite.records.result import api_name
from msprobe_lite.records.summary import Finding, Misuse, Summary
from msprobe_lite.util.text import counted, printable

_COLOURS = {"clean": "bold green", "wrong": "bold red", "incomplete": "bold yellow"}
_STYLES = {"error": "bold red", "accepted": "magenta", "Warning": "yellow", "SKIP": "dim"}
# Every wrong or accepted operator is listed; the CSV has the rest of the others.
_LISTED_OTHERS = 5
# A log file has no width to keep to.
_FILE_WIDTH = 200


def headline(summary: Summary) -> str:
    """Returns the first line of every view: the outcome, and how much of the run it rests on."""
    return f"{outcome_words(summary)}; {coverage_words(summary)}"


def outcome_words(summary: Summary) -> str:
    gaps = counted(len(summary.open_gaps), "gap")
    wrong = f"{counted(len(summary.wrong_operators), 'wrong operator')}, in {counted(summary.errors, 'call')}"
    words = {
        "clean": "no wrong operator",
        "wrong": f"found {wrong}" + (f", and {gaps}" if summary.open_gaps else ""),
        "incomplete": f"the check has {gaps}",
    }
    mistakes = f", but {counted(len(summary.misuses), 'suspicious argument')}" if summary.ok and summary.misuses else ""
    return f"{summary.outcome}: {words[summary.outcome]}{mistakes}"


def coverage_words(summary: Summary) -> str:
    tally = summary.tally
    words = f"checked {counted(summary.checked, 'call')}" if summary.checked else "nothing was checked"
    if summary.checked and tally.watched_steps:
        words += f" in {tally.watched_steps:,} of {counted(tally.steps, 'step')}"
        # An unwatched step is taken to have as many calls as a watched one. Unseen work cannot be counted at all.
        seen = summary.checked + summary.skipped + summary.not_sampled + summary.dropped + summary.unanswered
        share = summary.checked / seen * tally.watched_steps / max(tally.steps, tally.watched_steps)
        percent = format(Decimal(f"{min(99, 100 * share):.2g}"), "f")
        words += "" if tally.unseen else ", all of the run's calls" if share == 1 else f", about {percent}% of the run"
    return f"{words} ({tally.scope})" if tally.scope else words


def misuse_words(misuse: Misuse) -> str:
    place = ", ".join(filter(None, (misuse.module, _short(misuse.source))))
    return f"{misuse.operator}{f' in {place}' if place else ''}: {misuse.message}"


def accepting_words(summary: Summary) -> str:
    """Returns how to accept the open gaps that have a name, or nothing if there are none."""
    names = ",".join(dict.fromkeys(gap.name for gap in summary.open_gaps if gap.name))
    return names and f'to accept a gap, name it in a [[known_issue]], or as in exclude="{names}"'


def pattern_notes(summary: Summary) -> list[str]:
    return [
        f"the exclude pattern {pattern!r} matches nothing" + (f"; the nearest name is {nearest!r}" if nearest else "")
        for pattern, nearest in summary.tally.unmatched_excludes.items()
    ]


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
    with console.capture() as captured:
        first = (printable(headline(summary)), _COLOURS[summary.outcome])
        console.print(Text.assemble(printable(f"{title}: "), first), soft_wrap=True)
        for line in _listed([f"suspicious argument of {misuse_words(each)}" for each in summary.misuses]):
            console.print(Text(f"  {printable(line)}", "yellow"), soft_wrap=True)
        # A gap's line says all that its rows would.
        in_gaps = {gap.name for gap in summary.gaps}
        findings = [
            each
            for each in summary.findings
            if each.operator not in in_gaps or (each.status != "SKIP" and each.operator != api_name(GRADIENT_CHECK))
        ]
        if summary.errors:
            console.print(_table(findings, place_of))
        for line in _gap_lines(summary):
            console.print(Text(f"  {printable(line)}"), soft_wrap=True)
        if findings and not summary.errors:
            console.print(_table(findings, place_of))
        for line in lines:
            console.print(Text(f"  {printable(line)}"), soft_wrap=True)
    file.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))
    file.flush()


def _gap_lines(summary: Summary) -> Iterator[str]:
    for gap in summary.open_gaps:
        yield f"gap: {gap.description}"
        yield f"     to close it: {gap.action}"
    yield from filter(None, [accepting_words(summary)])
    yield from _listed([f"accepted gap: {gap.description}" for gap in summary.gaps if gap.accepted])


def _listed(lines: list[str]) -> list[str]:
    more = len(lines) - _LISTED_OTHERS
    return lines if more <= 1 else [*lines[:_LISTED_OTHERS], f"and {more:,} more, which the page lists"]


def _place(finding: Finding) -> str:
    parts = (finding.module, _short(finding.source), finding.role, f"rank {finding.rank}", f"step {finding.step}")
    return ", ".join(filter(None, parts))


def _table(findings: list[Finding], place_of: Callable[[Finding], str]) -> Table:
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
    tally, notes = summary.tally, [*pattern_notes(summary), *summary.tally.notes]
    if tally.not_sampled and tally.coverage[1]:
        shares = "{:,} of {:,} signatures, {:,} of {:,} call sites".format(*tally.coverage)
        notes.append(f"checked within the watched steps: {shares}")
    if tally.too_large:
        notes.append("too large, and cannot be cut: " + ", ".join(f"{n:,} {op}" for op, n in tally.too_large.items()))
    if tally.held_back:
        notes.append(f"less was sampled because the server was slow or gone ({counted(tally.held_back, 'time')})")
    if tally.passed_over:
        notes.append(
            "nothing to check in: " + ", ".join(f"{n:,} {why}" for why, n in sorted(tally.passed_over.items()))
        )
    if advice := next_step(summary):
        notes.append(": ".join(advice))
    results = summary.files[::2]
    if results:
        notes.append(results[0] + (f" and {counted(len(results) - 1, 'more rank')}" if len(results) > 1 else ""))
    return notes
