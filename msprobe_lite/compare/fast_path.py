"""Passes a clearly correct call with a single wait for the checking device.

The fast path is only a shortcut: it gives the verdicts of the full check, or none. It asks the same `RULES`.
"""

from collections.abc import Callable

from torch import Tensor

from msprobe_lite.compare.batched_read import BatchedRead
from msprobe_lite.compare.context import CheckContext
from msprobe_lite.compare.replay.operator import Replay
from msprobe_lite.compare.rules.table import rule_for
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import OutputResult


def try_fast_path(replay: Replay, policy: Policy) -> list[OutputResult] | None:
    """Return the verdict on each output, or None if the call needs the full check."""
    # The full check meets the same exception again, and limits its effect to one output.
    try:
        return _quick_verdicts(replay, policy)
    except Exception:
        return None


def _quick_verdicts(replay: Replay, policy: Policy) -> list[OutputResult] | None:
    if replay.call.mutated.keys() - replay.written:
        return None
    read_only = {label: replay.expected[label] for label in replay.tensors if label not in replay.written}
    if any(after.shape != replay.tensors[label].shape for label, after in read_only.items()):
        return None
    context, batch, deferred = CheckContext(replay, policy, declared_writes_only=True), BatchedRead(), []
    for output in context.outputs:
        if (read_verdict := rule_for(context, output).quick_check(context, output, batch)) is None:
            return None
        deferred.append(read_verdict)
    # An argument that the reference wrote without declaring it is a further output.
    hidden_writes = [_defer_was_written(replay, label, after, batch) for label, after in read_only.items()]
    if any(was_written() for was_written in hidden_writes):
        return None
    verdicts = [verdict for read_verdict in deferred if (verdict := read_verdict())]
    return verdicts if len(verdicts) == len(deferred) else None


def _defer_was_written(replay: Replay, label: str, after: Tensor, batch: BatchedRead) -> Callable[[], bool]:
    return batch.defer_differs(replay.to_device(replay.tensors[label], after.device).to(dtype=after.dtype), after)
