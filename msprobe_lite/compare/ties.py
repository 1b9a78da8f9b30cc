"""The rule for indices among which there may be ties: each must be valid, not equal to the reference's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.messages import show, worst_index
from msprobe_lite.compare.numbers import same, widen
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay import Replay, output_label
from msprobe_lite.operators.names import families, family
from msprobe_lite.records.result import OutputResult, Status

RULE = "tied indices"

_ALONG_AN_AXIS = families("max min median nanmedian mode kthvalue cummax cummin topk sort")
_INDICES_ALONE = families("argmax argmin argsort")
_NO_REPEATS = families("topk sort argsort")
_POOLS = {
    "max_pool2d_with_indices": 2,
    "adaptive_max_pool2d": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool3d": 3,
}


def may_tie(replay: Replay, output: Output) -> bool:
    name = family(replay.call.op)
    if name in _INDICES_ALONE:
        return not replay.arguments.get("stable")
    return name == "mode" or (output.label == output_label(1) and (name in _POOLS or name in _ALONG_AN_AXIS))


def chooses_among_equals(op: str) -> bool:
    return family(op) in _ALONG_AN_AXIS or family(op) in _POOLS


def in_any_order(replay: Replay) -> bool:
    return family(replay.call.op) == "topk" and not replay.arguments["sorted"]


def judge_indices(replay: Replay, output: Output) -> OutputResult:
    expected = replay.value(replay.peer, output.label)
    if same(output.got, expected).all() and not in_any_order(replay):
        return output.verdict(Status.PASS, RULE)
    source, line_up = _lined_up(replay)
    if output.label == output_label(0) and family(replay.call.op) == "mode":
        return _judge_mode(output, source, line_up(widen(output.got)), line_up(widen(expected)))
    got, expected = line_up(output.got.long()), line_up(expected)
    in_range = (got >= 0) & (got < source.shape[-1])
    pointed = source.gather(-1, got.masked_fill(~in_range, 0))
    due = source.gather(-1, expected)
    if in_any_order(replay) or family(replay.call.op) == "mode":
        due = line_up(widen(replay.call.result[0].tensor().to(replay.device)))
    faults = {"is out of range": ~in_range, "does not point at the right value": ~same(pointed, due)}
    if family(replay.call.op) in _NO_REPEATS:
        ordered, order = got.sort(-1)
        repeats = torch.cat([torch.zeros_like(in_range[..., :1]), ordered.diff() == 0], -1)
        faults["occurs twice"] = torch.zeros_like(repeats).scatter(-1, order, repeats)
    if replay.arguments.get("stable"):
        faults["breaks the stable order"] = got != expected
    if family(replay.call.op) in ("cummax", "cummin"):
        faults["points ahead"] = got > torch.arange(got.shape[-1], device=got.device)
    if family(replay.call.op) in _POOLS:
        faults["lies outside its window"] = _outside_window(replay, got, line_up) & (got != expected)
    for fault, wrong in faults.items():
        if wrong.any():
            first = worst_index(wrong)
            count = int(wrong.sum())
            message = f"{count:,} of {wrong.numel():,} indices are invalid: {show(got[first])} {fault}"
            return output.verdict(Status.ERROR, RULE, f"{message}; {show(expected[first])} would do", outside=count)
    return output.verdict(Status.PASS, RULE)


def index_bounds(replay: Replay, output: Output) -> tuple[Tensor, Tensor]:
    """The expected indices, and the allowed error. Where there is a tie, any index in range will do."""
    expected = replay.value(replay.peer, output.label)
    source, line_up = _lined_up(replay)
    source = source.double().nan_to_num(torch.inf, torch.inf, -torch.inf)
    due, ordered = source.gather(-1, line_up(expected)).contiguous(), source.sort(-1).values.contiguous()
    alike = torch.searchsorted(ordered, due, right=True) - torch.searchsorted(ordered, due)
    tied = torch.zeros(expected.numel(), dtype=torch.bool)
    tied[line_up(torch.arange(expected.numel()).view(expected.shape))] = (alike > 1) | in_any_order(replay)
    tied, length = tied.view(expected.shape) & (not replay.arguments.get("stable")), source.shape[-1]
    return expected.double().masked_fill(tied, (length - 1) / 2), tied.double() * length / 2


def _judge_mode(output: Output, source: Tensor, got: Tensor, expected: Tensor) -> OutputResult:
    wrong = same(source, got).sum(-1) < same(source, expected).sum(-1)
    message = f"in {int(wrong.sum()):,} of {wrong.numel():,} rows it is not one of the most frequent values"
    return output.verdict(Status.ERROR, RULE, message) if wrong.any() else output.verdict(Status.PASS, RULE)


def _lined_up(replay: Replay) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The source with the indexed axis last, and the function that does the same to an output."""
    source = widen(replay.tensors["self"].tensor().to(replay.device))
    if spatial := _POOLS.get(family(replay.call.op)):
        return source.flatten(-spatial), lambda tensor: tensor.flatten(-spatial)
    dim = replay.arguments.get("dim")
    if dim is None or source.dim() == 0:
        return source.flatten(), Tensor.flatten

    def line_up(tensor: Tensor) -> Tensor:
        return (tensor.unsqueeze(dim % source.dim()) if tensor.dim() < source.dim() else tensor).movedim(dim, -1)

    return line_up(source), line_up


def _outside_window(replay: Replay, got: Tensor, line_up: Callable[[Tensor], Tensor]) -> Tensor:
    """Pooling a tensor of coordinates, and its negation, gives the two ends of every window."""
    source = replay.tensors["self"]
    outside, step = torch.zeros_like(got, dtype=torch.bool), 1
    for from_end in range(1, _POOLS[family(replay.call.op)] + 1):
        size = source.shape[-from_end]
        coordinates = torch.arange(size, dtype=torch.float64).view(size, *[1] * (from_end - 1)).expand(source.shape)
        for sign in (1, -1):

            def substitute(recorded: Any, value: Any, signed: Tensor = sign * coordinates) -> Any:
                return signed.to(value.device) if recorded is source else value

            if (ends := replay.altered(substitute)) is not None:
                outside |= sign * (got // step % size) > line_up(replay.value(ends, output_label(0)))
        step *= size
    return outside
