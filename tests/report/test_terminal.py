"""The table at the end of a run, and its first line."""

import shlex

import pytest
from helpers.results import make_result, terminal_table, write_run
from msgspec.structs import replace

from msprobe_lite.records.metadata import RerunResult
from msprobe_lite.records.result import Status
from msprobe_lite.records.summary import Summary
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.summary_text import headline


@pytest.mark.parametrize(
    ("tally", "text"),
    [
        (Tally(steps=2000, watched_steps=4, not_sampled=900), "100 calls in 4 of 2,000 steps, about 0.02% of the run"),
        (Tally(steps=2, watched_steps=2), "100 calls in 2 of 2 steps, all of the run's calls"),
        (Tally(steps=1000, watched_steps=999), "100 calls in 999 of 1,000 steps, about 99% of the run"),
    ],
)
def test_the_first_line_gives_the_coverage_of_the_whole_run(tally, text):
    assert headline(Summary(checked=100, tally=tally)) == f"clean: no wrong operator; checked {text}"


def test_wrong_operators_come_first_and_the_counts_last(tmp_path):
    results = [
        make_result("foo", Status.SKIP, "no reference"),
        make_result("gelu", Status.WARNING, "accepted (known): off", accepted=True),
        make_result("mm", Status.ERROR, "3 elements are off", module="layers.0", step=2),
        make_result("mm", Status.ERROR, "later", rerun=RerunResult(0, 0.0)),
    ]
    table = terminal_table(write_run(tmp_path, *results, not_sampled=7, steps=3, watched_steps=2).summary())
    order = ["1 wrong operator, in 2 calls", "Aten.mm", "layers.0", "3 elements are off", "suspect the kernel"]
    order += ["accepted  Aten.gelu", "Aten.foo", "3 checked, 7 not sampled, 1 skipped", "2 of 3 steps checked"]
    assert sorted(order, key=table.index) == order


def test_a_wrong_run_gives_a_command_that_works_in_any_folder(tmp_path):
    results = [make_result(name, Status.ERROR, namespace=space) for space, name in (("watch", "f"), ("aten", "mm"))]
    writer = write_run(tmp_path / "my $run", *results)
    (line,) = [line for line in terminal_table(writer.summary()).splitlines() if "msprobe-lite repro" in line]
    assert shlex.split(line.partition(": ")[2]) == ["msprobe-lite", "repro", str(writer.path), "Aten.mm"]
    assert "repro " not in terminal_table(write_run(tmp_path, results[0]).summary())


@pytest.mark.parametrize(
    ("changes", "first_words"),
    [
        ({}, "clean: only values were recorded; 2 steps of module values, and no call was checked"),
        ({"steps_with_values": 0}, "incomplete"),
        ({"not_included": 0}, "incomplete"),
        ({"sent": 1}, "incomplete"),
        ({"unmatched_includes": {"adddmm": "addmm"}}, "incomplete"),
    ],
)
def test_a_run_may_check_nothing_only_if_it_was_asked_for_values_alone(changes, first_words):
    tally = Tally(**{"steps_with_values": 2, "not_included": 50} | changes)
    assert headline(Summary(tally=tally)).startswith(first_words)


def test_a_suspicious_argument_comes_before_all_other_warnings(tmp_path):
    warnings = [make_result(f"op{number}", Status.WARNING) for number in range(8)]
    summary = write_run(tmp_path, *warnings, replace(warnings[-1], misuse="odd")).summary()
    first, second, *_ = terminal_table(summary).splitlines()
    assert "1 suspicious argument" in first
    assert second == "  suspicious argument of Aten.op7: odd"


def test_a_users_text_controls_neither_the_terminal_nor_the_style(tmp_path):
    result = make_result("mm", Status.ERROR, "[bold]", module="\x1b[2J")
    table = terminal_table(write_run(tmp_path, result).summary())
    assert "\x1b" not in table
    assert "[bold]" in table
