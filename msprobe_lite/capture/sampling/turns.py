"""Schedules the checks that no window can hold, such as that of a whole compiled graph. It does not import torch."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from msprobe_lite.capture.windows.rotation import MAX_DEBT_SECONDS, Rotation

# What a turn is assumed to cost at least, also if the user's patterns leave its call out.
_MIN_SECONDS = 1e-3
# Work that has not run for this long, or for a whole period, does not lengthen the period.
_MIN_IDLE_SECONDS = 10.0
_MAX_VARIANTS = 4096


@dataclass(slots=True)
class _Turn:
    checked_at: float
    seen_at: float
    step: int
    checked_step: int = -1
    seconds: float = _MIN_SECONDS
    checks: int = 0
    # Its calls in this step, and in the last one in which it ran.
    calls: int = 0
    sites: int = 1
    # The calls that have been let pass since it became due, so that each turn meets another call site.
    passed: int = 0


class Turns:
    """Gives each piece of work a check when it first runs, and then again whenever the time budget has paid for all.

    Work is named by a family, such as one graph or one kernel, and by a variant, such as a class of shapes.

    Args:
        rotation: Holds the budget, which the windows share.
        clock: Returns the time in seconds.

    Example:
        if turns.is_due(graph, shapes, step):
            turns.take(graph, shapes, step)
            ...  # check it
            turns.add_seconds(graph, shapes, seconds)
    """

    def __init__(self, rotation: Rotation, clock: Callable[[], float] = time.perf_counter) -> None:
        self._rotation, self._clock = rotation, clock
        self._turns: dict[tuple[Hashable, Hashable], _Turn] = {}
        # The turn of each family that was taken last. A new variant waits for it while the budget is overdrawn.
        self._latest: dict[Hashable, _Turn] = {}
        # What it costs to check everything that still runs.
        self._round_seconds = 0.0

    def is_due(self, family: Hashable, variant: Hashable, step: int) -> bool:
        """Count a call, and return whether it should be checked. This runs for every call, so it is quick."""
        if (turn := self._turns.get((family, variant))) is None:
            turn = self._latest.get(family)
            if turn is None or (self._rotation.debt <= MAX_DEBT_SECONDS and len(self._turns) < _MAX_VARIANTS):
                return True
        turn.seen_at = now = self._clock()
        if turn.step != step:
            turn.step, turn.sites, turn.calls = step, max(turn.calls, 1), 0
        turn.calls += 1
        is_affordable = self._round_seconds <= self._rotation.allowance_share
        if not is_affordable and now - turn.checked_at < self._period:
            return False
        turn.passed += 1
        return turn.passed > turn.checks % turn.sites

    def was_taken_in(self, family: Hashable, variant: Hashable, step: int) -> bool:
        """Return whether the work has had a turn in this step."""
        return (turn := self._turns.get((family, variant))) is not None and turn.checked_step == step

    def take(self, family: Hashable, variant: Hashable, step: int) -> None:
        """Record that a check begins."""
        now = self._clock()
        if (turn := self._turns.get((family, variant))) is None:
            turn = self._latest.get(family) if len(self._turns) >= _MAX_VARIANTS else None
            turn = turn or self._turns.setdefault((family, variant), _Turn(now, now, step, calls=1))
        self._round_seconds = max(self._round_seconds, _MIN_SECONDS)
        turn.checked_at, turn.checked_step, turn.checks, turn.passed = now, step, turn.checks + 1, 0
        turn.seconds, self._latest[family] = _MIN_SECONDS, turn

    def add_seconds(self, family: Hashable, variant: Hashable, seconds: float) -> None:
        """Add to the cost of the check that was taken last, which sets how soon the next ones come."""
        turn, now = self._turns.get((family, variant)) or self._latest[family], self._clock()
        turn.seconds, turn.checked_at, turn.seen_at = turn.seconds + seconds, now, now
        since = now - max(self._period, _MIN_IDLE_SECONDS)
        self._round_seconds = sum(each.seconds for each in [*self._turns.values()] if each.seen_at >= since)

    @property
    def _period(self) -> float:
        return self._round_seconds / max(self._rotation.repayment_rate, 1e-12)
