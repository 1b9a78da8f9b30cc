"""Which steps `auto` checks: as many as the user's share of the time pays for."""

import statistics
import time
from collections import deque

# Ranks do not talk to each other. Each period divides the next, so those that measure otherwise still check together.
_PERIODS = (1, 2, 10, 50, *(100 << doublings for doublings in range(40)))
# By this step the optimizer has state, step 0 has been sent, and there are ordinary steps to measure against.
_OFFSET = 10
# The rest pays for what every step has: the hooks, and the check of its gradients.
_SHARE_FOR_CHECKS = 0.75
# What a checked step may spend on taking calls again: the overhead of so many steps, and at least these seconds.
_REPEAT_STEPS, _LEAST_SECONDS, _UNMEASURED_SECONDS = 15, 0.015, 0.25


class Schedule:
    def __init__(self, overhead: float) -> None:
        self._overhead = overhead
        self._began_at = time.perf_counter()
        self._ordinary: deque[float] = deque(maxlen=15)
        # The last checked step's time and the next one's, into which its work on the device may reach.
        self._last_checked: list[float] = []
        self._most_cost = 0.0
        # Two, because a chained optimizer reopens the step that has just ended.
        self._checked: deque[int] = deque([0], maxlen=2)
        self._period = 1

    def allowance(self) -> float:
        if not self._ordinary:
            return _UNMEASURED_SECONDS
        return max(_REPEAT_STEPS * self._overhead * statistics.median(self._ordinary), _LEAST_SECONDS)

    def end_step(self, most_cost: float | None) -> None:
        """`most_cost` is None for an unwatched step. It keeps a pause of the user's from being taken for our cost."""
        now = time.perf_counter()
        seconds, self._began_at = now - self._began_at, now
        if most_cost is not None:
            self._last_checked, self._most_cost = [seconds], most_cost
            return
        self._ordinary.append(seconds)
        if len(self._last_checked) == 1:
            self._last_checked.append(seconds)

    def is_due(self, step: int) -> bool:
        if step <= _OFFSET or not self._ordinary:
            return step == _OFFSET
        # A long period is worked out anew on every tenth step only.
        if self._last_checked and (step - _OFFSET) % min(self._period, 10) == 0:
            ordinary = statistics.median(self._ordinary)
            cost = min(sum(max(0.0, seconds - ordinary) for seconds in self._last_checked), self._most_cost)
            each_step = _SHARE_FOR_CHECKS * self._overhead * ordinary
            self._period = next((period for period in _PERIODS if period * each_step >= cost), _PERIODS[-1])
        return (step - _OFFSET) % self._period == 0

    def check(self, step: int) -> None:
        if step not in self._checked:
            self._checked.append(step)

    def checks(self, step: int) -> bool:
        return step in self._checked
