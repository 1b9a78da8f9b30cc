"""A piece is judged as a call of its own. What is said of it is said of the whole call."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec
import torch
from torch import Tensor

from msprobe_lite.records.call import Call, Snapshot, Whole
from msprobe_lite.records.result import OutputResult, Result, SkipCause, Status


@dataclass(frozen=True)
class Source:
    """Where the elements of a piece's tensor lie in the whole tensor."""

    whole: Whole
    indices: dict[str, Snapshot]

    def along(self, dim: int, positions: Tensor) -> Tensor:
        cut = self.whole.axes[dim] if dim < len(self.whole.axes) else None
        if cut is None or cut[0] not in self.indices:
            return positions
        chosen, block = self.indices[cut[0]].tensor().to(positions.device), cut[1]
        return chosen[positions // block] * block + positions % block

    def index(self, index: tuple[int, ...]) -> list[int]:
        return [int(self.along(dim, torch.tensor(position))) for dim, position in enumerate(index)]


def parts_of(call: Call) -> Iterator[Call]:
    """Each has the one piece that it stands for."""
    if not call.pieces:
        yield call
    for piece in call.pieces:
        yield replace(call, arguments=piece.arguments, result=piece.result, changed=piece.changed, pieces=(piece,))
        call = replace(call, earlier_draw=None)  # once is enough


def source_of(call: Call, label: str, shape: tuple[int, ...]) -> Source | None:
    whole = call.pieces[0].wholes.get(label) if call.pieces else None
    return Source(whole, call.pieces[0].indices) if whole and len(whole.shape) == len(shape) else None


def whole_shape(call: Call, label: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the shape of a whole tensor whose slice in this piece has `shape`. None if it is no plain slice."""
    piece = call.pieces[0]
    if (whole := piece.wholes.get(label)) is None or whole.relation != "slice":
        return None
    cut = {dim for dim, along in enumerate(whole.axes[: len(whole.shape)]) if along and along[0] in piece.indices}
    return tuple(whole.shape[dim] if dim in cut else size for dim, size in enumerate(shape))


def of_the_whole(call: Call, verdict: OutputResult) -> OutputResult:
    whole = call.pieces[0].wholes.get(verdict.label) if call.pieces else None
    if whole is None:
        return verdict
    has_own_shape = verdict.rule == "layout" and verdict.status is Status.ERROR
    shape = verdict.shape if has_own_shape else whole.shape or verdict.shape
    return msgspec.structs.replace(verdict, label=whole.label, shape=shape)


def joined(results: list[Result]) -> Result:
    """The worst piece speaks for the call, and the worst verdict for each output."""
    if len(results) == 1:
        return results[0]
    worst = max(results, key=lambda result: (result.status, sum(output.outside for output in result.outputs)))
    gaps = [each for each in results if _has_gap(each)]
    gap = max(gaps, key=lambda result: result.skip_cause is SkipCause.INTERNAL_ERROR, default=None)
    if gap is not None and worst.status <= Status.PASS:
        return gap
    outputs: dict[str, OutputResult] = {}
    for verdict in (verdict for result in results for verdict in result.outputs):
        outputs[verdict.label] = max(outputs.get(verdict.label, verdict), verdict, key=_badness)
    return msgspec.structs.replace(worst, outputs=tuple(outputs.values()), skip_cause=(gap or worst).skip_cause)


def _has_gap(result: Result) -> bool:
    if result.skip_cause is SkipCause.OTHER:
        return result.status is Status.SKIP
    return result.skip_cause is not SkipCause.NO_VALUES


def _badness(verdict: OutputResult) -> tuple[int, int, float]:
    return verdict.status, verdict.outside, verdict.bound_used or 0.0
