"""A run's outcome, its gaps, and the total of its tallies."""

import pytest

from msprobe_lite.errors import SkipCause
from msprobe_lite.records.findings import Finding, UncheckedCalls
from msprobe_lite.records.summary import Summary
from msprobe_lite.records.tally import Tally


@pytest.mark.parametrize(
    ("summary", "status"),
    [
        (Summary(checked=3, tally=Tally(sent=3)), 0),
        (Summary(checked=3, warnings=1, skipped=1, tally=Tally(sent=4)), 0),
        (Summary(checked=3, errors=1, incomplete="cut short"), 1),
        (Summary(), 2),
        (Summary(skipped=2, tally=Tally(sent=2)), 2),
        (Summary(checked=3, tally=Tally(sent=4)), 2),
        (Summary(checked=3, tally=Tally(sent=3, dropped=1)), 2),
        (Summary(checked=3, incomplete="cut short"), 2),
    ],
)
def test_only_a_complete_check_of_something_is_clean(summary, status):
    assert (summary.exit_status, summary.ok) == (status, status == 0)


def test_a_pattern_is_unmatched_only_if_no_process_matches_it():
    stages = [Tally(watched_steps=1, unmatched_includes={f"layers.{n}": "", "typo": "type"}) for n in range(2)]
    assert Tally.total([*stages, Tally()]).unmatched_includes == {"typo": "type"}


@pytest.mark.parametrize(
    ("operator", "advice"),
    [
        ("Aten.mm", "msprobe_lite.watch"),
        ("Stopwatch.tick", "msprobe_lite.watch"),
        ("_c10d_functional.all_reduce", "attach on every rank"),
        ("Sweep.mm", "leave the case out"),
    ],
)
def test_the_advice_for_a_skipped_call_depends_on_its_kind(operator, advice):
    (gap,) = Summary(checked=1, unjudged=(UncheckedCalls(operator, SkipCause.OTHER, 1, "", "why"),)).gaps
    assert advice in gap.action


def test_a_nonfinite_step_is_a_gap_unless_a_wrong_operator_explains_it():
    findings = (Finding("Step.gradients", "Warning", 1, "", 0, 37, "", "", "step 37: its loss is nan"),)
    (gap,) = Summary(checked=1, findings=findings).gaps
    assert gap.description.startswith("step 37: its loss is nan, ")
    assert 'steps="37"' in gap.action
    assert Summary(checked=1, errors=1, findings=findings).gaps == ()
