"""Coverage by module and by step: in the table, the JSON report and the page."""

import json

import pytest
from helpers.results import make_result, terminal_table, write_run

from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import Status
from msprobe_lite.records.summary import Summary
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.aggregate import aggregate_run
from msprobe_lite.report.coverage import CoverageCounts
from msprobe_lite.report.exports import as_json
from msprobe_lite.report.summary_text import coverage_lines, headline

pytestmark = pytest.mark.oldest_dependencies


def coverage_of(calls, **tallies):
    """Return the coverage of calls that are each a client, a module, a step and perhaps a status."""
    counts = CoverageCounts()
    for client, module, step, *status in calls:
        counts.add(client, "aten.mm.default", Origin(step=step, module=module), *status or ["pass"])
    return counts.coverage(tallies)


def test_the_first_line_never_claims_every_call_of_a_run_with_windows():
    summary = Summary(checked=100, tally=Tally(100, steps=9, watched_steps=9, window_steps=8))
    assert headline(summary).endswith("checked 100 calls in 9 of 9 steps, 8 of them only in windows")


def test_the_table_names_the_least_covered_module_and_the_rotation():
    modules = {"": (4, 4), "head": (1, 9), "tail": (6, 7)}
    steps = {"steps": 700, "watched_steps": 700, "window_steps": 699, "rotations": 2, "rotation_steps": 280}
    table = terminal_table(Summary(checked=1, tally=Tally(coverage=(3, 3, 11, 20), module_coverage=modules, **steps)))
    assert (
        "11 of 20 call sites; in the first step, 1 of 3 modules in full; the largest part left out is in head" in table
    )
    assert "in head (8 of 9 call sites)" in table
    assert "covered a whole step 2 times; the last rotation took 280 steps" in table


def test_an_unfinished_rotation_is_reported_and_a_run_that_checks_everything_has_no_lines():
    assert coverage_lines(Summary(tally=Tally(window_steps=5))) == [
        "the windows have not covered a whole step yet, in 5 steps"
    ]
    assert coverage_lines(Summary(tally=Tally(coverage=(3, 3, 9, 9)))) == []


def test_the_json_report_has_every_module_and_step(tmp_path):
    checked = [make_result(module="layers.10", step=step) for step in (2, 9, 2, 5)]
    others = make_result(status=Status.SKIP, module="layers.2", step=3), make_result(namespace="step", step=0)
    sites = {"layers.10": (2, 2), "head": (0, 3)}
    run = aggregate_run(write_run(tmp_path, *checked, *others, steps=12, module_coverage=sites).path)
    coverage = json.loads(as_json(run))["coverage"]
    keys = ("module", "captured_call_sites", "call_sites", "last_checked_step", "longest_unchecked", "calls_by_step")
    assert (coverage["first_step"], coverage["last_step"]) == (2, 11)
    assert [[each[key] for key in keys] for each in coverage["modules"]] == [
        ["head", 0, 3, None, 10, {}],
        ["layers.2", 0, 0, None, 10, {}],
        ["layers.10", 2, 2, 9, 3, {"2": 2, "5": 1, "9": 1}],
    ]


def test_one_ranks_checks_do_not_hide_that_another_has_none():
    calls = [*(("one", "head", step) for step in range(10)), ("two", "head", 0), ("three", "stage", 0)]
    tallies = {"one": Tally(steps=10, module_coverage={"head": (5, 5)}), "three": Tally(steps=3)}
    head, stage = coverage_of(calls, two=Tally(steps=10, module_coverage={"head": (1, 5)}), **tallies).modules
    assert (head.longest_unchecked, head.captured_call_sites, stage.longest_unchecked) == (9, 1, 2)


def test_a_parent_that_stands_for_its_modules_in_a_tally_is_not_called_unchecked():
    parent, _ = coverage_of([("one", "a.b", 0)], one=Tally(steps=1, module_coverage={"a": (1, 1)})).modules
    assert (parent.call_sites, parent.longest_unchecked) == (1, 0)
