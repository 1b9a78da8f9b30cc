"""Defines the states of a step and the transitions between them. It does not import torch.

The state says whether calls are checked. Whether the dispatch mode is on torch's stack is a separate matter, because
the mode can be pushed and popped only at safe points.
"""

from enum import Enum, auto


class StepState(Enum):
    """What is done with the calls of the current step."""

    # The step is not checked in full. It has windows, and its loss and gradients are checked for NaN.
    IDLE = auto()
    # All its calls go through the pipeline.
    CHECKING = auto()
    # The step has used up its budget without ending, as it can under gradient accumulation. It has windows.
    PAUSED = auto()
    # The program does work that is not to be checked, such as a server's warm-up. Graphs are still noted.
    SUSPENDED = auto()
    # The session is closed.
    STOPPED = auto()


class StepEvent(Enum):
    """Something that can change the state."""

    # At each boundary, the current step turns out to be selected or not.
    SELECT = auto()
    DESELECT = auto()
    # Another forward pass begins, and the step has no budget left for it.
    PAUSE = auto()
    # Other work begins: the optimizer, the next step, or the first forward pass with gradients.
    RESUME = auto()
    STOP = auto()


# An event that is not listed for a state leaves that state as it is.
TRANSITIONS = {
    (StepState.IDLE, StepEvent.SELECT): StepState.CHECKING,
    (StepState.IDLE, StepEvent.PAUSE): StepState.PAUSED,
    (StepState.IDLE, StepEvent.STOP): StepState.STOPPED,
    (StepState.CHECKING, StepEvent.DESELECT): StepState.IDLE,
    (StepState.CHECKING, StepEvent.PAUSE): StepState.PAUSED,
    (StepState.CHECKING, StepEvent.STOP): StepState.STOPPED,
    (StepState.PAUSED, StepEvent.RESUME): StepState.IDLE,
    (StepState.PAUSED, StepEvent.STOP): StepState.STOPPED,
}


class StepStateMachine:
    """Holds the current state, and changes it as `TRANSITIONS` says."""

    def __init__(self) -> None:
        self._state = StepState.IDLE
        # A signal handler or another thread can stop in the middle of a transition, which would then undo the stop.
        self._has_stopped = False
        # While this is above 0, it hides the step's own state, which events still change.
        self.suspensions = 0

    @property
    def state(self) -> StepState:
        """The current state."""
        return StepState.STOPPED if self._has_stopped else StepState.SUSPENDED if self.suspensions else self._state

    def fire(self, event: StepEvent) -> None:
        """Apply an event."""
        self._state = state = TRANSITIONS.get((self._state, event), self._state)
        if state is StepState.STOPPED:
            self._has_stopped = True
