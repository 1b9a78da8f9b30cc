"""Measures how long a call takes on any device."""

import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

_WARM_UP_CALLS = 3
_BATCHES = 7
# Long enough that the synchronization at the end of a batch hardly counts.
_BATCH_SECONDS = 0.004
_MAX_CALLS_PER_BATCH = 1000


def measure_latency(
    call: Callable[[], Any], synchronize: Callable[[], None], clock: Callable[[], float] = perf_counter
) -> float:
    """Return the seconds of one call, as the median of several batches that start and end on an idle device."""

    def seconds_per_call(calls: int) -> float:
        synchronize()
        start = clock()
        for _ in range(calls):
            call()
        synchronize()
        return (clock() - start) / calls

    # The first calls compile, tune and allocate.
    fastest = min(seconds_per_call(1) for _ in range(_WARM_UP_CALLS))
    calls = max(1, min(_MAX_CALLS_PER_BATCH, round(_BATCH_SECONDS / max(fastest, 1e-9))))
    return statistics.median(seconds_per_call(calls) for _ in range(_BATCHES))
