"""Chooses which calls of a checked step are captured. It does not import torch.

A call site is the n-th call of a signature in its step.
"""

import heapq
import math
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from enum import Enum, auto

from msprobe_lite.capture.options import CaptureOptions

# What a call costs that is only counted and screened.
_UNSAMPLED_CALL_SECONDS = 30e-6
# After this long, the further forward passes of a step are left to the windows.
_PAUSE_SECONDS = 0.25
# The most calls that one step captures of signatures which have been captured before.
_MAX_REPEATS = 8192
# The call site of a call in a window, which does not know how many calls came before it.
UNKNOWN_SITE = -1
# What a record costs beside its tensors.
FRAME_BYTES = 1 << 10
# Further shapes in one bucket count as call sites of the last of these.
_MAX_BUCKET_SHAPES = 4
_MAX_BUCKETS = 20_000
# Shared by all the buckets beyond the limit.
_OVERFLOW_BUCKET = 0
_MAX_SITES = 1 << 13
# This many call sites of a wrong signature come before all others.
_SUSPECT_SITES = 4
# A first capture also loads kernels and fills caches, so the second is assumed to cost no more than this.
_SECOND_CAPTURE_SECONDS = 1.5e-3


class MissReason(Enum):
    """Why a signature that should have been captured was not."""

    # The server had no room.
    SERVER = auto()
    # The step had no bytes left.
    BYTES = auto()


@dataclass(eq=False, slots=True)
class SignatureStats:
    """What the sampler knows about one signature, and what it plans for it."""

    key: int
    op: str
    # Of a matmul in the forward pass. Otherwise 0.
    multiplications: int = 0
    # False for a signature that is captured only once, because it is slow or too large.
    may_repeat: bool = True
    too_large: bool = False
    # Its calls are known to need no slicing.
    fits_whole: bool = False
    # The NaN monitor has found a NaN or an infinity in one of its calls.
    had_nonfinite: bool = False
    was_rerun: bool = False
    # It is a wrapper, and the calls inside its last captured call were all seen.
    was_checked_inside: bool = False
    # This means nothing once the signature has been captured.
    missed: MissReason | None = None
    # Its calls in this step, and the most in any earlier step.
    calls: int = 0
    sites: int = 0
    captures: int = 0
    # Captures that show little, such as those before the optimizer had any state.
    early_captures: int = 0
    # One bit for each call site that has been captured.
    checked_sites: int = 0
    planned_sites: set[int] = field(default_factory=set)
    # The planned site that is captured even if the step has run out of time.
    priority_site: int | None = None
    # The site to capture at the next chance, whatever time it costs.
    forced_site: int | None = None
    # What the last capture cost.
    seconds: float = 0.0
    nbytes: int = 0

    def awaits_rerun(self, suspects: Container[int]) -> bool:
        """Return whether the server has found it wrong, and the device has not been asked to repeat it yet."""
        return self.key in suspects and not self.was_rerun


class Sampler:
    """Captures each signature once, and then its call sites in turn, within the time and the bytes of each step."""

    def __init__(self, options: CaptureOptions) -> None:
        self._options = options
        self._buckets: dict[int, list[SignatureStats]] = {}
        self._signatures: list[SignatureStats] = []
        self._captured_operators: set[str] = set()
        # The last step that was checked in full, and how many have been.
        self.step, self.full_steps = -1, 0
        # The same for the steps in which only windows were checked.
        self._window_step, self.window_steps = -1, 0
        self._total_bytes = self._total_captures = 0
        # The rest is about that step.
        self.calls, self.seconds = 0, 0.0
        self._repeat_budget = self._seconds_on_repeats = 0.0
        self._bytes = self._bytes_on_repeats = self._repeats = self._calls_at_reset = 0
        self.saw_backward = False
        # Whether new signatures are captured however long that takes.
        self.captures_all_new = False
        # Whether a signature was missed, for which a further step should be checked.
        self.has_missed = False

    @property
    def is_budget_spent(self) -> bool:
        """Whether the step has used up the time or the bytes for signatures that have been captured before."""
        is_over_time = self.seconds + self.calls * _UNSAMPLED_CALL_SECONDS >= min(self._repeat_budget, _PAUSE_SECONDS)
        return not self._options.sample_all and (is_over_time or not self._has_room_for_repeat(2 * FRAME_BYTES))

    @property
    def has_time_left(self) -> bool:
        """Whether all the checks of the step have taken less time than it may spend on known signatures."""
        return self.seconds < self._repeat_budget

    @property
    def is_over_call_limit(self) -> bool:
        """Whether the step has had so many calls that it may never end."""
        return self.calls - self._calls_at_reset >= self._options.max_step_calls and not self._options.sample_all

    @property
    def mean_call_bytes(self) -> int:
        """The average size of the calls that have been captured."""
        return self._total_bytes // max(self._total_captures, 1)

    def capture_all_new(self) -> None:
        """Capture every new signature in the rest of the step, however long that takes."""
        self.captures_all_new = True
        self.reset_call_limit()

    def count_window_step(self, step: int) -> None:
        """Note that a window of this step has seen a call."""
        if step not in (self.step, self._window_step):
            self._window_step, self.window_steps = step, self.window_steps + 1
            self._bytes, self.captures_all_new = 0, False

    def steps_before(self, step: int) -> tuple[int, int]:
        """Return how many steps before this one were checked in full, and how many only in windows."""
        return self.full_steps - (self.step >= step), self.window_steps - (self._window_step >= step)

    def reset_call_limit(self) -> None:
        """Count towards the limit from 0 again, so that the next part of the step is checked too."""
        self._calls_at_reset = self.calls

    def stats_for(self, bucket: int, key: int, new: Callable[[], SignatureStats]) -> SignatureStats:
        """Return a signature's own record, made with `new` if needed, or a similar one's if its bucket is full."""
        if len(self._buckets) >= _MAX_BUCKETS and bucket not in self._buckets:
            bucket = _OVERFLOW_BUCKET
        shapes = self._buckets.setdefault(bucket, [])
        known = next((signature for signature in shapes if signature.key == key), None)
        if known is None and len(shapes) < _MAX_BUCKET_SHAPES:
            shapes.append(new())
            self._signatures.append(shapes[-1])
        return known or shapes[-1]

    def begin_step(
        self,
        step: int,
        repeat_budget: float,
        suspects: Container[int],
        *,
        is_new_kind: bool = False,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        """Reset the budget, and plan the call sites to capture from the calls of the last checked step.

        Args:
            step: The number of steps that have ended.
            repeat_budget: The seconds that may go to signatures which have been captured before.
            suspects: The keys of the signatures that the server has found wrong.
            is_new_kind: The step may do other work than any checked before, so all new signatures are captured.
            rank: The rank of this process. Each rank starts at another call site.
            world_size: The number of ranks.
        """
        self.step, self.full_steps = step, self.full_steps + 1
        self.window_steps -= self._window_step == step
        self.captures_all_new = is_new_kind or self.full_steps == 1
        self._repeat_budget, self._seconds_on_repeats = repeat_budget, 0.0
        self._bytes = self._bytes_on_repeats = self._repeats = self.calls = self._calls_at_reset = 0
        self.seconds, self.saw_backward, self.has_missed = 0.0, False, False
        repeatable = [each for each in self._signatures if each.calls and each.may_repeat and each.captures]
        for signature in self._signatures:
            signature.sites, signature.calls = _site_count(signature), 0
            signature.planned_sites, signature.priority_site = set(), None
        self._plan(repeatable, suspects, rank, world_size)

    def end_step(self) -> None:
        """Forget how far the step has got. Its costs stay readable until the next `begin_step`."""
        self.reset_call_limit()
        self.saw_backward = False

    def count_call(self, phase: str) -> None:
        """Count a call of the step, captured or not."""
        self.calls += 1
        if phase == "backward":
            self.saw_backward = True

    def should_capture(
        self, signature: SignatureStats, site: int, suspects: Container[int], is_new_shape: bool = False
    ) -> bool:
        """Return whether to capture a call of a full step. This runs for every call, so the usual answer comes early.

        `is_new_shape` says that no call has had these very shapes, although they may share the record of similar ones.
        """
        if self._options.sample_all:
            return True
        is_first_step, is_forced = self.full_steps == 1, site == signature.forced_site
        awaits_rerun = bool(suspects) and signature.awaits_rerun(suspects)
        is_new_shape = (
            is_new_shape and self.captures_all_new and signature.may_repeat and self._options.repeat_bytes > 0
        )
        if signature.captures and not (
            is_first_step or signature.planned_sites or awaits_rerun or is_forced or is_new_shape
        ):
            return False
        cannot_wait = signature.missed is not None or signature.op not in self._captured_operators
        has_time = self.captures_all_new or cannot_wait or self.seconds < 2 * self._repeat_budget
        if self._bytes + self._options.slice_bytes > self._options.step_bytes:
            if has_time:
                self.note_missed(signature, MissReason.BYTES)
            return False
        if is_forced or (awaits_rerun and signature.may_repeat):
            return True
        if not signature.captures:
            return has_time
        if is_new_shape:
            return self._repeats < 2 * _MAX_REPEATS
        if is_first_step:  # nothing is planned yet
            return signature.may_repeat and self._has_room_for_repeat(signature.nbytes)
        is_in_budget = self._seconds_on_repeats < self._repeat_budget
        return site in signature.planned_sites and (is_in_budget or site == signature.priority_site)

    def fits_window(self, signature: SignatureStats) -> bool:
        """Return whether a window may capture a call of this signature."""
        return (signature.may_repeat or not signature.captures) and self.bytes_left() >= self._options.call_bytes

    def charge(self, signature: SignatureStats, site: int, seconds: float, nbytes: int) -> None:
        """Record that a call was captured, and what that cost."""
        nbytes += FRAME_BYTES
        if signature.captures:
            self._seconds_on_repeats += seconds
            self._bytes_on_repeats += nbytes
            self._repeats += 1
        self.seconds += seconds
        self._bytes += nbytes
        self._total_bytes, self._total_captures = self._total_bytes + nbytes, self._total_captures + 1
        signature.seconds = seconds if signature.captures else min(seconds, _SECOND_CAPTURE_SECONDS)
        signature.nbytes = nbytes
        signature.captures += 1
        self._captured_operators.add(signature.op)
        if site != UNKNOWN_SITE:
            signature.checked_sites |= 1 << site % _MAX_SITES
        if site == signature.forced_site:
            signature.forced_site = None

    def add_seconds(self, seconds: float) -> None:
        """Add time to the step's cost that `charge` has not counted."""
        self.seconds += seconds

    def bytes_left(self) -> int:
        """Return how many more bytes the step may send."""
        return self._options.step_bytes - self._bytes

    def note_missed(self, signature: SignatureStats, reason: MissReason) -> None:
        """Record that a call could not be captured. This matters only if its signature has never been."""
        if not signature.captures:
            signature.missed, self.has_missed = reason, True

    def missed_operators(self, reason: MissReason) -> set[str]:
        """Return the operators with a signature that has never been captured, for this reason."""
        return {each.op for each in self._signatures if each.missed is reason and not each.captures}

    def coverage(self) -> tuple[int, int, int, int]:
        """Return the numbers of signatures checked and seen, then of call sites checked and seen."""
        seen = [signature for signature in self._signatures if signature.sites or signature.calls or signature.captures]
        checked = [signature for signature in seen if signature.captures and not signature.too_large]
        checked_sites = sum(signature.checked_sites.bit_count() for signature in checked)
        return len(checked), len(seen), checked_sites, sum(map(_site_count, seen))

    def _plan(self, signatures: list[SignatureStats], suspects: Container[int], rank: int, world_size: int) -> None:
        """Fill `planned_sites` in order of priority, until the time or the bytes are used up."""
        seconds, nbytes = self._repeat_budget, self._options.repeat_bytes
        largest_matmul = max((signature.multiplications for signature in signatures), default=0)

        def priority_of(signature: SignatureStats) -> float:
            """Return a number that is lower for what comes first, and negative for what must not be left out."""
            planned = len(signature.planned_sites)
            if signature.key in suspects and planned < _SUSPECT_SITES:
                return -2 + planned / _SUSPECT_SITES
            if signature.multiplications == largest_matmul > 0 and not planned:
                return -1
            # A signature with many sites comes more often, but not so often that it crowds out the rest.
            return (signature.captures - signature.early_captures + planned) / math.sqrt(signature.sites)

        queue = [(priority_of(signature), index) for index, signature in enumerate(signatures)]
        heapq.heapify(queue)
        while queue and (seconds > 0 or queue[0][0] < 0):
            priority, index = heapq.heappop(queue)
            signature = signatures[index]
            if signature.nbytes > nbytes:
                continue
            seconds, nbytes = seconds - signature.seconds, nbytes - signature.nbytes
            first_site = rank * max(1, signature.sites // world_size)
            site = (first_site + signature.captures + len(signature.planned_sites)) % signature.sites
            signature.planned_sites.add(site)
            if priority < 0 and signature.priority_site is None:
                signature.priority_site = site
            if len(signature.planned_sites) < signature.sites:
                heapq.heappush(queue, (priority_of(signature), index))

    def _has_room_for_repeat(self, nbytes: int) -> bool:
        bytes_left = self._options.repeat_bytes - self._bytes_on_repeats
        return self._seconds_on_repeats < self._repeat_budget and nbytes < bytes_left and self._repeats < _MAX_REPEATS


def _site_count(signature: SignatureStats) -> int:
    return max(signature.sites, min(signature.calls, _MAX_SITES))
