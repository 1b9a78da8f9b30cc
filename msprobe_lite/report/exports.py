"""Exports a run for scripts and CI systems, as JSON, JUnit XML or Markdown."""

import json
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import msgspec

from msprobe_lite.records.summary import Summary
from msprobe_lite.report.aggregate import CallGroup, Occurrences, RunAggregate
from msprobe_lite.report.coverage import Coverage
from msprobe_lite.report.formatting import escape_markdown, format_ranges, format_ranks, markdown_table
from msprobe_lite.report.summary_text import describe_counts, describe_misuse, headline, next_step, unchecked_counts
from msprobe_lite.util.text import escape_controls

JSON_VERSION = 1
# The members of `Summary` that the JSON report has under their own names.
_JSON_SUMMARY_KEYS = (
    *("gaps", "misuses", "checked", "errors", "warnings", "skipped", "not_sampled", "dropped", "unanswered"),
    *("incomplete", "never_judged", "wrong_operators", "tally"),
)
_JSON_MODULE_KEYS = ("role", "module", "captured_call_sites", "call_sites", "last_checked_step", "longest_unchecked")
_MAX_LISTED_SITES = 3


def as_json(run: RunAggregate) -> str:
    """Return the run as a JSON document. Its keys are public: a later release may only add to them."""
    summary = run.summary
    document = {
        "version": JSON_VERSION,
        "run": run.name,
        "time": run.timestamp,
        "exit_status": summary.exit_status,
        "outcome": summary.outcome,
        "headline": headline(summary),
        **{key: msgspec.to_builtins(getattr(summary, key)) for key in _JSON_SUMMARY_KEYS},
        "findings": [_finding_json(run, group) for group in run.groups],
        "coverage": _coverage_json(run.coverage),
    }
    return json.dumps(document, indent=2) + "\n"


def _finding_json(run: RunAggregate, group: CallGroup) -> dict[str, Any]:
    finding, worst = run.finding(group), group.worst
    return {
        "operator": group.operator,
        "status": group.status,
        **_occurrences_json(group.occurrences),
        "dtypes": sorted(group.dtypes),
        "alone": finding.alone,
        "rerun": finding.rerun,
        "worst_call": {"name": worst.name, **msgspec.to_builtins(worst.result.origin)},
        "message": worst.result.message,
        "places": [site._asdict() | _occurrences_json(occurrences) for site, occurrences in group.busiest_sites],
    }


def _coverage_json(coverage: Coverage) -> dict[str, Any]:
    modules = [
        {key: getattr(each, key) for key in _JSON_MODULE_KEYS}
        | {"calls_by_step": dict(sorted(each.calls_by_step.items()))}
        for each in coverage.modules
    ]
    first, last = (coverage.steps[0], coverage.steps[-1]) if coverage.steps else (None, None)
    return {"first_step": first, "last_step": last, "modules": modules}


def _occurrences_json(occurrences: Occurrences) -> dict[str, Any]:
    ranks = [{"role": role, "rank": rank} for role, rank in sorted(occurrences.processes)]
    return {"calls": occurrences.calls, "ranks": ranks, "steps": sorted(occurrences.steps)}


def as_junit(run: RunAggregate) -> str:
    """Return the run as JUnit XML, with a test case for each operator and one for the gaps."""
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", name=escape_controls(f"msprobe_lite {run.title}"))
    suite.extend([*(_operator_case(run, operator) for operator in sorted(run.operators)), _gaps_case(run.summary)])
    suite.set("tests", str(len(suite)))
    for attribute, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(suites)
    document: bytes = ElementTree.tostring(suites, "us-ascii", xml_declaration=True)
    return document.decode() + "\n"


def _operator_case(run: RunAggregate, operator: str) -> ElementTree.Element:
    """Return a test case that fails if the operator is wrong, and is skipped if none of its calls was checked."""
    case, output = _new_case(operator), []
    for group in (group for group in run.groups if group.operator == operator):
        message, lines = group.worst.result.message, [f"{group.status}: {_describe_occurrences(group)}", *_sites(group)]
        if group.status == "error":
            _add_text(case, "failure", lines, message=message)
        elif not run.checked_calls(operator):
            _add_text(case, "skipped", lines, message=message)
        else:
            output += [*lines, message]
    if output:
        _add_text(case, "system-out", output)
    return case


def _gaps_case(summary: Summary) -> ElementTree.Element:
    """Return a test case that has an error if any gap is open."""
    case = _new_case("the check is complete")
    if gaps := summary.open_gaps:
        lines = [f"{gap.description}; to close it: {gap.action}" for gap in gaps]
        _add_text(case, "error", lines, message=gaps[0].description)
    output = [headline(summary), *(f"accepted gap: {gap.description}" for gap in summary.gaps if gap.accepted)]
    output += [f"suspicious argument of {describe_misuse(misuse)}" for misuse in summary.misuses]
    _add_text(case, "system-out", output)
    return case


def _new_case(name: str) -> ElementTree.Element:
    return ElementTree.Element("testcase", classname="msprobe_lite", name=escape_controls(name))


def _add_text(case: ElementTree.Element, tag: str, lines: list[str], **attributes: str) -> None:
    escaped = {name: escape_controls(value) for name, value in attributes.items()}
    ElementTree.SubElement(case, tag, escaped).text = "\n".join(map(escape_controls, lines))


def as_markdown(run: RunAggregate) -> str:
    """Return the run as Markdown: its outcome and gaps, a table of its findings, and what was not checked."""
    summary, escape = run.summary, escape_markdown
    lines = [f"# {escape(f'{run.title}: {headline(summary)}')}", "", describe_counts(summary)]
    if advice := next_step(summary):
        lines += ["", "{}: `{}`".format(*advice)]
    items = [f"**Suspicious argument** of {escape(describe_misuse(misuse))}" for misuse in summary.misuses]
    items += [f"**Gap:** {escape(gap.description)}. To close it: {escape(gap.action)}." for gap in summary.open_gaps]
    items += [f"Accepted gap: {escape(gap.description)}." for gap in summary.gaps if gap.accepted]
    if items:
        lines += ["", *(f"- {item}" for item in items)]
    if run.groups:
        header = ("Status", "Operator", "Calls", "Where", "Worst call")
        lines += ["", *markdown_table(header, map(_markdown_row, run.groups), pad_last=False)]
    if counts := unchecked_counts(summary):
        lines += ["", "## Not checked", "", *(f"- {count} {escape(description)}" for count, description in counts)]
    return "\n".join(lines) + "\n"


def _markdown_row(group: CallGroup) -> list[str]:
    return [
        *map(escape_markdown, (group.status, group.operator, _describe_occurrences(group))),
        "<br>".join(map(escape_markdown, _sites(group))),
        escape_markdown(group.worst.result.message),
    ]


def _describe_occurrences(group: CallGroup) -> str:
    calls = group.occurrences
    return f"{calls.calls:,} on rank {format_ranks(calls.processes)}, in step {format_ranges(calls.steps)}"


def _sites(group: CallGroup) -> Iterator[str]:
    """Yield a line for each of the call sites with the most calls, and one that counts the rest."""
    sites = group.busiest_sites
    yield from (", ".join(filter(None, site)) for site, _ in sites[:_MAX_LISTED_SITES])
    if len(sites) > _MAX_LISTED_SITES:
        yield f"and {len(sites) - _MAX_LISTED_SITES:,} more"
