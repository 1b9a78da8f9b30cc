"""A run for scripts: JSON, JUnit XML, Markdown, and a table of its calls."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any
from xml.etree import ElementTree

import msgspec

from msprobe_lite.records.result import api_name
from msprobe_lite.report.digest import Digest, Extent, Group, rank_words, spans, unchecked_counts, worst_output
from msprobe_lite.report.scoreboard import status_of
from msprobe_lite.report.store import Row
from msprobe_lite.report.terminal import counts_line, headline, misuse_words, next_step
from msprobe_lite.util.text import printable

JSON_VERSION = 1
CALL_COLUMNS = (
    *("name", "operator", "overload", "status", "message", "role", "rank", "step", "phase", "module", "source"),
    *("output", "dtype", "shape", "rule", "elements_off", "max_error", "bound_used"),
)
_COUNTS = ("checked", "errors", "warnings", "skipped", "not_sampled", "dropped", "unanswered")
_LISTED_PLACES = 3


def call_cells(row: Row) -> tuple[object, ...]:
    result, origin, output = row.result, row.result.origin, worst_output(row.result)
    figures = (math.nan if figure is None else figure for figure in (output.max_error, output.bound_used))
    return (
        *(row.name, api_name(result.op), result.op, status_of(result), result.message),
        *(origin.role, origin.rank, origin.step, origin.phase, origin.module, origin.source),
        *(output.label, output.dtype, output.shape, output.rule, output.outside, *figures),
    )


def as_json(digest: Digest) -> str:
    summary = digest.summary

    def extent(of: Extent) -> dict[str, Any]:
        ranks = [{"role": role, "rank": rank} for role, rank in sorted(of.processes)]
        return {"calls": of.calls, "ranks": ranks, "steps": sorted(of.steps)}

    findings = [
        {"operator": group.operator, "status": group.status, **extent(group.extent)}
        | {"dtypes": sorted(group.dtypes), "alone": digest.finding(group).alone, "rerun": digest.finding(group).rerun}
        | {"worst_call": {"name": group.worst.name, **msgspec.structs.asdict(group.worst.result.origin)}}
        | {"message": group.worst.result.message}
        | {"places": [place._asdict() | extent(there) for place, there in group.busiest_places]}
        for group in digest.groups
    ]
    document = {"version": JSON_VERSION, "run": digest.name, "time": digest.stamp, "exit_status": summary.exit_status}
    document |= {"outcome": summary.outcome, "headline": headline(summary)}
    document |= {"gaps": msgspec.to_builtins(summary.gaps), "misuses": msgspec.to_builtins(summary.misuses)}
    document |= {name: getattr(summary, name) for name in (*_COUNTS, "incomplete", "never_judged", "wrong_operators")}
    return json.dumps(document | {"tally": msgspec.to_builtins(summary.tally), "findings": findings}, indent=2) + "\n"


def as_junit(digest: Digest) -> str:
    """A case for each operator, and one for the check itself."""
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", name=printable(f"msprobe_lite {digest.title}"))

    def case(name: str) -> ElementTree.Element:
        return ElementTree.SubElement(suite, "testcase", classname="msprobe_lite", name=printable(name))

    for operator in sorted(digest.operators):
        element, notes = case(operator), []
        for group in (group for group in digest.groups if group.operator == operator):
            message = printable(group.worst.result.message)
            text = "\n".join(map(printable, [f"{group.status}: {_extent_words(group)}", *_place_words(group)]))
            if group.status == "error" or not digest.checked(operator):
                tag = "failure" if group.status == "error" else "skipped"
                ElementTree.SubElement(element, tag, message=message).text = text
            else:
                notes.append(f"{text}\n{message}")
        if notes:
            ElementTree.SubElement(element, "system-out").text = "\n".join(notes)
    whole = case("the check is complete")
    summary = digest.summary
    if gaps := summary.open_gaps:
        text = "\n".join(printable(f"{gap.description}; to close it: {gap.action}") for gap in gaps)
        ElementTree.SubElement(whole, "error", message=printable(gaps[0].description)).text = text
    notes = [headline(summary), *(f"accepted gap: {gap.description}" for gap in summary.gaps if gap.accepted)]
    notes += [f"suspicious argument of {misuse_words(misuse)}" for misuse in summary.misuses]
    ElementTree.SubElement(whole, "system-out").text = "\n".join(map(printable, notes))
    suite.set("tests", str(len(suite)))
    for count, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        suite.set(count, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(suites)
    document: bytes = ElementTree.tostring(suites, "us-ascii", xml_declaration=True)
    return document.decode() + "\n"


def as_markdown(digest: Digest) -> str:
    summary = digest.summary
    lines = [f"# {_plain(f'{digest.title}: {headline(summary)}')}", "", counts_line(summary)]
    if advice := next_step(summary):
        lines += ["", "{}: `{}`".format(*advice)]
    items = [f"**Suspicious argument** of {_plain(misuse_words(misuse))}" for misuse in summary.misuses]
    items += [f"**Gap:** {_plain(gap.description)}. To close it: {_plain(gap.action)}." for gap in summary.open_gaps]
    items += [f"Accepted gap: {_plain(gap.description)}." for gap in summary.gaps if gap.accepted]
    if items:
        lines += ["", *(f"- {item}" for item in items)]
    if digest.groups:
        lines += ["", "| Status | Operator | Calls | Where | The worst of them |", "|---|---|---|---|---|"]
    for group in digest.groups:
        where = "<br>".join(map(_plain, _place_words(group)))
        cells = [*map(_plain, (group.status, group.operator, _extent_words(group))), where]
        lines.append(f"| {' | '.join(cells)} | {_plain(group.worst.result.message)} |")
    if counts := unchecked_counts(summary):
        lines += ["", "## Not checked", "", *(f"- {much} {_plain(what)}" for much, what in counts)]
    return "\n".join(lines) + "\n"


def _extent_words(group: Group) -> str:
    extent = group.extent
    return f"{extent.calls:,} on rank {rank_words(extent.processes)}, in step {spans(extent.steps)}"


def _place_words(group: Group) -> Iterable[str]:
    places = group.busiest_places
    yield from (", ".join(filter(None, place)) for place, _ in places[:_LISTED_PLACES])
    if len(places) > _LISTED_PLACES:
        yield f"and {len(places) - _LISTED_PLACES:,} more"


def _plain(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", printable(text))
