"""Lists what a call produced: its results, and the arguments that it wrote or should have written."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import PartialOutput, Unspecified, unspecified_in
from msprobe_lite.compare.floats import equal_nan
from msprobe_lite.compare.replay.operator import Replay, ReplayOutputs, output_label
from msprobe_lite.compare.slices import SliceIndexMap, index_map_of
from msprobe_lite.compare.undefined import undefined_elements
from msprobe_lite.records.call import Call, TensorSnapshot, padded_dim, torch_name
from msprobe_lite.records.result import OutputResult, PlotData, Status
from msprobe_lite.records.tree import leaves


@dataclass(frozen=True)
class Output:
    """One result of a call, or one argument that the call wrote."""

    label: str
    # What the device under test gave. A tensor is on the checking device.
    got: Any
    # The argument that it replaced, as it was before the call.
    overwritten: TensorSnapshot | None = None
    # Marks the elements that may hold anything.
    ignored: Tensor | None = None
    # Set if it is a slice of a larger tensor.
    index_map: SliceIndexMap | None = None
    # The shape that the device returned, if `got` holds only the specified elements of that.
    returned_shape: tuple[int, ...] | None = None

    def verdict(
        self,
        status: Status,
        rule: str,
        message: str = "",
        *,
        outside: int = 0,
        max_error: float | None = None,
        bound_used: float | None = None,
        plot_data: PlotData | None = None,
    ) -> OutputResult:
        """Return a verdict with this output's label, dtype and shape. `OutputResult` describes the figures."""
        is_tensor = isinstance(self.got, Tensor)
        dtype, shape = (torch_name(self.got.dtype), tuple(self.got.shape)) if is_tensor else ("", ())
        figures = (outside, max_error, bound_used)
        return OutputResult(self.label, status, rule, message, dtype, shape, *figures, plot_data=plot_data)


def outputs_of(replay: Replay, expected: ReplayOutputs, *, declared_writes_only: bool = False) -> Iterator[Output]:
    """Yield the call's results that have a specified value, and then the other arguments that it writes."""
    call = replay.call
    after = {label: call.mutated.get(label, before) for label, before in replay.tensors.items()}
    unspecified = replay.spec.unspecified_outputs(replay.arguments)
    returns_nothing = call.result is None and expected.get(output_label(0)) is None
    results = [] if returns_nothing else [value for _, value in leaves(call.result)]
    for position, result in enumerate(results):
        if (result is None and call.slices) or isinstance(result, Unspecified):
            continue
        if position not in unspecified and not isinstance(expected.get(output_label(position)), Unspecified):
            overwritten = next((replay.tensors[label] for label, now in after.items() if now is result), None)
            yield _make_output(replay, expected, output_label(position), result, overwritten)
    for label, now in after.items():
        if any(now is result for result in results):
            continue
        if label in replay.written if declared_writes_only else is_written(replay, expected, label):
            yield _make_output(replay, expected, label, now, replay.tensors[label])


def returned_output(replay: Replay, position: int) -> Output:
    """Return one of the call's flattened results as it is, for a call that has no expected values."""
    value = [value for _, value in leaves(replay.call.result)][position]
    return Output(output_label(position), replay.to_device(value) if isinstance(value, TensorSnapshot) else value)


def is_written(replay: Replay, expected: ReplayOutputs, label: str) -> bool:
    """Return whether the operator writes this argument.

    Either it declares the write, or the replay changed the argument, as batch norm changes its running statistics.
    """
    if label in replay.written:
        return True
    before, after = replay.to_device(replay.tensors[label], expected[label].device), expected[label]
    return before.shape != after.shape or not bool(equal_nan(before, after).all())


def _make_output(
    replay: Replay, expected: ReplayOutputs, label: str, got: Any, overwritten: TensorSnapshot | None
) -> Output:
    if not isinstance(got, TensorSnapshot):
        return Output(label, got, overwritten)
    values, ignored, returned_shape = replay.to_device(got), None, None
    if isinstance(partial := expected.get(label), PartialOutput):
        returned_shape = got.shape
        if partial.ignored is not None:
            ignored = partial.ignored.to(replay.device).expand(partial.value.shape)
        # A tensor that lacks the specified elements stays whole, and then fails the layout rule.
        with contextlib.suppress(IndexError, RuntimeError):
            values = partial.select(values)
    elif (marked := unspecified_in(expected.get(label))) is not None:
        ignored = marked.to(replay.device)
    else:
        ignored = undefined_elements(replay, values.shape)
    index_map = index_map_of(replay.call, label, values.shape)
    if (padding := _padded_rows(replay.call, values, index_map)) is not None:
        ignored = padding if ignored is None else ignored | padding
    return Output(label, values, overwritten, ignored, index_map, returned_shape)


def _padded_rows(call: Call, values: Tensor, index_map: SliceIndexMap | None) -> Tensor | None:
    """Mark the rows of an output that only pad a server's batch. They are computed from stale memory."""
    if call.padding is None:
        return None
    real, padded = call.padding
    if (dim := padded_dim(index_map.full.shape if index_map else values.shape, padded)) is None:
        return None
    rows = torch.arange(values.shape[dim], device=values.device)
    rows = index_map.along(dim, rows) if index_map else rows
    return (rows >= real).view(-1, *[1] * (values.dim() - dim - 1)).expand(values.shape)
