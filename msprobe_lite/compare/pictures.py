"""Draws what a report shows of an output that did not pass. Its size does not depend on the tensor's."""

import math
from collections.abc import Iterator

import msgspec
import torch
from torch import Tensor

from msprobe_lite.compare.limits import OutOfMemory
from msprobe_lite.compare.messages import index_of, show
from msprobe_lite.compare.numbers import same, ulp, widen
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay import Replay
from msprobe_lite.operators.kinds import is_pointwise
from msprobe_lite.records.result import ULP_EDGES, Element, OutputResult, Picture

_ROWS, _COLUMNS = 24, 32
# Of the marked elements, and as many of the others.
_POINTS = 48
_WORST = 8
_OPERANDS = 4
# A call on lists may have hundreds of wrong outputs, and a verdict has to fit a message.
_PER_CALL = 3


def picture_of(
    replay: Replay, output: Output, expected: Tensor, used: Tensor, allowed: Tensor | None = None, near: float = 1.0
) -> Picture | None:
    """`used` is each element's share of its bound, or under an exact rule whether it is wrong."""
    try:
        return _drawn(replay, output, widen(expected), used, allowed, near)
    except (Exception, OutOfMemory):
        return None  # a verdict matters more than its picture


def with_few_pictures(verdicts: list[OutputResult]) -> tuple[OutputResult, ...]:
    """The worst outputs keep theirs."""
    ranked = sorted((v.status, v.picture.severity, at) for at, v in enumerate(verdicts) if v.picture)
    spare = {at for _, _, at in ranked[:-_PER_CALL]}
    return tuple(msgspec.structs.replace(v, picture=None) if at in spare else v for at, v in enumerate(verdicts))


def _drawn(
    replay: Replay, output: Output, expected: Tensor, used: Tensor, allowed: Tensor | None, near: float
) -> Picture:
    got, shape = widen(output.got), output.got.shape
    error = _error(output, got, expected)
    device_ulps = peer_ulps = None
    if allowed is None:
        marks, marked, badness = "wrong", used, error
    else:
        gaps, peer = ulp(expected.abs().nan_to_num(0), output.got.dtype), replay.value(replay.peer, output.label)
        error = error.masked_fill(used == 0, 0)
        device_ulps, badness = error / gaps, used
        if peer.shape == shape:
            peer_ulps = _error(output, widen(peer.to(output.got.dtype)), expected) / gaps
        # A fault of the elements pooled puts none of them beyond its bound.
        levels = {
            "beyond the bound": used > 1,
            "near the bound": used > near,
            "not the nearest value": device_ulps > 0.5,
        }
        marks, marked = next((level for level in levels.items() if level[1].any()), ("beyond the bound", used > 1))
    hits, others = marked.flatten().nonzero().flatten(), (~marked).flatten().nonzero().flatten()
    severity = _severity(error.flatten()[hits], expected)
    worst = hits[badness.flatten()[hits].topk(min(_WORST, len(hits))).indices]
    hits, others = torch.cat([worst, _spread(hits)]).unique(), _spread(others)
    # The values that best tell the marked elements from the others say most about the fault.
    against, values = min(_abscissas(replay, expected), key=lambda pair: _overlap(pair[1][hits], pair[1][others]))

    def points(chosen: Tensor) -> tuple[tuple[float, float], ...]:
        return tuple(zip(values[chosen].tolist(), error.flatten()[chosen].tolist(), strict=True))

    def element(flat: int) -> Element:
        at = index_of(flat, shape)
        room = None if allowed is None else float(allowed.expand(shape)[at])
        index = tuple(output.source.index(at)) if output.source else at
        return Element(index, show(got[at]), show(expected[at]), float(error[at]), room)

    return Picture(
        marks,
        severity,
        _grid(output, marked),
        against,
        points(hits),
        points(others),
        _histogram(device_ulps),
        _histogram(peer_ulps),
        replay.native_place.type,
        tuple(map(element, worst.tolist())),
    )


def _error(output: Output, got: Tensor, expected: Tensor) -> Tensor:
    wide = torch.complex128 if got.is_complex() or expected.is_complex() else torch.float64
    right = same(got, expected) | (got.isinf() & same(got, expected.to(output.got.dtype)))
    error = (got.to(wide) - expected.to(wide)).abs().nan_to_num(math.inf, math.inf)
    return error.masked_fill(right if output.free is None else right | output.free, 0)


def _severity(errors: Tensor, expected: Tensor) -> float:
    sizes = (expected.abs() if expected.is_complex() else expected.double()).nan_to_num(0, 0, 0)
    largest = errors.max() if len(errors) else errors.sum()
    return float((largest / sizes.square().mean().sqrt()).nan_to_num(0, math.inf))


def _spread(positions: Tensor) -> Tensor:
    """Steps of the golden ratio, since even steps would fall into one column."""
    if len(positions) <= _POINTS:
        return positions
    shares = (torch.arange(_POINTS, dtype=torch.float64) * 0.6180339887498949).frac()
    return positions[(shares * len(positions)).long().to(positions.device)]


def _abscissas(replay: Replay, expected: Tensor) -> Iterator[tuple[str, Tensor]]:
    alike = [pair for pair in replay.tensors.items() if pair[1].shape == expected.shape and pair[0] != "out"]
    inputs = [(f"input {label}", replay.on(snapshot)) for label, snapshot in alike[:_OPERANDS]]
    own = [("expected value", expected)]
    for label, values in inputs + own if is_pointwise(replay.call.op) else own + inputs:
        yield label, (widen(values).abs() if values.is_complex() else values.double()).flatten()


def _overlap(marked: Tensor, others: Tensor) -> int:
    """In quarters, so that chance does not choose."""
    if not len(marked) or not len(others):
        return 0
    among = [
        float(((rest >= hits.min()) & (rest <= hits.max())).double().mean())
        for hits, rest in ((marked, others), (marked.abs(), others.abs()))
    ]
    return min(int(4 * min(among)), 2)


def _histogram(ulps: Tensor | None) -> tuple[int, ...]:
    if ulps is None:
        return ()
    bins = torch.bucketize(ulps.flatten(), ulps.new_tensor(ULP_EDGES))
    return tuple(bins.bincount(minlength=len(ULP_EDGES) + 1).tolist())


def _grid(output: Output, marked: Tensor) -> tuple[tuple[int | None, ...], ...]:
    source, shape = output.source, tuple(marked.shape) or (1,)
    whole = (source.whole.shape if source else shape) or (1,)
    places = [source.along(dim, torch.arange(size)) if source else torch.arange(size) for dim, size in enumerate(shape)]
    rows = torch.zeros(1, dtype=torch.int64)
    for positions, size in zip(places[:-1], whole, strict=False):
        rows = (rows[:, None] * size + positions).flatten()
    all_rows = math.prod(whole[:-1])
    height, width = min(_ROWS, all_rows), min(_COLUMNS, whole[-1])
    row_cells, column_cells = rows * height // all_rows, places[-1] * width // whole[-1]
    row, column = marked.reshape(len(rows), -1).nonzero().cpu().unbind(1)
    counts = (row_cells[row] * width + column_cells[column]).bincount(minlength=height * width).view(height, width)
    seen_rows, seen_columns = set(row_cells.unique().tolist()), set(column_cells.unique().tolist())
    return tuple(
        tuple(count if y in seen_rows and x in seen_columns else None for x, count in enumerate(line))
        for y, line in enumerate(counts.tolist())
    )
