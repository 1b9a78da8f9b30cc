"""Defines `Window`, the calls of a section that are checked in one visit. It does not import torch.

A section is a stretch of a step, such as a model's forward pass or an optimizer's step. Its boundaries are numbered:
0 is its start, and each start or end of a module after that is the next one.
"""

import math
import sys
from typing import NamedTuple

# The `end` of a window that reaches to the end of its section.
SECTION_END = sys.maxsize
# A forward call has about two calls in the backward pass.
_CALLS_PER_FORWARD_CALL = 3
# A window closes once it has seen this many calls for each that it may capture, as it can under `include`.
_MAX_SEEN_PER_CAPTURE = 30


class Position(NamedTuple):
    """Where in its section a window lies."""

    start: int = 0
    # None: the window closes at the first boundary at which it has captured enough.
    end: int | None = None
    # How many calls between these boundaries, forward and then backward, earlier windows have captured.
    skip: int = 0


class Window:
    """Counts the boundaries and calls of one visit to a section, and chooses the calls to capture.

    Args:
        position: Where it lies.
        quota: How many calls it should capture. It may capture half as many again, to finish a module.
        expects_backward: Its calls make autograd nodes, whose backward calls belong to it too.
        max_seconds: It captures no more once it may have delayed the step by this much.
    """

    def __init__(
        self, position: Position, quota: int, *, expects_backward: bool = False, max_seconds: float = math.inf
    ) -> None:
        self._max_seconds = max_seconds
        self.position, self.quota, self.expects_backward = position, quota, expects_backward
        self.boundary = 0
        # The boundaries at which it has opened and closed.
        self.start: int | None = None
        self.end: int | None = None
        # Every call under the dispatch mode, those that could be captured, and those that were.
        self.seen = self.candidates = self.captured = 0
        self.signatures: set[int] = set()
        self._has_left_calls = False
        # The host's time for the captures, and the part of it during which the device had other work queued.
        self.host_seconds = self.hidden_seconds = 0.0
        # The host's time for anything else, as far as it is measured.
        self.other_seconds = 0.0

    @property
    def should_open(self) -> bool:
        """Whether it is waiting for a boundary that has now been reached."""
        return self.start is None and self.boundary >= self.position.start

    @property
    def should_close(self) -> bool:
        """Whether it should close at the current boundary, given that it is open."""
        if self.position.end is not None:
            return self.boundary >= self.position.end
        expected = self.captured * (_CALLS_PER_FORWARD_CALL if self.expects_backward else 1)
        return expected >= self.quota or self._has_left_calls or self.seen >= _MAX_SEEN_PER_CAPTURE * self.quota

    @property
    def is_beyond_the_end(self) -> bool:
        """Whether the section has ended before the window's position, given that the window is over."""
        return self.start is None or (self.position.skip > 0 and not self.captured)

    def should_capture(self, signature: int) -> bool:
        """Count a call that could be captured, and return whether it is its turn."""
        self.candidates += 1
        if self.candidates <= self.position.skip:
            return False
        delay = self.host_seconds - self.hidden_seconds
        if self.captured > self.quota + self.quota // 2 or delay > self._max_seconds:
            self._has_left_calls = True
            return False
        self.captured += 1
        self.signatures.add(signature)
        return True

    def next_position(self) -> Position | None:
        """Return where the next window of the section lies, or None if this one has covered the section's end."""
        assert self.start is not None and self.end is not None
        if self._has_left_calls:
            return Position(self.start, self.end, self.position.skip + self.captured)
        return None if self.end == SECTION_END else Position(self.end)
