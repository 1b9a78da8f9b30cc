"""Remembers which steps `sample="auto"` checks in full, and times the others. It does not import torch."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Hashable

# At most this many optimizers are told apart.
_MAX_ENDINGS = 8
# A request reaches all ranks within about this time.
_REQUEST_SECONDS = 1.0
# A full step after the first may spend the `overhead` of this many steps on signatures that were captured before.
_REPEAT_STEPS = 15
_MIN_REPEAT_SECONDS = 0.015


class StepScheduler:
    """Holds the steps that have been selected to be checked in full, and the time of an ordinary step.

    It also notices when steps differ in the optimizer that ends them, as the two halves of a GAN do.

    Args:
        overhead: The fraction of the training time that checking may add.
        clock: Returns the time in seconds.
    """

    def __init__(self, overhead: float, clock: Callable[[], float] = time.perf_counter) -> None:
        self._overhead, self._clock = overhead, clock
        self._step_began = clock()
        self._recent_seconds: deque[float] = deque(maxlen=15)
        # The median time of the recent steps that were not checked in full. It is 0 until there is one.
        self.step_seconds = 0.0
        # The last two, because an optimizer that steps right after another reopens the step that has just ended.
        self._selected: deque[int] = deque([0], maxlen=2)
        self._new_kind_step = self.requested_step = -1
        self._checked_endings: set[Hashable] = set()
        self._last_ending: Hashable = None
        self._endings_before_new_ones: set[Hashable] = set()
        self._new_ending_steps = 0

    def repeat_budget(self) -> float:
        """Return the seconds that a later full step may spend on signatures which have been captured before."""
        return max(_REPEAT_STEPS * self._overhead * self.step_seconds, _MIN_REPEAT_SECONDS)

    def restart_clock(self) -> None:
        """Leave the time since the last step out of the current one, because the program was idle."""
        self._step_began = self._clock()

    def end_step(self, was_checked: bool) -> None:
        """Time the step that has just ended, unless it was checked in full."""
        now = self._clock()
        seconds, self._step_began = now - self._step_began, now
        if not was_checked:
            self._recent_seconds.append(seconds)
            self.step_seconds = statistics.median(self._recent_seconds)

    def select(self, step: int, is_new_kind: bool = False) -> None:
        """Have a step checked in full."""
        if is_new_kind:
            self._new_kind_step = step
        if step not in self._selected:
            self._selected.append(step)

    def is_selected(self, step: int) -> bool:
        """Return whether the step is one of the last two that were selected. Step 0 is selected from the start."""
        return step in self._selected

    def request(self, step: int) -> None:
        """Set `requested_step` to a round number at or soon after `step`.

        The ranks receive a request at slightly different steps, and rounding up makes them check the same one.
        """
        step_seconds = self.step_seconds or _REQUEST_SECONDS
        steps_per_request = int(_REQUEST_SECONDS / max(step_seconds, 1e-3))
        power_of_two = 1 << max(steps_per_request.bit_length() - 1, 0)
        self.requested_step = step + -step % power_of_two

    def is_new_kind(self, step: int) -> bool:
        """Return whether the step was selected as a new kind or by request, so that every new signature is captured."""
        return step in (self._new_kind_step, self.requested_step)

    def expects_new_kind_after(self, ending: Hashable, was_checked: bool) -> bool:
        """Record which optimizer has ended a step, and return whether an unchecked one came next last time."""
        if was_checked and len(self._checked_endings) < _MAX_ENDINGS:
            self._checked_endings.add(ending)
        elif ending not in self._checked_endings and self._new_ending_steps < _MAX_ENDINGS:
            self._endings_before_new_ones.add(self._last_ending)
        self._last_ending = ending
        is_expected = ending in self._endings_before_new_ones
        self._endings_before_new_ones.discard(ending)
        self._new_ending_steps += is_expected
        return is_expected
