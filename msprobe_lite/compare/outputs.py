"""Lists what a call produced: its results, and the arguments that it wrote or should have written."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions import Partly, Unspecified
from msprobe_lite.compare.numbers import same
from msprobe_lite.compare.pieces import Source, source_of
from msprobe_lite.compare.replay import Outcome, Replay, output_label
from msprobe_lite.compare.undefined import undefined_elements
from msprobe_lite.operators.unspecified import SCRATCH_ARGUMENTS, unspecified_outputs
from msprobe_lite.records.call import Snapshot, leaves, short_name, span_of
from msprobe_lite.records.result import OutputResult, Status


@dataclass(frozen=True)
class Output:
    label: str
    # On the judging device, if it is a tensor.
    got: Any
    # The argument that it overwrote.
    overwrote: Snapshot | None = None
    # Elements that may hold anything.
    free: Tensor | None = None
    # If it is a piece of a larger tensor.
    source: Source | None = None
    # As the device returned it, if `got` is the part of it that is specified.
    returned_shape: tuple[int, ...] | None = None

    def verdict(self, status: Status, rule: str, message: str = "", **figures: Any) -> OutputResult:
        if isinstance(self.got, Tensor):
            figures |= {"dtype": short_name(self.got.dtype), "shape": tuple(self.got.shape)}
        return OutputResult(self.label, status, rule, message, **figures)


def outputs_of(replay: Replay, expected: Outcome, *, as_declared: bool = False) -> Iterator[Output]:
    call = replay.call
    after = {label: call.changed.get(label, before) for label, before in replay.tensors.items()}
    unspecified = unspecified_outputs(call.op, replay.arguments)
    returns_nothing = call.result is None and expected.get(output_label(0)) is None
    results = [] if returns_nothing else [value for _, value in leaves(call.result)]
    for position, result in enumerate(results):
        if (result is None and call.pieces) or isinstance(result, Unspecified):
            continue
        if position not in unspecified and not isinstance(expected.get(output_label(position)), Unspecified):
            overwrote = next((replay.tensors[label] for label, now in after.items() if now is result), None)
            yield _output(replay, expected, output_label(position), result, overwrote)
    for label, now in after.items():
        if any(now is result for result in results):
            continue
        if label in replay.written if as_declared else is_written(replay, expected, label):
            yield _output(replay, expected, label, now, replay.tensors[label])


def is_written(replay: Replay, expected: Outcome, label: str) -> bool:
    """By declaration, or because the reference was seen to write it, as batch norm writes its running statistics."""
    if label in replay.written:
        return True
    before, after = replay.on(replay.tensors[label], expected[label].device), expected[label]
    return before.shape != after.shape or not bool(same(before, after).all())


def spoiled_inputs(replay: Replay, expected: Outcome) -> Iterator[Output]:
    """The arguments that the device changed and the operator must not."""
    if not (suspects := [label for label in replay.call.changed if label not in replay.written]):
        return
    written = [snapshot for label, snapshot in replay.tensors.items() if is_written(replay, expected, label)]
    for label in suspects:
        before = replay.tensors[label]
        if label not in SCRATCH_ARGUMENTS and not any(_may_overlap(before, other) for other in written):
            now = replay.call.changed[label].tensor().to(replay.device)
            yield Output(label, now, before, source=source_of(replay.call, label, before.shape))


def _output(replay: Replay, expected: Outcome, label: str, got: Any, overwrote: Snapshot | None) -> Output:
    output = Output(label, replay.on(got) if isinstance(got, Snapshot) else got, overwrote)
    partly = expected.get(label)
    if isinstance(partly, Partly) and isinstance(output.got, Tensor):
        free = None if partly.free is None else partly.free.to(replay.device).expand(partly.value.shape)
        # A tensor that has no such part stays whole, and then has the wrong shape.
        with contextlib.suppress(IndexError, RuntimeError):
            output = replace(output, got=partly.pick(output.got))
        output = replace(output, free=free, returned_shape=got.shape)
    elif isinstance(output.got, Tensor):
        output = replace(output, free=undefined_elements(replay, output.got.shape))
    if replay.call.pieces and isinstance(output.got, Tensor):
        output = replace(output, source=source_of(replay.call, label, output.got.shape))
    return output


def _may_overlap(one: Snapshot, other: Snapshot) -> bool:
    (start, end), (other_start, other_end) = _byte_range(one), _byte_range(other)
    return one is other or (one.storage == other.storage and start < other_end and other_start < end)


def _byte_range(snapshot: Snapshot) -> tuple[int, int]:
    span = span_of(snapshot.shape, snapshot.strides)
    return snapshot.offset * snapshot.dtype.itemsize, (snapshot.offset + span) * snapshot.dtype.itemsize


def layout_mismatch(output: Output, expected: Any, dtype: torch.dtype | None) -> str:
    """Shape and dtype come before values."""
    got = output.got
    if isinstance(got, Tensor) != isinstance(expected, Tensor):
        return f"got {_kind_of(got)}, expected {_kind_of(expected)}"
    if isinstance(got, Tensor) and got.shape != expected.shape:
        return f"got shape {tuple(got.shape)}, expected {tuple(expected.shape)}"
    if dtype is not None and got.dtype != dtype:
        return f"got dtype {short_name(got.dtype)}, expected {short_name(dtype)}"
    return ""


def _kind_of(value: Any) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
