"""Checks that a call wrote only what it may: no read-only input, and no memory beside a written view."""

from collections.abc import Iterator

from msprobe_lite.compare.diagnosis.messages import describe_mismatch, worst_index
from msprobe_lite.compare.diagnosis.plot_data import plot_data_for
from msprobe_lite.compare.floats import equal_nan, to_fp64
from msprobe_lite.compare.outputs import Output, is_written
from msprobe_lite.compare.replay.operator import Replay, ReplayOutputs
from msprobe_lite.compare.slices import index_map_of
from msprobe_lite.operators.schema import SCRATCH_ARGUMENTS
from msprobe_lite.records.call import Call, TensorSnapshot, storage_span
from msprobe_lite.records.result import OutputResult, RuleName, Status


def check_read_only_inputs(replay: Replay, expected: ReplayOutputs) -> Iterator[OutputResult]:
    """Yield a verdict on each argument that the device changed, although the operator does not write it.

    Scratch arguments may change, and so may an argument that shares memory with a written one.
    """
    if not (changed := [label for label in replay.call.mutated if label not in replay.written]):
        return
    written = [snapshot for label, snapshot in replay.tensors.items() if is_written(replay, expected, label)]
    for label in changed:
        if label not in SCRATCH_ARGUMENTS and not any(_may_overlap(replay.tensors[label], each) for each in written):
            yield _check_input(replay, label)


def check_out_of_bounds_writes(call: Call) -> Iterator[OutputResult]:
    """Yield an error for each written view beside which the client saw memory change."""
    for label, count in call.out_of_bounds_writes.items():
        message = f"it changed {count:,} elements of the memory beside `{label}`, which it must not write"
        yield OutputResult(label, Status.ERROR, RuleName.UNCHANGED, message, outside=count)


def _check_input(replay: Replay, label: str) -> OutputResult:
    snapshot = replay.tensors[label]
    index_map = index_map_of(replay.call, label, snapshot.shape)
    output = Output(label, replay.to_device(replay.call.mutated[label]), snapshot, index_map=index_map)
    before, after = to_fp64(replay.to_device(snapshot)), to_fp64(output.got)
    if after.shape != before.shape:
        return output.verdict(Status.ERROR, RuleName.UNCHANGED, "this input must not be written, but it was resized")
    wrong = ~equal_nan(after, before)
    if not wrong.any():
        return output.verdict(Status.PASS, RuleName.UNCHANGED)
    message = (
        f"this input must not be written, but {describe_mismatch(output, wrong, worst_index(wrong), after, before)}"
    )
    plot_data = plot_data_for(replay, output, before, wrong)
    return output.verdict(Status.ERROR, RuleName.UNCHANGED, message, outside=int(wrong.sum()), plot_data=plot_data)


def _may_overlap(one: TensorSnapshot, other: TensorSnapshot) -> bool:
    (start, end), (other_start, other_end) = _byte_range(one), _byte_range(other)
    return one is other or (one.storage == other.storage and start < other_end and other_start < end)


def _byte_range(snapshot: TensorSnapshot) -> tuple[int, int]:
    span = storage_span(snapshot.shape, snapshot.strides)
    return snapshot.offset * snapshot.dtype.itemsize, (snapshot.offset + span) * snapshot.dtype.itemsize
