"""The rule for data movement, casts, integers and comparisons: there is one right value."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from msprobe_lite.compare.causes import Evidence, with_cause
from msprobe_lite.compare.contests import contested, lost_contest
from msprobe_lite.compare.messages import describe, worst_index
from msprobe_lite.compare.modes import saturated
from msprobe_lite.compare.numbers import is_inexact, largest, same, widen
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.pictures import picture_of
from msprobe_lite.compare.replay import Replay
from msprobe_lite.operators.kinds import CASTS
from msprobe_lite.operators.names import family
from msprobe_lite.records.result import OutputResult, Status

RULE = "exact"


def judge_exact(replay: Replay, output: Output) -> OutputResult:
    got = output.got
    expected = _expected(replay, output)
    wrong = ~same(got, expected)
    if output.free is not None:
        wrong &= ~output.free
    for allowance in (_other_reading, _flushed, _undefined_cast, lost_contest):
        if wrong.any() and (allowed := allowance(replay, output)) is not None:
            wrong &= ~allowed
    if not wrong.any():
        return output.verdict(Status.PASS, RULE)
    message = describe(output, wrong, worst_index(wrong), widen(got), widen(expected))
    figures = {"outside": int(wrong.sum()), "picture": picture_of(replay, output, expected, wrong)}
    if switch := saturated(replay.call, got, expected, wrong):
        return output.verdict(Status.WARNING, RULE, f"{message}; explained by {switch}", **figures)
    message = with_cause(message, Evidence(replay, output, expected, wrong))
    return output.verdict(Status.ERROR, RULE, message, **figures)


def exact_bounds(replay: Replay, output: Output) -> tuple[Tensor, Tensor]:
    """The expected values, and the allowed error: none, or any where right devices differ."""
    expected = _expected(replay, output)
    agreed = [reading(replay, replace(output, got=expected)) for reading in (_other_reading, _flushed)]
    allowed = torch.zeros(expected.shape)
    free = [output.free, _undefined_cast(replay, output), contested(replay, output)]
    for mask in (*free, *(~each for each in agreed if each is not None)):
        allowed = allowed if mask is None else allowed.masked_fill(mask, math.inf)
    return expected, allowed


def _expected(replay: Replay, output: Output) -> Tensor:
    expected: Tensor = replay.value(replay.peer, output.label)
    return expected.to(output.got.dtype) if is_inexact(output.got.dtype) else expected


def judge_unchanged(replay: Replay, output: Output) -> OutputResult:
    assert output.overwrote is not None
    before, got = widen(output.overwrote.tensor().to(replay.device)), widen(output.got)
    if got.shape != before.shape:
        return output.verdict(Status.ERROR, "unchanged", "this input must not be written, but it was resized")
    wrong = ~same(got, before)
    if not wrong.any():
        return output.verdict(Status.PASS, "unchanged")
    message = f"this input must not be written, but {describe(output, wrong, worst_index(wrong), got, before)}"
    picture = picture_of(replay, output, before, wrong)
    return output.verdict(Status.ERROR, "unchanged", message, outside=int(wrong.sum()), picture=picture)


def _other_reading(replay: Replay, output: Output) -> Tensor | None:
    """A device may or may not round a scalar to the tensor's dtype before it compares the two."""
    if not any(is_inexact(snapshot.dtype) for snapshot in replay.tensors.values()):
        return None
    if family(replay.call.op) in ("nextafter", "nan_to_num"):  # their meaning depends on the dtype
        return None
    wide = replay.value(replay.wide, output.label)
    return _same_in_its_dtype(output.got, wide)


def _flushed(replay: Replay, output: Output) -> Tensor | None:
    return _same_in_its_dtype(output.got, replay.value(replay.flushed, output.label)) if replay.flushed else None


def _same_in_its_dtype(got: Tensor, wide: Tensor) -> Tensor | None:
    return same(got, wide.to(got.dtype) if is_inexact(got.dtype) else wide) if wide.shape == got.shape else None


def _undefined_cast(replay: Replay, output: Output) -> Tensor | None:
    """C++ leaves open what becomes of a value for which the target has neither room nor an infinity."""
    dtype, source = (
        output.got.dtype,
        next(filter(None, map(replay.tensors.get, ("src", "self", "input", "grad"))), None),
    )
    if family(replay.call.op) not in CASTS or source is None or not source.dtype.is_floating_point:
        return None
    values = widen(source.tensor().to(replay.device)).expand(output.got.shape)
    if dtype.is_floating_point and not torch.tensor(torch.inf).to(dtype).float().isinf():
        return values.abs() > largest(dtype)
    if is_inexact(dtype) or dtype == torch.bool:
        return None
    return ~((values > torch.iinfo(dtype).min - 1.0) & (values < torch.iinfo(dtype).max + 1.0))
