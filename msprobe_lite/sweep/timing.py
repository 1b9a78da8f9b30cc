"""How long a call takes."""

import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

_WARM_UP_CALLS = 3
_BATCHES = 7
# A batch is long enough for the wait at its end not to count.
_BATCH_SECONDS = 0.004
_MOST_CALLS = 1000


def latency(call: Callable[[], Any], wait: Callable[[], None], clock: Callable[[], float] = perf_counter) -> float:
    """In seconds: the median of several batches, each of which begins and ends with an idle device."""

    def batch(calls: int) -> float:
        wait()
        began = clock()
        for _ in range(calls):
            call()
        wait()
        return (clock() - began) / calls

    # The first calls compile, tune and allocate.
    quickest = min(batch(1) for _ in range(_WARM_UP_CALLS))
    calls = max(1, min(_MOST_CALLS, round(_BATCH_SECONDS / max(quickest, 1e-9))))
    return statistics.median(batch(calls) for _ in range(_BATCHES))
