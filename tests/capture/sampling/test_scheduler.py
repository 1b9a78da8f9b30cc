"""The time of a step, and requested steps. Nothing here needs torch."""

import pytest

from msprobe_lite.capture.sampling.scheduler import StepScheduler


def test_the_time_of_a_step_ignores_full_steps_and_a_pause():
    scheduler = StepScheduler(0.02, iter([0.0, 9.0, 10.0, 510.0, 511.0]).__next__)
    for was_checked in (True, False, False, False):
        scheduler.end_step(was_checked)
    assert scheduler.step_seconds == 1.0


@pytest.mark.parametrize(("step_seconds", "requested"), [(5.0, 33), (0.5, 34), (0.1, 40), (0.02, 64)])
def test_a_request_is_rounded_up_by_at_most_a_second(step_seconds, requested):
    scheduler = StepScheduler(0.02, iter([0.0, step_seconds]).__next__)
    scheduler.end_step(False)
    scheduler.request(33)
    assert scheduler.requested_step == requested
