"""The rule for indices that may tie: each must be valid, but need not equal the reference's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.context import CheckContext
from msprobe_lite.compare.diagnosis.messages import format_value, worst_index
from msprobe_lite.compare.floats import equal_nan, to_fp64
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay.operator import Replay, output_label
from msprobe_lite.compare.rules.base import Rule
from msprobe_lite.compare.rules.exports import ExpectedValues
from msprobe_lite.operators.output_rules import IndexTies
from msprobe_lite.records.result import OutputResult, RuleName, Status

# Moves the indexed axis of an output to the end.
_ToRows = Callable[[Tensor], Tensor]


class TiedIndicesRule(Rule):
    """Checks the indices of `max`, `sort`, `topk`, max pooling and similar operators, and the values of `mode`."""

    name = RuleName.TIED_INDICES

    def applies(self, context: CheckContext, output: Output) -> bool:
        """Return whether a tie in the input allows several correct values of this output."""
        if (ties := context.replay.spec.ties) is None:
            return False
        if ties.output == 0:
            return not context.replay.arguments.get("stable")
        return ties.most_frequent or output.label == output_label(ties.output)

    def check(self, context: CheckContext, output: Output) -> OutputResult:
        """Return the verdict, with the first invalid index."""
        replay, ties = context.replay, _ties_of(context.replay)
        expected = replay.value(replay.peer, output.label)
        if equal_nan(output.got, expected).all() and not is_unsorted(replay):
            return output.verdict(Status.PASS, self.name)
        source, to_rows = _as_rows(replay)
        if ties.most_frequent and output.label != output_label(ties.output):
            return _check_mode(output, source, to_rows(to_fp64(output.got)), to_rows(to_fp64(expected)))
        got, expected = to_rows(output.got.long()), to_rows(expected)
        for problem, wrong in _invalid_indices(replay, source, to_rows, got, expected).items():
            if wrong.any():
                first, count = worst_index(wrong), int(wrong.sum())
                message = (
                    f"{count:,} of {wrong.numel():,} indices are invalid: {format_value(got[first])} {problem}; "
                    f"{format_value(expected[first])} would be correct"
                )
                return output.verdict(Status.ERROR, self.name, message, outside=count)
        return output.verdict(Status.PASS, self.name)

    def export(self, context: CheckContext, output: Output, *, allow_warnings: bool) -> ExpectedValues | None:
        """Return the peer's indices. Where there is a tie, any index in range is allowed."""
        replay = context.replay
        if _ties_of(replay).most_frequent:
            return None
        expected = replay.value(replay.peer, output.label)
        source, to_rows = _as_rows(replay)
        source = source.double().nan_to_num(torch.inf, torch.inf, -torch.inf)
        values, ordered = source.gather(-1, to_rows(expected)).contiguous(), source.sort(-1).values.contiguous()
        occurrences = torch.searchsorted(ordered, values, right=True) - torch.searchsorted(ordered, values)
        tied = torch.zeros(expected.numel(), dtype=torch.bool)
        tied[to_rows(torch.arange(expected.numel()).view(expected.shape))] = (occurrences > 1) | is_unsorted(replay)
        tied, length = tied.view(expected.shape) & (not replay.arguments.get("stable")), source.shape[-1]
        return ExpectedValues(expected.double().masked_fill(tied, (length - 1) / 2), tied.double() * length / 2)


def is_unsorted(replay: Replay) -> bool:
    """Return whether the call may give its values in any order, as `topk(sorted=False)` may."""
    ties = replay.spec.ties
    return ties is not None and ties.may_be_unsorted and not replay.arguments["sorted"]


def _ties_of(replay: Replay) -> IndexTies:
    assert replay.spec.ties is not None
    return replay.spec.ties


def _invalid_indices(
    replay: Replay, source: Tensor, to_rows: _ToRows, got: Tensor, expected: Tensor
) -> dict[str, Tensor]:
    """Return each way in which an index can be invalid, with a mask of the indices that are."""
    ties = _ties_of(replay)
    in_range = (got >= 0) & (got < source.shape[-1])
    pointed_at, values = source.gather(-1, got.masked_fill(~in_range, 0)), source.gather(-1, expected)
    if is_unsorted(replay) or ties.most_frequent:
        # The device chose the values or their order, so the indices must match its own values.
        values = to_rows(to_fp64(replay.call.result[0].tensor().to(replay.device)))
    problems = {"is out of range": ~in_range, "does not point at the right value": ~equal_nan(pointed_at, values)}
    if ties.unique:
        ordered, order = got.sort(-1)
        repeats = torch.cat([torch.zeros_like(in_range[..., :1]), ordered.diff() == 0], -1)
        problems["occurs twice"] = torch.zeros_like(repeats).scatter(-1, order, repeats)
    if replay.arguments.get("stable"):
        problems["breaks the stable order"] = got != expected
    if ties.cumulative:
        problems["points ahead"] = got > torch.arange(got.shape[-1], device=got.device)
    if ties.spatial_dims:
        problems["lies outside its window"] = _outside_window(replay, got, to_rows) & (got != expected)
    return problems


def _check_mode(output: Output, source: Tensor, got: Tensor, expected: Tensor) -> OutputResult:
    wrong = equal_nan(source, got).sum(-1) < equal_nan(source, expected).sum(-1)
    if not wrong.any():
        return output.verdict(Status.PASS, RuleName.TIED_INDICES)
    message = f"in {int(wrong.sum()):,} of {wrong.numel():,} rows it is not one of the most frequent values"
    return output.verdict(Status.ERROR, RuleName.TIED_INDICES, message)


def _as_rows(replay: Replay) -> tuple[Tensor, _ToRows]:
    """Return the input with the indexed axis last, and the function that does the same to an output."""
    source = to_fp64(replay.to_device(replay.tensors["self"]))
    if spatial_dims := _ties_of(replay).spatial_dims:
        return source.flatten(-spatial_dims), lambda tensor: tensor.flatten(-spatial_dims)
    dim = replay.arguments.get("dim")
    if dim is None or source.dim() == 0:
        return source.flatten(), Tensor.flatten

    def to_rows(tensor: Tensor) -> Tensor:
        return (tensor.unsqueeze(dim % source.dim()) if tensor.dim() < source.dim() else tensor).movedim(dim, -1)

    return to_rows(source), to_rows


def _outside_window(replay: Replay, got: Tensor, to_rows: _ToRows) -> Tensor:
    """Return which indices of a max pooling lie outside their window.

    Pooling a tensor of coordinates gives the upper end of each window, and pooling its negation the lower end.
    """
    source = replay.tensors["self"]
    outside, stride = torch.zeros_like(got, dtype=torch.bool), 1
    for from_end in range(1, _ties_of(replay).spatial_dims + 1):
        size = source.shape[-from_end]
        coordinates = torch.arange(size, dtype=torch.float64).view(size, *[1] * (from_end - 1)).expand(source.shape)
        for sign in (1, -1):

            def substitute(recorded: Any, value: Any, signed: Tensor = sign * coordinates) -> Any:
                return signed.to(value.device) if recorded is source else value

            if (ends := replay.perturbed(substitute)) is not None:
                outside |= sign * (got // stride % size) > to_rows(replay.value(ends, output_label(0)))
        stride *= size
    return outside
