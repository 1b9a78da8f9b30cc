"""Prints the short table at the end of a run."""

import os
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.findings import Finding
from msprobe_lite.records.summary import Summary
from msprobe_lite.report import summary_text
from msprobe_lite.util.text import escape_controls, pluralize

OUTCOME_STYLES = {"clean": "bold green", "wrong": "bold red", "incomplete": "bold yellow"}
_STATUS_STYLES = {"error": "bold red", "accepted": "magenta", "Warning": "yellow", "SKIP": "dim"}
# Every wrong or accepted operator is listed. Any other list is shortened to this length.
_MAX_LISTED = 5
# The width for output that is not a terminal, such as a log file.
_FILE_WIDTH = 200


def print_summary(summary: Summary, file: TextIO, title: str = "msprobe_lite") -> None:
    """Print a run's outcome, findings and gaps, followed by its counts and the name of its result file."""
    print_findings(summary, file, title, _describe_location, _footer(summary))


def print_findings(
    summary: Summary, file: TextIO, title: str, describe_location: Callable[[Finding], str], footer: Iterable[str]
) -> None:
    """Print the outcome, the findings and the gaps, followed by the lines of `footer`.

    It is a single write, so that the tables of ranks that end together are not interleaved.
    """
    console = Console(file=file, highlight=False, width=None if file.isatty() else _FILE_WIDTH)

    def print_lines(lines: Iterable[str], style: str = "") -> None:
        for line in lines:
            console.print(Text(f"  {escape_controls(line)}", style), soft_wrap=True)

    findings = _findings_to_list(summary)
    misuses = [f"suspicious argument of {summary_text.describe_misuse(each)}" for each in summary.misuses]
    with console.capture() as captured:
        first_line = (escape_controls(summary_text.headline(summary)), OUTCOME_STYLES[summary.outcome])
        console.print(Text.assemble(escape_controls(f"{title}: "), first_line), soft_wrap=True)
        print_lines(_shorten(misuses), "yellow")
        # Errors come before the gaps, and any other findings after them.
        if summary.errors:
            console.print(_table(findings, describe_location))
        print_lines(_gap_lines(summary))
        if findings and not summary.errors:
            console.print(_table(findings, describe_location))
        print_lines(footer)
    file.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))
    file.flush()


def _findings_to_list(summary: Summary) -> list[Finding]:
    """Return the findings, except those that a gap's line already describes, and collectives that were not sampled."""
    gap_names = {gap.name for gap in summary.gaps}

    def is_a_gap(finding: Finding) -> bool:
        has_no_verdict = finding.status == "SKIP" or CallKind.of(finding.operator) is CallKind.STEP_CHECK
        return has_no_verdict and finding.operator in gap_names

    def is_routine(finding: Finding) -> bool:
        # The ranks of a long step stop checking it at different microbatches.
        return finding.status == "SKIP" and CallKind.of(finding.operator) is CallKind.COLLECTIVE

    return [finding for finding in summary.findings if not (is_a_gap(finding) or is_routine(finding))]


def _table(findings: list[Finding], describe_location: Callable[[Finding], str]) -> Table:
    table = Table(box=None, padding=(0, 0, 0, 2), header_style="dim")
    table.add_column("status", no_wrap=True)
    table.add_column("operator", no_wrap=True)
    table.add_column("calls", justify="right", no_wrap=True)
    table.add_column("first call", overflow="fold")
    for status, style in _STATUS_STYLES.items():
        with_status = [finding for finding in findings if finding.status == status]
        listed = with_status if status in ("error", "accepted") else with_status[:_MAX_LISTED]
        for finding in listed:
            first_call = Text.assemble((escape_controls(describe_location(finding)), "cyan"))
            for line in (finding.message, *filter(None, (finding.alone, finding.rerun))):
                first_call.append(f"\n{escape_controls(line)}")
            table.add_row(
                Text(status, style), Text(escape_controls(finding.operator)), f"{finding.calls:,}", first_call
            )
        if rest := with_status[len(listed) :]:
            table.add_row(Text(status, style), f"{len(rest)} more", f"{sum(finding.calls for finding in rest):,}", "")
    return table


def _describe_location(finding: Finding) -> str:
    source = summary_text.shorten_source(finding.source)
    return ", ".join(
        filter(None, (finding.module, source, finding.role, f"rank {finding.rank}", f"step {finding.step}"))
    )


def _gap_lines(summary: Summary) -> Iterator[str]:
    for gap in summary.open_gaps:
        yield f"gap: {gap.description}"
        yield f"     to close it: {gap.action}"
    if hint := summary_text.acceptance_hint(summary):
        yield hint
    yield from _shorten([f"accepted gap: {gap.description}" for gap in summary.gaps if gap.accepted])


def _footer(summary: Summary) -> Iterator[str]:
    tally = summary.tally
    yield summary_text.describe_counts(summary)
    yield from summary_text.notes(summary)
    yield from summary_text.coverage_lines(summary)
    if tally.too_large:
        counts = _join_counts((calls, operator) for operator, calls in tally.too_large.items())
        yield f"too large, and cannot be sliced: {counts}"
    if tally.held_back:
        yield f"sampling was reduced because the server was slow or gone ({pluralize(tally.held_back, 'time')})"
    if tally.passed_over:
        yield f"calls that need no check: {_join_counts(summary_text.calls_needing_no_check(summary))}"
    if command := summary_text.reproducer_command(summary):
        yield f"for a script that reproduces it, run on the checking host: {command}"
    if advice := summary_text.next_step(summary):
        yield ": ".join(advice)
    # Each rank has a result file, followed by a details file.
    if result_files := summary.files[::2]:
        folder = shlex.quote(os.path.dirname(result_files[0]))
        yield f"to see the run in a browser, run on the checking host: msprobe-lite view {folder}"
        others = len(result_files) - 1
        yield result_files[0] + (f" and {pluralize(others, 'more rank')}" if others else "")


def _join_counts(counts: Iterable[tuple[int, str]]) -> str:
    return ", ".join(f"{count:,} {label}" for count, label in counts)


def _shorten(lines: list[str]) -> list[str]:
    more = len(lines) - _MAX_LISTED
    return lines if more <= 1 else [*lines[:_MAX_LISTED], f"and {more:,} more, which the page lists"]
