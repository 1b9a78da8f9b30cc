"""Which steps `auto` checks: as many as the user's share of the time pays for."""

import statistics
import time
from collections import deque
from collections.abc import Hashable

# Ranks do not talk to each other. Each period divides the next, so those that measure otherwise still check together.
_PERIODS = (1, 2, 10, 50, *(100 << doublings for doublings in range(40)))
# By this step the optimizer has state, step 0 has been sent, and there are ordinary steps to measure against.
_OFFSET = 10
# So many further steps may be checked for being of a new kind.
_MOST_KINDS = 8
_LONGEST_ROUND = 7
_ASKED_SECONDS = 1.0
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
        self._period, self._due_at, self._turns = 1, 0, 0
        self._new_kind_at = self.asked_step = -1
        # By what ends a step, or by a model and its grad mode. Those that no checked step has had are new.
        self._checked_kinds: set[Hashable] = set()
        self._endings: set[Hashable] = set()
        self._last_ending: Hashable = None
        self._before_new_kinds: set[Hashable] = set()
        self._granted = 0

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
        if (step - _OFFSET) % self._period == 0 and step > self._due_at:
            # Where steps of several kinds take turns, an even period would always meet the same one.
            self._turns += 1
            self._due_at = step + (self._turns % _LONGEST_ROUND if len(self._endings) > 1 else 0)
        return step == self._due_at

    def ends_before_a_new_kind(self, ending: Hashable, was_checked: bool) -> bool:
        """Whether, last time, a step that ended so was followed by one of a kind that has never been checked."""
        if len(self._endings) < _MOST_KINDS:
            self._endings.add(ending)
        if self.is_unchecked(ending, was_checked):
            self._before_new_kinds.add(self._last_ending)
        self._last_ending = ending
        wanted = ending in self._before_new_kinds
        self._before_new_kinds.discard(ending)
        return wanted

    def is_unchecked(self, kind: Hashable, is_checked_now: bool) -> bool:
        if is_checked_now and len(self._checked_kinds) < 4 * _MOST_KINDS:
            self._checked_kinds.add(kind)
        return not is_checked_now and kind not in self._checked_kinds and self._granted < _MOST_KINDS

    def was_never_checked(self, kind: Hashable) -> bool:
        return kind not in self._checked_kinds

    def ask(self, step: int) -> None:
        """The ranks hear of it at slightly other times, so each goes on to a round step that is a little ahead."""
        ordinary = statistics.median(self._ordinary) if self._ordinary else _ASKED_SECONDS
        round_steps = 1 << int(_ASKED_SECONDS / max(ordinary, 1e-3)).bit_length() >> 1 or 1
        self.asked_step = step + -step % round_steps

    def is_new_kind(self, step: int) -> bool:
        return step in (self._new_kind_at, self.asked_step)

    def check(self, step: int, is_new_kind: bool = False) -> None:
        if is_new_kind:
            self._new_kind_at, self._granted = step, self._granted + 1
        if step not in self._checked:
            self._checked.append(step)

    def checks(self, step: int) -> bool:
        return step in self._checked
