"""Which calls of a checked step are taken. A call site is the n-th call of a signature in its step."""

import heapq
import math
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from enum import Enum

from msprobe_lite.capture.ranks import current_rank, world_size
from msprobe_lite.capture.selection import Selection

# The share of a step's bytes that may go to signatures which have been checked before.
REPEAT_SHARE = 1 / 16
# Ends the watch in a program where nothing else does.
STEP_CALLS = 200_000
# What a call costs that is only counted and screened, and what a frame costs beside its tensors.
_PASSING_SECONDS = 30e-6
FRAME_BYTES = 1 << 10
# Further shapes in one bucket count as call sites of the last of these.
_SHAPES_IN_A_BUCKET = 4
_MOST_BUCKETS = 20_000
_MOST_SITES = 1 << 12
_SITES_OF_A_SUSPECT = 4
# A first visit also loads kernels and fills caches, so it says little of what the next will cost.
_SECOND_VISIT_SECONDS = 1.5e-3


class Miss(Enum):
    SERVER = "the server had no room"
    BYTES = "the step had no bytes left"


@dataclass(eq=False, slots=True)
class Signature:
    key: int
    op: str
    # The multiplications of a matrix product in the forward pass.
    work: int = 0
    # False for what is checked once alone, being slow or too large.
    rotates: bool = True
    too_large: bool = False
    # Whether the whole call is known to need no cutting.
    small: bool = False
    # Whether a screen has found a NaN or an infinity in it.
    tripped: bool = False
    # Why it was not taken when it was due. This means nothing once it has been visited.
    missed: Miss | None = None
    # Its calls in this step, and the most in any.
    calls: int = 0
    sites: int = 0
    visits: int = 0
    # Visits that count for little, as those before an optimizer had any state.
    early_visits: int = 0
    # A bit for each site that has been checked.
    covered: int = 0
    wanted: set[int] = field(default_factory=set)
    # Among them, one that is taken even if the step has run out of time.
    first_wanted: int | None = None
    # The site to take in the next checked step, whatever it costs.
    urgent: int | None = None
    # What the last visit cost.
    seconds: float = 0.0
    nbytes: int = 0


class Sampler:
    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._buckets: dict[int, list[Signature]] = {}
        self._signatures: list[Signature] = []
        self._steps_begun = 0
        self._allowance = self._on_repeats = 0.0
        self._bytes = self._bytes_on_repeats = self._calls_before = 0
        self.calls, self.seconds = 0, 0.0
        self.saw_backward = self.takes_all_new = False
        # Whether the last watched step missed a signature, for which a further step should be watched.
        self.has_missed = False

    def signature_in(self, bucket: int, key: int, new: Callable[[], Signature]) -> Signature:
        shapes = self._buckets.setdefault(bucket if len(self._buckets) < _MOST_BUCKETS else self._nearest(bucket), [])
        known = next((signature for signature in shapes if signature.key == key), None)
        if known is None and len(shapes) < _SHAPES_IN_A_BUCKET:
            shapes.append(new())
            self._signatures.append(shapes[-1])
        return known or shapes[-1]

    def _nearest(self, bucket: int) -> int:
        return bucket if bucket in self._buckets else 0

    def begin_step(self, allowance: float, suspects: Container[int], is_new_kind: bool) -> None:
        """`allowance` is the time that this step may spend on signatures which have been checked before."""
        self._steps_begun += 1
        self.takes_all_new = is_new_kind or self._steps_begun == 1
        self._allowance, self._on_repeats = allowance, 0.0
        self._bytes = self._bytes_on_repeats = self.calls = self._calls_before = 0
        self.seconds, self.saw_backward, self.has_missed = 0.0, False, False
        present = [signature for signature in self._signatures if signature.calls]
        for signature in self._signatures:
            signature.sites, signature.calls = max(signature.sites, min(signature.calls, _MOST_SITES)), 0
            signature.wanted, signature.first_wanted = set(), None
        self._plan([signature for signature in present if signature.rotates and signature.visits], suspects)

    def _plan(self, signatures: list[Signature], suspects: Container[int]) -> None:
        seconds, room = self._allowance, REPEAT_SHARE * self._selection.step_bytes
        heaviest = max((signature.work for signature in signatures), default=0)
        rank, ranks = current_rank(), world_size()

        def turn(signature: Signature) -> float:
            """Lowest first. A signature with many sites comes more often, but not so often as to crowd out the rest."""
            planned = len(signature.wanted)
            if signature.key in suspects and planned < _SITES_OF_A_SUSPECT:
                return -2 + planned / _SITES_OF_A_SUSPECT
            if signature.work == heaviest > 0 and not planned:
                return -1
            return (signature.visits - signature.early_visits + planned) / math.sqrt(signature.sites)

        waiting = [(turn(signature), number) for number, signature in enumerate(signatures)]
        heapq.heapify(waiting)
        while waiting and (seconds > 0 or waiting[0][0] < 0):
            priority, number = heapq.heappop(waiting)
            signature = signatures[number]
            if signature.nbytes > room:
                continue
            seconds, room = seconds - signature.seconds, room - signature.nbytes
            start = rank * max(1, signature.sites // ranks)
            signature.wanted.add(site := (start + signature.visits + len(signature.wanted)) % signature.sites)
            if priority < 0 and signature.first_wanted is None:
                signature.first_wanted = site
            if len(signature.wanted) < signature.sites:
                heapq.heappush(waiting, (turn(signature), number))

    def takes(self, signature: Signature, site: int, is_suspect: bool) -> bool:
        if self._selection.everything:
            return True
        if (
            signature.visits
            and self._steps_begun > 1
            and not (signature.wanted or is_suspect or site == signature.urgent)
        ):
            return False
        is_due = self.takes_all_new or signature.missed is not None or self.seconds < 2 * self._allowance
        if self._bytes + self._selection.piece_bytes > self._selection.step_bytes:
            if is_due:
                self.miss(signature, Miss.BYTES)
            return False
        if site == signature.urgent or (is_suspect and signature.rotates):
            return True
        if not signature.visits:
            return is_due
        if self._steps_begun > 1:
            return site in signature.wanted and (self._on_repeats < self._allowance or site == signature.first_wanted)
        return signature.rotates and not self._repeats_are_spent(signature.nbytes)

    def miss(self, signature: Signature, cause: Miss) -> None:
        if not signature.visits:
            signature.missed, self.has_missed = cause, True

    def missed_operators(self, cause: Miss) -> set[str]:
        return {each.op for each in self._signatures if each.missed is cause and not each.visits}

    def room(self) -> int:
        return self._selection.step_bytes - self._bytes

    def charge(self, signature: Signature, site: int, seconds: float, nbytes: int) -> None:
        nbytes += FRAME_BYTES
        if signature.visits:
            self._on_repeats += seconds
            self._bytes_on_repeats += nbytes
        self.seconds += seconds
        self._bytes += nbytes
        signature.seconds = seconds if signature.visits else min(seconds, _SECOND_VISIT_SECONDS)
        signature.nbytes = nbytes
        signature.visits += 1
        signature.covered |= 1 << site % _MOST_SITES
        if site == signature.urgent:
            signature.urgent = None

    def _repeats_are_spent(self, more: int = 2 * FRAME_BYTES) -> bool:
        room = REPEAT_SHARE * self._selection.step_bytes - self._bytes_on_repeats
        return self._on_repeats >= self._allowance or more >= room

    @property
    def spent(self) -> bool:
        over_time = self.seconds + self.calls * _PASSING_SECONDS >= self._allowance
        return not self._selection.everything and (over_time or self._repeats_are_spent())

    @property
    def overdue(self) -> bool:
        return self.calls - self._calls_before >= STEP_CALLS and not self._selection.everything

    def renew(self) -> None:
        """A new part of the step is watched even when the rest has used up its share."""
        self._calls_before = self.calls

    def coverage(self) -> tuple[int, int, int, int]:
        """Signatures checked and seen, then call sites checked and seen."""
        seen = [signature for signature in self._signatures if signature.sites or signature.calls]
        checked = [signature for signature in seen if signature.visits and not signature.too_large]
        sites = sum(max(signature.sites, min(signature.calls, _MOST_SITES)) for signature in seen)
        return len(checked), len(seen), sum(signature.covered.bit_count() for signature in checked), sites
