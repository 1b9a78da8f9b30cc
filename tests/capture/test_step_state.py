"""The states of a step and their transitions. Nothing here needs torch."""

import itertools
import sys

import pytest
from helpers.processes import run

from msprobe_lite.capture.step_state import StepEvent, StepState, StepStateMachine


def state_after(*events):
    machine = StepStateMachine()
    for event in events:
        machine.fire(event)
    return machine.state


def test_a_step_is_checked_from_its_selection_until_it_is_deselected():
    assert state_after() is StepState.IDLE
    assert state_after(StepEvent.SELECT) is StepState.CHECKING
    assert state_after(StepEvent.SELECT, StepEvent.RESUME) is StepState.CHECKING
    assert state_after(StepEvent.SELECT, StepEvent.DESELECT) is StepState.IDLE


def test_a_paused_step_must_be_resumed_before_it_can_be_selected_again():
    paused = (StepEvent.SELECT, StepEvent.PAUSE)
    assert state_after(*paused, StepEvent.DESELECT, StepEvent.SELECT) is StepState.PAUSED
    assert state_after(*paused, StepEvent.RESUME) is StepState.IDLE
    assert state_after(*paused, StepEvent.RESUME, StepEvent.SELECT) is StepState.CHECKING


def test_a_stop_is_final_whatever_comes_before_or_after():
    for first, second, later in itertools.product(StepEvent, repeat=3):
        assert state_after(first, second, StepEvent.STOP, later) is StepState.STOPPED


def test_a_stop_in_the_middle_of_a_transition_is_not_undone():
    machine = StepStateMachine()

    class Interrupted:
        """Equal to SELECT, but stops the machine while it is being looked up, as a signal handler could."""

        def __hash__(self):
            machine.fire(StepEvent.STOP)
            return hash(StepEvent.SELECT)

        def __eq__(self, other):
            return other is StepEvent.SELECT

    machine.fire(Interrupted())
    assert machine.state is StepState.STOPPED


@pytest.mark.e2e
def test_the_step_logic_can_be_imported_without_torch():
    done = run(sys.executable, "-c", "import sys; sys.modules['torch'] = None; import msprobe_lite.capture.step_policy")
    assert done.returncode == 0, done.stderr
