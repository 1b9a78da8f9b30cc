"""Defines the command `msprobe-lite selftest`, and prints its progress and its results."""

import re
from typing import Annotated

from typer import Argument, Exit

from msprobe_lite.cli.flags import Flags, option_flags
from msprobe_lite.config.command_options import SelftestOptions, options_from_flags
from msprobe_lite.selftest.messages import CaseStatus, Part
from msprobe_lite.selftest.report import Entry, Report
from msprobe_lite.selftest.supervisor import run_selftest
from msprobe_lite.util import progress
from msprobe_lite.util.text import escape_controls

_STATUS_WIDTH = 9
_MAX_LISTED = 20
_MORE_OUTPUTS = re.compile(r" \(and \d+ more outputs?\)$")
_HEADLINE = ("device", "chip", "torch", "torch_npu", "CANN", "CUDA")


@option_flags("flags", SelftestOptions)
def selftest(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[NAME...]", help="Try only these features or operators, as in slices, npu_swiglu or 'npu::*'."
        ),
    ] = None,
    *,
    flags: Flags,
) -> None:
    """Try msprobe-lite and every known kernel on this machine's device.

    It needs no model. It writes selftest.json, which you can attach to a bug report.
    """
    options = options_from_flags(SelftestOptions, flags)
    with progress.activity("loading torch"):
        report = run_selftest(names or (), options, _Progress())
    _print_results(report)
    raise Exit(report.exit_status)


class _Progress:
    """Prints the device and each feature's result as they come, and shows which operator is running."""

    def __init__(self) -> None:
        self._has_headline = False

    def __call__(self, report: Report, activity: str, finished: Entry | None) -> None:
        if report.environment and not self._has_headline:
            self._has_headline = True
            found = report.environment
            self._print(", ".join(f"{key} {found[key]}" for key in _HEADLINE if key in found) + "\n")
        if finished and any(finished is entry for entry in report.entries[Part.FEATURES]):
            self._print(_describe(finished))
        done, operators = len(report.finished(Part.OPERATORS)), report.entries.get(Part.OPERATORS, ())
        wrong = sum(entry.status.is_wrong for entry in report.finished(Part.OPERATORS))
        progress.update(f"{done} of {len(operators)} operators, {wrong} wrong: {activity}" if done else activity)

    def _print(self, text: str) -> None:
        with progress.hidden():
            print(text, flush=True)


def _describe(entry: Entry) -> str:
    """Return the status and the name, and under them the worst case."""
    worst = entry.examples[0]
    head = f"{entry.status.value:<{_STATUS_WIDTH}}{entry.name}"
    message = escape_controls(worst.message)
    if not worst.case:
        return f"{head}: {message}" if message else head
    return f"{head}, {worst.case} ({entry.counts})\n{'':<{_STATUS_WIDTH}}{message}"


def _describe_warnings(entries: list[Entry]) -> list[str]:
    """Return one row for each explanation, since a switch such as HF32 explains the warnings of many operators."""
    names: dict[str, list[str]] = {}
    for entry in entries:
        explanation = _MORE_OUTPUTS.sub("", entry.examples[0].message).rpartition("; ")[2]
        names.setdefault(escape_controls(explanation), []).append(entry.name)
    indent = " " * _STATUS_WIDTH
    return [
        f"{CaseStatus.WARNING.value:<{_STATUS_WIDTH}}{', '.join(each)}\n{indent}{text}" for text, each in names.items()
    ]


def _print_results(report: Report) -> None:
    for status in CaseStatus:
        entries = [each for each in report.finished(Part.OPERATORS) if each.status is status and each.needs_attention]
        rows = _describe_warnings(entries) if status is CaseStatus.WARNING else [*map(_describe, entries)]
        if rows:
            print("", *rows[:_MAX_LISTED], sep="\n")
        if len(rows) > _MAX_LISTED:
            print(f"{status.value:<{_STATUS_WIDTH}}{len(rows) - _MAX_LISTED} more, which the file lists")
    print(f"\nselftest: {report.outcome}, after {report.seconds} s")
    lines = [f"{part.value}: {counts}" for part in Part if (counts := report.counts(part))]
    if any(entry.status is CaseStatus.ABSENT for entry in report.finished(*Part)):
        lines.append("absent means that this device, or what is installed, does not have it")
    if report.stop_reason:
        lines.append(escape_controls(report.stop_reason))
    if report.environment["device"] == "cpu":
        lines.append("The device is the CPU that also computes the references, so this says nothing of an accelerator.")
    if wrong := next((entry for entry in report.finished(*Part) if entry.status.is_wrong), None):
        lines.append(f"to try one again, add its name to the command, as in {wrong.name}")
    lines.append(f"attach this file to a bug report: {report.path}")
    print(*(f"  {line}" for line in lines), sep="\n")
