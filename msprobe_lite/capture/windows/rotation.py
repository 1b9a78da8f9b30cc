"""Moves the windows through the sections of a step, as fast as the time budget allows. It does not import torch."""

import time
from collections import deque
from collections.abc import Callable, Container, Hashable

from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.windows.window import Position, Window

# The rest of `overhead` pays for what every step has: the hooks, and the check of its gradients.
_SHARE_FOR_WINDOWS = 0.65
# While checks outside the windows have overdrawn the budget by more than this, an unusual shape waits.
MAX_DEBT_SECONDS = 2.0
# One window may use this share of what is left of the start-up allowance.
_ALLOWANCE_SHARE = 1 / 32
# The allowance is charged at least this much for a call, which limits the calls that the server has to check.
_MIN_ALLOWANCE_CALL_SECONDS = 1e-3
# Host time is mostly free while the device has work queued. This share is charged, since the queue gets shorter.
_HIDDEN_SHARE = 0.05
# What it costs to open a window, to count a module's start or end, and to let a call pass through the dispatch mode.
_OPENING_SECONDS = 100e-6
_BOUNDARY_SECONDS = 3e-6
_SEEN_CALL_SECONDS = 20e-6
# A window waits until it can afford this many calls, and this multiple of the cost of opening it.
_MIN_QUOTA = 4
_MIN_MULTIPLE_OF_FIXED_COST = 3
# Apart from the allowance, a window takes the host for at most this share of a step.
_MAX_SHARE_OF_STEP = 0.12
# The weight that earlier windows keep in a section's average costs.
_DECAY = 0.8
# Every so many windows of a section, one returns to a place where a call was wrong.
_REVISIT_PERIOD = 4
_MAX_REVISITS = 8
# A verdict arrives within about this many windows.
_REMEMBERED_WINDOWS = 32
_MAX_SECTIONS = 32
# After so many windows beyond its end, or such windows in so many steps, a section counts as having become shorter.
_MAX_MISSES, _MAX_STEPS_WITH_MISSES = 128, 3


class Section:
    """The progress of the windows through one section, their average costs, and the time saved up for the next."""

    def __init__(self, step: int, expected_calls: int) -> None:
        self.position = Position()
        self.balance = 0.0
        # In how many steps it has run, and the last of them.
        self.steps_run, self.last_step = 0, -1
        # The complete rotations, and the steps that the last one took.
        self.rotations = self.rotation_steps = 0
        self.rotation_began = step
        self._calls_in_rotation, self._calls_in_last_rotation = 0, expected_calls
        self._visits = 0
        # The step of each window in a row that lay beyond the end of the section.
        self._misses: list[int] = []
        # Set in every other rotation, so that a window does not always meet the same one of several forward passes.
        self._repeats_a_window = False
        # Decaying sums. They start as if one call had taken a millisecond.
        self._calls, self._charged_seconds, self._host_seconds = 1.0, 1e-3, 1e-3
        # What the last window cost apart from its captures: as charged, and in the host's time.
        self.fixed_seconds = self.fixed_host_seconds = 0.0
        self._recent: deque[tuple[Position, set[int]]] = deque(maxlen=_REMEMBERED_WINDOWS)
        self._revisits: deque[Position] = deque(maxlen=_MAX_REVISITS)
        self._revisited_signatures: set[int] = set()

    @property
    def weight(self) -> float:
        """Its claim on the budget. With time in proportion to their costs, all sections rotate equally fast."""
        return max(self._calls_in_rotation, self._calls_in_last_rotation, 1) * self.call_seconds

    @property
    def call_seconds(self) -> float:
        """What is charged for capturing one call, on average."""
        return self._charged_seconds / self._calls

    @property
    def call_host_seconds(self) -> float:
        """The host's time for capturing one call, on average."""
        return self._host_seconds / self._calls

    @property
    def min_balance(self) -> float:
        """The balance that the smallest worthwhile window needs."""
        return max(
            _MIN_MULTIPLE_OF_FIXED_COST * self.fixed_seconds, self.fixed_seconds + _MIN_QUOTA * self.call_seconds
        )

    def next_visit(self, suspects: Container[int]) -> Position:
        """Return the position of the next window, which now and then is one where a call was wrong."""
        if suspects:
            self._note_suspects(suspects)
        self._visits += 1
        if self._revisits and self._visits % _REVISIT_PERIOD == 0:
            self._revisits.rotate()
            return self._revisits[0]
        return self.position

    def advance(self, window: Window, step: int) -> None:
        """Move on past a window that has ended."""
        if window.position is not self.position:  # a return to a wrong call
            return
        if window.is_beyond_the_end:
            # Passes differ in length, as when only the last of several is followed by clipping. So it is tried again.
            self._misses.append(step)
            if len(self._misses) >= _MAX_MISSES or len(set(self._misses)) >= _MAX_STEPS_WITH_MISSES:
                self._begin_rotation(step)
            return
        self._misses.clear()
        assert window.start is not None
        self._calls_in_rotation += window.captured + 1
        position = window.next_position()
        if position and self._repeats_a_window:
            self._repeats_a_window = False
            return
        self._recent.append((Position(window.start, window.end, window.position.skip), window.signatures))
        if position:
            self.position = position
        else:
            self._begin_rotation(step)

    def add_costs(self, calls: int, charged_seconds: float, host_seconds: float) -> None:
        """Add the captures of one window to the averages."""
        if calls:
            self._calls = _DECAY * self._calls + calls
            self._charged_seconds = _DECAY * self._charged_seconds + charged_seconds
            self._host_seconds = _DECAY * self._host_seconds + host_seconds

    def add_device_seconds(self, seconds: float) -> None:
        """Add the device's time for a capture to the average. It is known only later."""
        self._charged_seconds += seconds

    def _begin_rotation(self, step: int) -> None:
        self.position, self._misses, self._repeats_a_window = Position(), [], self.rotations % 2 == 0
        self.rotations, self.rotation_steps, self.rotation_began = (
            self.rotations + 1,
            step - self.rotation_began,
            step,
        )
        self._calls_in_last_rotation = max(self._calls_in_rotation, self._calls_in_last_rotation * 3 // 4)
        self._calls_in_rotation = 0

    def _note_suspects(self, suspects: Container[int]) -> None:
        """Remember the recent windows that captured a signature which has just been found wrong."""
        new = {key for _, keys in self._recent for key in keys - self._revisited_signatures if key in suspects}
        self._revisits.extend(position for position, keys in self._recent if keys & new)
        self._revisited_signatures |= new


class Rotation:
    """Shares the time budget among the sections, and plans a window for each section that has saved enough.

    Time comes from two places. The sections earn `overhead` of the time that passes, and the start-up allowance pays
    for large windows while it lasts. Full steps after the first are paid by the allowance, and then become a debt.

    Args:
        options: Gives `overhead` and the allowance.
        clock: Returns the time in seconds.

    Example:
        window = rotation.plan("optimizer", step=5, step_seconds=0.2)
        if window is not None:
            ...  # open it, and pass its calls to `window.should_capture`
            rotation.finish(window, step=5)
    """

    def __init__(self, options: CaptureOptions, clock: Callable[[], float] = time.perf_counter) -> None:
        self._rate, self._clock = _SHARE_FOR_WINDOWS * options.overhead, clock
        self._paid_until = self._period_began = clock()
        # The host's time for the windows that have been planned since then, within about one step.
        self._planned_seconds = 0.0
        self.allowance, self.debt = options.allowance_seconds, 0.0
        self._sections: dict[Hashable, Section] = {}
        # The section of each window that has not ended, and whether the allowance pays for it.
        self._payers: dict[Window, tuple[Section, bool]] = {}

    @property
    def allowance_share(self) -> float:
        """The seconds of the allowance that one window or one step may use now."""
        return self.allowance * _ALLOWANCE_SHARE

    @property
    def repayment_rate(self) -> float:
        """The seconds of debt that one second of training pays off."""
        return self._rate / 2

    def plan(
        self,
        key: Hashable,
        step: int,
        step_seconds: float,
        suspects: Container[int] = (),
        *,
        expects_backward: bool = False,
        expected_calls: int = 0,
        may_use_allowance: bool = True,
    ) -> Window | None:
        """Return the window for a section that starts now, or None if it cannot afford one.

        Args:
            key: Identifies the section.
            step: The number of steps that have ended.
            step_seconds: The time of an ordinary step.
            suspects: The keys of the signatures that the server has found wrong.
            expects_backward: The section's calls may make autograd nodes.
            expected_calls: About how many calls it has. This counts only until it has been covered once.
            may_use_allowance: The server can take a large window.
        """
        section = self._section(key, step, expected_calls)
        max_host_seconds = _MAX_SHARE_OF_STEP * step_seconds
        self._pay_sections(max_host_seconds)
        if self._paid_until - self._period_began >= 0.9 * step_seconds:
            self._period_began, self._planned_seconds = self._paid_until, 0.0
        quota = 0.0
        # After a pause, every section has saved up. They must not all spend it in one step.
        if section.balance >= section.min_balance and self._planned_seconds <= max_host_seconds / 2:
            max_host_seconds = max(max_host_seconds, 2 * section.fixed_host_seconds)
            affordable = (section.balance - section.fixed_seconds) / section.call_seconds
            quota = max(min(affordable, max_host_seconds / section.call_host_seconds), _MIN_QUOTA)
        call_seconds = max(section.call_host_seconds, _MIN_ALLOWANCE_CALL_SECONDS)
        allowance_quota = may_use_allowance * (self.allowance_share - section.fixed_host_seconds) / call_seconds
        if max(quota, allowance_quota) < _MIN_QUOTA:
            return None
        position, is_from_allowance = section.next_visit(suspects), allowance_quota > quota
        if is_from_allowance:
            window = Window(position, int(allowance_quota), expects_backward=expects_backward)
        else:
            window = Window(position, int(quota), expects_backward=expects_backward, max_seconds=max_host_seconds)
            self._planned_seconds += quota * section.call_host_seconds
        self._payers[window] = section, is_from_allowance
        return window

    def finish(self, window: Window, step: int) -> None:
        """Charge a window that has ended, and move its section on."""
        if (payer := self._payers.pop(window, None)) is None:  # another thread has closed the session
            return
        section, is_from_allowance = payer
        counted = _OPENING_SECONDS + window.boundary * _BOUNDARY_SECONDS + window.seen * _SEEN_CALL_SECONDS
        fixed = counted + window.other_seconds
        hidden = window.hidden_seconds / window.host_seconds if window.host_seconds else 0.0
        factor = 1 - hidden * (1 - _HIDDEN_SHARE)
        section.fixed_seconds, section.fixed_host_seconds = factor * fixed, fixed
        section.add_costs(window.captured, factor * window.host_seconds, window.host_seconds)
        section.advance(window, step)
        if is_from_allowance:
            self.charge(fixed + max(window.host_seconds, window.captured * _MIN_ALLOWANCE_CALL_SECONDS))
        else:
            section.balance -= factor * (fixed + window.host_seconds)

    def cancel(self, window: Window) -> None:
        """Forget a window that could not be completed. The next one lies at the same position."""
        self._payers.pop(window, None)

    def device_charger(self, window: Window) -> Callable[[float], None]:
        """Return a function that charges the device's time for the window's captures. It stays valid after `finish`."""
        section, is_from_allowance = self._payers[window]

        def charge(seconds: float) -> None:
            section.add_device_seconds(seconds)
            if not is_from_allowance:
                section.balance -= seconds

        return charge

    def charge(self, seconds: float) -> None:
        """Take time from the allowance, and add what that lacks to the debt."""
        paid = min(seconds, self.allowance)
        self.allowance, self.debt = self.allowance - paid, self.debt + seconds - paid

    def progress(self, step: int) -> tuple[int, int]:
        """Return how often every regular section has been covered, and the most steps that a latest rotation took.

        A section is regular if it runs at least half as often as the most frequent one. The rotation in
        progress counts if it has taken longer than the last complete one.
        """
        sections = list(self._sections.values())
        most = max((section.steps_run for section in sections), default=0)
        regular = [section for section in sections if 2 * section.steps_run >= most]
        rotations = min((section.rotations for section in regular), default=0)
        steps = (max(section.rotation_steps, step - section.rotation_began, 1) for section in regular)
        return rotations, max(steps) if rotations else 0

    def _section(self, key: Hashable, step: int, expected_calls: int = 0) -> Section:
        if (section := self._sections.get(key)) is None:
            if len(self._sections) >= _MAX_SECTIONS:
                del self._sections[min(self._sections, key=lambda each: self._sections[each].last_step)]
            section = self._sections[key] = Section(step, expected_calls)
        if section.last_step != step:
            section.steps_run, section.last_step = section.steps_run + 1, step
        return section

    def _pay_sections(self, max_balance: float) -> None:
        """Share the time earned since the last call. Half of it pays off any debt, so that the windows never stop."""
        now = self._clock()
        earned = self._rate * (now - self._paid_until)
        repaid = min(self.debt, self.repayment_rate * (now - self._paid_until))
        self._paid_until, self.debt = now, self.debt - repaid
        # The limit keeps a pause in the program from becoming a slow step, and stops paying sections that have ended.
        limits = {section: max(max_balance, 2 * section.min_balance) for section in self._sections.values()}
        weights = {section: section.weight for section, limit in limits.items() if section.balance < limit}
        per_weight = (earned - repaid) / (sum(weights.values()) or 1)
        for section, weight in weights.items():
            section.balance = min(section.balance + per_weight * weight, limits[section])
