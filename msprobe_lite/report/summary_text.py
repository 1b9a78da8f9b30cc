"""Puts a `Summary` into words. The terminal table, the page and the exports all use these sentences."""

import os
import re
import shlex
from decimal import Decimal

from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.findings import Misuse
from msprobe_lite.records.invariants import Invariant
from msprobe_lite.records.result import Result, Status
from msprobe_lite.records.summary import Summary
from msprobe_lite.util.text import pluralize

_INVARIANT_UNITS = {
    Invariant.SAVED_TENSORS: "saved tensor",
    Invariant.RECOMPUTATION: "recomputation",
    Invariant.OVERLAP: "memory range",
    Invariant.REPLICAS: "weight sample",
}
# By the reasons in `Tally.passed_over`. Each follows a number of calls.
_NEEDS_NO_CHECK = {
    "no arithmetic": "without arithmetic",
    "views": "that only make a view",
    "no data": "on tensors without data",
    "graph capture": "during the capture of a graph",
    "on the host": "on the host's CPU",
}
# The kinds of wrong calls for which `msprobe-lite repro` can write a script.
_REPRODUCIBLE = (CallKind.OPERATOR, CallKind.COMPILED_GRAPH, CallKind.TRITON_LAUNCH)


def headline(summary: Summary) -> str:
    """Return the first line of every report: the outcome, and how much of the run was checked."""
    return f"{describe_outcome(summary)}; {describe_coverage(summary)}"


def describe_outcome(summary: Summary) -> str:
    """Return the outcome and its reason, as in `wrong: found 1 wrong operator, in 10 calls`."""
    gaps = pluralize(len(summary.open_gaps), "gap")
    wrong = _describe_errors(summary)
    misuses = pluralize(len(summary.misuses), "suspicious argument")
    reasons = {
        "clean": ("only values were recorded" if summary.tally.has_only_values else "no wrong operator")
        + (f", but {misuses}" if summary.misuses else ""),
        "wrong": f"found {wrong}" + (f", and {gaps}" if summary.open_gaps else ""),
        "incomplete": f"the check has {gaps}",
    }
    return f"{summary.outcome}: {reasons[summary.outcome]}"


def _describe_errors(summary: Summary) -> str:
    errors = [finding for finding in summary.findings if finding.status == "error"]
    broken = [finding for finding in errors if CallKind.of(finding.operator) is CallKind.INVARIANT]
    calls = pluralize(summary.errors - sum(finding.calls for finding in broken), "call")
    parts = [f"{pluralize(len(errors) - len(broken), 'wrong operator')}, in {calls}"]
    if broken:
        parts = [*parts[: len(errors) - len(broken)], pluralize(len(broken), "broken invariant")]
    return ", and ".join(parts)


def describe_coverage(summary: Summary) -> str:
    """Return how much was checked, as in `checked 53 calls in 3 of 200 steps, about 1.5% of the run`."""
    tally = summary.tally
    text = f"checked {pluralize(summary.checked, 'call')}" if summary.checked else "nothing was checked"
    if tally.has_only_values:
        text = (
            f"{pluralize(tally.steps_with_values, 'step')} of module values, and no call was checked, as include= asks"
        )
    if summary.checked and tally.watched_steps:
        text += f" in {tally.watched_steps:,} of {pluralize(tally.steps, 'step')}"
        if tally.window_steps:  # the calls outside the windows are not counted
            text += f", {tally.window_steps:,} of them only in windows"
        elif not tally.unseen:  # unseen work cannot be counted
            text += f", {_describe_checked_fraction(summary)}"
    text += f" ({tally.scope})" if tally.scope else ""
    return text + (f"; replace is on for {', '.join(tally.replaced)}, which changes values" if tally.replaced else "")


def _describe_checked_fraction(summary: Summary) -> str:
    """Estimate the checked fraction of all calls, assuming that an unchecked step has as many as a checked one."""
    tally = summary.tally
    seen = summary.checked + summary.skipped + summary.not_sampled + summary.dropped + summary.unanswered
    fraction = summary.checked / seen * tally.watched_steps / max(tally.steps, tally.watched_steps)
    percent = format(Decimal(f"{min(99, 100 * fraction):.2g}"), "f")
    return "all of the run's calls" if fraction == 1 else f"about {percent}% of the run"


def describe_counts(summary: Summary) -> str:
    """Return the line that accounts for every call of the checked steps."""
    tally = summary.tally
    parts = [f"{summary.checked:,} checked", f"{summary.not_sampled:,} not sampled", f"{summary.skipped:,} skipped"]
    rare = {"with a Warning": summary.warnings, "dropped": summary.dropped, "without a verdict": summary.unanswered}
    parts += [f"{count:,} {label}" for label, count in rare.items() if count]
    return f"calls: {', '.join(parts)}; {tally.watched_steps:,} of {pluralize(tally.steps, 'step')} checked"


def coverage_lines(summary: Summary) -> list[str]:
    """Return a line on the call sites that were checked, unless every call was, and any on windows and invariants."""
    tally, lines = summary.tally, list[str]()
    if tally.has_only_values:
        return lines
    if (tally.not_sampled or tally.window_steps) and tally.coverage[1]:
        counts = "{:,} of {:,} signatures, {:,} of {:,} call sites".format(*tally.coverage)
        lines.append(f"coverage of the checked steps: {counts}{_describe_modules(tally.module_coverage)}")
    if tally.window_steps and tally.rotations:
        times, steps = pluralize(tally.rotations, "time"), pluralize(tally.rotation_steps, "step")
        lines.append(f"the windows have covered a whole step {times}; the last rotation took {steps}")
    elif tally.window_steps:
        lines.append(f"the windows have not covered a whole step yet, in {pluralize(tally.window_steps, 'step')}")
    counted = ((tally.invariants.get(each.value), noun) for each, noun in _INVARIANT_UNITS.items())
    if compared := [pluralize(count, noun) for count, noun in counted if count]:
        lines.append(f"invariants were checked on {', '.join(compared)}")
    return lines


def _describe_modules(coverage: dict[str, tuple[int, int]]) -> str:
    """Return in how many modules the first step captured every call site, and where it left out the most."""
    missed = {module: seen - captured for module, (captured, seen) in coverage.items() if captured < seen}
    if not missed:
        return f"; in the first step, all {len(coverage):,} modules in full" if len(coverage) > 1 else ""
    module = max(missed, key=missed.__getitem__)
    where = f"in {module}" if module else "outside any module"
    whole = f"{len(coverage) - len(missed):,} of {pluralize(len(coverage), 'module')} in full"
    sites = f"{missed[module]:,} of {pluralize(coverage[module][1], 'call site')}"
    return f"; in the first step, {whole}; the largest part left out is {where} ({sites})"


def unchecked_counts(summary: Summary) -> list[tuple[str, str]]:
    """Return a number and a description for each thing that was not checked. Most are due to sampling, and no gaps."""
    tally = summary.tally
    checked_signatures, signatures, checked_sites, sites = tally.coverage
    counts = [
        (tally.steps - tally.watched_steps, f"of {tally.steps:,} steps not checked"),
        (tally.window_steps, f"of {tally.steps:,} steps checked only in windows"),
        (tally.not_sampled, "not sampled, of the calls in checked steps"),
        (summary.skipped, "skipped"),
        *((calls, f"too large, and cannot be sliced: {operator}") for operator, calls in tally.too_large.items()),
        (signatures - checked_signatures, f"of the {signatures:,} signatures in checked steps"),
        (sites - checked_sites, f"of the {sites:,} call sites in checked steps"),
        (tally.held_back, "times that sampling was reduced, because the server was slow or gone"),
        *((calls, f"that need no check: calls {kind}") for calls, kind in calls_needing_no_check(summary)),
    ]
    return [(f"{count:,}", description) for count, description in counts if count > 0]


def calls_needing_no_check(summary: Summary) -> list[tuple[int, str]]:
    """Return the number and a description of each kind of call that has no result to check."""
    return [(calls, _NEEDS_NO_CHECK.get(reason, reason)) for reason, calls in sorted(summary.tally.passed_over.items())]


def describe_misuse(misuse: Misuse) -> str:
    """Return the operator and the location of a suspicious argument, and what is suspicious about it."""
    location = ", ".join(filter(None, (misuse.module, shorten_source(misuse.source))))
    return f"{misuse.operator}{f' in {location}' if location else ''}: {misuse.message}"


def describe_rerun(result: Result) -> str:
    """Return what the two reruns of a call suggest, or nothing if the call was not rerun."""
    if result.rerun is None:
        return ""
    if result.rerun.differing:
        return (
            f"two reruns on the same inputs differ in {result.rerun.differing:,} elements, by up to "
            f"{result.rerun.max_difference:.2g}; if that is about the size of the error, suspect a race or the chip"
        )
    if result.status is Status.ERROR:
        return "two reruns on the same inputs agree, so the error is deterministic: suspect the kernel"
    return "two reruns of a later call agree, and that call is correct: the fault needs certain values, or is rare"


def acceptance_hint(summary: Summary) -> str:
    """Return how to accept the open gaps that have a name, or nothing if there are none."""
    names = ",".join(dict.fromkeys(gap.name for gap in summary.open_gaps if gap.name))
    return names and f'to accept a gap, name it in a [[known_issue]], or as in exclude="{names}"'


def notes(summary: Summary) -> list[str]:
    """Return the remarks that do not change the outcome."""
    unmatched = [
        f"the exclude pattern {pattern!r} matches nothing" + (f"; the nearest name is {nearest!r}" if nearest else "")
        for pattern, nearest in summary.tally.unmatched_excludes.items()
    ]
    return [*unmatched, *summary.tally.notes]


def next_step(summary: Summary) -> tuple[str, str] | None:
    """Return advice and the command that follows it, if the run is clean and has stored values."""
    if not (summary.ok and summary.tally.steps_with_values):
        return None
    return "if the loss still differs from a GPU's, check a run there too", "msprobe-lite diff --values GPU_RUN NPU_RUN"


def reproducer_command(summary: Summary) -> str:
    """Return the command that reproduces the first wrong operator from any folder, or nothing if there is none."""
    operators = [operator for operator in summary.wrong_operators if CallKind.of(operator) in _REPRODUCIBLE]
    folder, name = os.path.split(summary.files[0] if summary.files else "")
    # A scope means that the tensors were not the device's own.
    if not (operators and (timestamp := re.search(r"\d{14}", name))) or summary.tally.scope:
        return ""
    return shlex.join(["msprobe-lite", "repro", os.path.join(folder, f"msprobe_{timestamp[0]}.sqlite"), operators[0]])


def shorten_source(source: str) -> str:
    """Return a source line without its folders. A file of an installed package keeps its last folder."""
    return os.sep.join(source.split(os.sep)[-2:]) if "-packages" in source else source.rpartition(os.sep)[2]
