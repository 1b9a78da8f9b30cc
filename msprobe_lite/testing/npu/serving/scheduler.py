"""Puts requests into batches, with chunked prefill, and gives them scattered blocks of the cache."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msprobe_lite.testing.npu.serving.layers import BLOCK_SIZE, BLOCKS, MAX_POSITIONS, VOCABULARY

MAX_TOKENS, MAX_REQUESTS, BLOCKS_PER_REQUEST = 24, 4, MAX_POSITIONS // BLOCK_SIZE
# For each request: the step at which it arrives, the length of its prompt, and how many tokens it wants.
# They give a prefill, two mixed batches with a prompt's second chunk in the first, and decoding of four to one tokens.
DEFAULT_REQUESTS = ((0, 21, 4), (0, 7, 5), (1, 2, 6), (2, 3, 3))


@dataclass
class Request:
    """A prompt, and what has been generated for it."""

    name: str
    tokens: list[int]
    final_length: int
    blocks: list[int] = field(default_factory=list)
    # How many of its tokens are in the cache.
    computed: int = 0

    @property
    def pending(self) -> int:
        """How many of its tokens the model has not seen."""
        return len(self.tokens) - self.computed

    def slot(self, position: int) -> int:
        """Return where in the cache the token at that position belongs."""
        return self.blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE


Schedule = list[tuple[Request, int]]


class Scheduler:
    """Yields each step's requests, with how many tokens each runs. The caller updates them before the next step."""

    def __init__(self, arrivals: Sequence[tuple[int, int, int]]) -> None:
        self._random = random.Random(0)
        self.requests = [
            Request(f"request-{number}", self._random.choices(range(VOCABULARY), k=prompt), prompt + wanted)
            for number, (_, prompt, wanted) in enumerate(arrivals)
        ]
        self._waiting = [(arrival[0], request) for arrival, request in zip(arrivals, self.requests, strict=True)]
        # Block 0 is the one that the rows of padding name.
        self._free = self._random.sample(range(1, BLOCKS), BLOCKS - 1)

    def __iter__(self) -> Iterator[Schedule]:
        running: list[Request] = []
        step = 0
        while running or self._waiting:
            while self._waiting and self._waiting[0][0] <= step and len(running) < MAX_REQUESTS:
                running.append(request := self._waiting.pop(0)[1])
                request.blocks = [self._free.pop(0) for _ in range(BLOCKS_PER_REQUEST)]
            schedule, room = [], MAX_TOKENS
            for request in sorted(running, key=lambda request: request.pending > 1):
                if count := min(request.pending, room):
                    schedule.append((request, count))
                    room -= count
            if schedule:
                yield sorted(schedule, key=lambda item: item[1] > 1)
            for request in [each for each in running if len(each.tokens) == each.final_length]:
                running.remove(request)
                self._free += request.blocks
            step += 1
