"""`Turns` checks new work at once, and known work as often as the budget pays for."""

import itertools
from collections import Counter

import pytest

from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.sampling.turns import Turns
from msprobe_lite.capture.windows.rotation import Rotation


class Program:
    """Runs steps on a clock of its own, and notes which calls are checked."""

    def __init__(self, allowance=0.0):
        self.now, self.steps, self.checked = 0.0, itertools.count(), []
        self.rotation = Rotation(CaptureOptions(), lambda: self.now)
        self.rotation.allowance, self.turns = allowance, Turns(self.rotation, lambda: self.now)

    def step(self, *calls, seconds=0.1, cost=0.05):
        step = next(self.steps)
        for site, call in enumerate(calls):
            if self.turns.is_due(*call, step):
                self.turns.take(*call, step)
                self.now += cost
                self.turns.add_seconds(*call, cost)
                self.rotation.charge(cost)
                self.checked.append((step, site, call))
        self.now += seconds


@pytest.mark.parametrize("graphs", [1, 20])
def test_all_work_together_stays_within_what_the_budget_repays(graphs):
    program, calls = Program(), [(graph, None) for graph in range(graphs)]
    for _ in range(20_000):
        program.step(*calls)
    later = [call for step, _, call in program.checked if step]
    assert 0.8 < 0.05 * len(later) / (program.rotation.repayment_rate * program.now) <= 1.02
    counts = Counter(later)
    assert counts.keys() == set(calls) and max(counts.values()) - min(counts.values()) <= 1


def test_every_call_site_of_one_graph_has_its_turn():
    program = Program()
    for _ in range(2000):
        program.step(*[("layer", None)] * 8)
    assert {site for _, site, _ in program.checked} == set(range(8))


def test_the_allowance_pays_for_every_call_of_a_short_run():
    program = Program(allowance=10.0)
    for _ in range(1000):
        program.step(("graph", None))
    assert [step for step, _, _ in program.checked[:100]] == [*range(100)] and len(program.checked) < 200


def test_new_variants_wait_once_the_budget_is_overdrawn_but_a_new_family_does_not():
    program = Program()
    for length in range(100):
        program.step(("graph", length), cost=1.0)
    program.step(("another graph", 0))
    assert [call for _, _, call in program.checked] == [("graph", 0), ("graph", 1), ("graph", 2), ("another graph", 0)]


def test_work_that_has_ended_no_longer_slows_the_turns_of_the_rest():
    program = Program()
    program.step(("prefill", None), cost=1.0)
    for _ in range(6000):
        program.step(("decode", None), cost=0.01)
    steps = [step for step, _, _ in program.checked]
    assert steps[-1] - steps[-2] < 20
