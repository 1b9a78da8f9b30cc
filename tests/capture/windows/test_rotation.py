"""Where the windows lie, and what they may cost. Nothing here needs torch."""

from collections import Counter

import pytest

from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.windows.rotation import Rotation
from msprobe_lite.capture.windows.window import SECTION_END

STEP_SECONDS, CALL_SECONDS = 0.2, 2e-4
# For each section, the number of calls between one boundary and the next.
SECTIONS = {"forward": [3, 0, 7, 1] * 40, "loss": [2], "optimizer": [150]}


class Training:
    """Plays the driver, with a clock of its own. `checked` has the steps in which each call was captured."""

    def __init__(self, sections=SECTIONS, *, allowance=False, hidden=False, **options):
        self.now, self.step, self.spent = 0.0, 0, []
        self.rotation = Rotation(CaptureOptions(**options), lambda: self.now)
        self.rotation.allowance *= allowance
        self.sections, self.hidden, self.suspects = sections, hidden, set()
        self.checked = {}

    def run(self, steps):
        for _ in range(steps):
            self.step += 1
            self.spent.append(sum(self.visit(key, stretches) for key, stretches in self.sections.items()))
            self.now += STEP_SECONDS
        return self

    def visit(self, key, stretches):
        window = self.rotation.plan(key, self.step, STEP_SECONDS, self.suspects)
        if window is None:
            return 0.0
        for boundary, calls in enumerate(stretches):
            window.boundary = boundary
            if window.should_open:
                window.start = boundary
            elif window.start is not None and window.should_close:
                window.end = boundary
                break
            for call in range(calls if window.start is not None else 0):
                window.seen += 1
                if window.should_capture(site := hash((key, boundary, call))):
                    self.checked.setdefault(site, []).append(self.step)
        window.end = window.end or SECTION_END
        window.host_seconds = window.captured * CALL_SECONDS
        window.hidden_seconds = window.host_seconds * self.hidden
        self.rotation.finish(window, self.step)
        return window.host_seconds + 20e-6 * window.seen

    def longest_wait(self, since=0):
        waits = (
            b - a
            for steps in self.checked.values()
            for a, b in zip(steps, [*steps[1:], self.step], strict=True)
            if a >= since
        )
        return max(waits)


@pytest.mark.parametrize("overhead", [0.005, 0.02, 0.1])
def test_every_call_has_its_turn_within_the_overhead(overhead):
    training = Training(overhead=overhead).run(3000)
    assert len(training.checked) == sum(map(sum, SECTIONS.values()))
    assert 0.3 * overhead < sum(training.spent) / (3000 * STEP_SECONDS) <= overhead
    assert max(training.spent) < 0.25 * STEP_SECONDS


def test_sections_of_any_size_rotate_about_equally_fast():
    training = Training().run(2000)
    visits = Counter(map(len, training.checked.values()))
    rotations, steps = training.rotation.progress(training.step)
    assert min(visits) >= rotations >= 10
    assert training.longest_wait(since=500) <= 2 * steps < 300


def test_time_that_the_device_hides_buys_more_calls():
    calls = [sum(map(len, Training(hidden=hidden).run(500).checked.values())) for hidden in (False, True)]
    assert calls[1] > 5 * calls[0]


def test_the_allowance_checks_a_short_run_completely_and_then_ends():
    training = Training({"forward": [5, 5], "optimizer": [10]}, allowance=True, overhead=0.02)
    assert {len(steps) for steps in training.run(200).checked.values()} == {200}
    training = Training(allowance=True).run(1000)
    assert 1.5 < sum(training.spent) - 0.013 * 1000 * STEP_SECONDS < 10
    assert sum(training.spent[500:]) <= 0.02 * 500 * STEP_SECONDS


def test_a_long_pause_does_not_become_a_slow_step():
    training = Training().run(300)
    training.now += 3600
    assert max(training.run(50).spent[-50:]) < 0.3 * STEP_SECONDS


def test_windows_go_on_while_a_debt_is_repaid():
    training = Training().run(100)
    training.rotation.charge(1.0)
    assert sum(training.run(100).spent[-100:]) > 0
    assert training.run(2000).rotation.debt == 0


def test_a_wrong_call_comes_round_sooner():
    training, wrong = Training().run(500), hash(("forward", 50, 2))
    while training.checked[wrong][-1] != training.step:
        training.run(1)
    training.suspects.add(wrong)
    training.run(1000)
    others = hash(("forward", 122, 2))
    assert len(training.checked[wrong]) > 3 * len(training.checked[others]) > 0


def test_a_section_that_has_become_shorter_starts_again():
    training = Training({"forward": [4] * 100}).run(20)
    training.sections, training.checked = {"forward": [4] * 3}, {}
    assert len(training.run(30).checked) == 12
