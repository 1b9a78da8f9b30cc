"""The rule for floating-point outputs: every element within its bound, and no fault in the elements pooled."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.bound import FIRST_DRAWS, Bound
from msprobe_lite.compare.causes import Evidence, with_cause
from msprobe_lite.compare.messages import describe, worst_index
from msprobe_lite.compare.modes import reducing_switch, saturated
from msprobe_lite.compare.non_finite import poisoned_inputs, unspecified_elements, works_in_tiles
from msprobe_lite.compare.numbers import all_finite, largest, rounded, same, widen
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.pictures import picture_of
from msprobe_lite.compare.pooled import Pool, judge_pooled
from msprobe_lite.compare.replay import Replay
from msprobe_lite.compare.sensitivity import Sensitivities
from msprobe_lite.operators.kinds import is_pointwise
from msprobe_lite.operators.releases import takes_either_side
from msprobe_lite.records.policy import Tolerance
from msprobe_lite.records.result import OutputResult, Status

RULE = "bound"
# Above this share of its bound an element is doubtful.
NEARLY_USED_UP = 0.8
# The sensitivity is a random estimate. It is sharpened, in these stages, for as long as any element is in doubt.
_DRAWS = (0, FIRST_DRAWS, 6, 16)


def judge_floating(
    replay: Replay, output: Output, sensitivities: Sensitivities, tolerance: Tolerance | None, exact: bool
) -> OutputResult:
    """An `exact` operator comes here only to have the user's tolerance applied."""
    got, reference = widen(output.got), widen(replay.value(replay.wide, output.label))
    reference = reference.to(got.dtype)
    if takes_either_side(replay.call.op, replay.call.device.versions, torch.__version__):
        reference = _nearer_side(replay, output.label, got, reference)
    bound = Bound(replay, output, reference, sensitivities)
    error = _error(replay, output, got, reference)
    if not (error <= bound.allowed(0)).all() and replay.flushed:
        error = torch.minimum(
            error, _error(replay, output, got, replay.value(replay.flushed, output.label).to(got.dtype))
        )
    if not all_finite(error) and not all(all_finite(snapshot.values) for snapshot in replay.tensors.values()):
        # Where torch's own kernel and the fp64 result disagree on what a NaN or an infinity gives, neither is the rule.
        for _, peer in bound.stock_results():
            error = error.masked_fill(error.isinf() & _is_alike(got, peer), 0)
    if tolerance is None:
        allowed, granted = _sharpened(bound, error), False
    else:
        allowed = _tolerated(tolerance, reference, bound)
        granted = tolerance.strict or exact or bool((error <= allowed).all())
        allowed = allowed if granted else torch.maximum(allowed, _sharpened(bound, error))
    used = error / allowed
    figures: dict[str, Any] = {"max_error": float(error.max()), "bound_used": float(used.max())}
    wrong = used > 1
    if not wrong.any() and tolerance is not None and (granted or not (error <= _sharpened(bound, error)).all()):
        return output.verdict(Status.PASS, "tolerance", **figures)
    if not wrong.any():
        status, message = judge_pooled(Pool(replay, output, got, reference, allowed, bound))
        if status is Status.PASS and figures["bound_used"] > NEARLY_USED_UP:
            worst = describe(output, used > NEARLY_USED_UP, worst_index(used), got, reference, allowed)
            status, message = Status.WARNING, f"within its bound, but only just: {worst.replace(' off,', ' near it,')}"
        if status is not Status.PASS:
            figures["picture"] = picture_of(replay, output, reference, used, allowed, NEARLY_USED_UP)
        return output.verdict(status, RULE, message, **figures)

    figures["picture"] = picture_of(replay, output, reference, used, allowed)
    message = describe(output, wrong, worst_index(used), got, _due(reference, output.got.dtype), allowed)
    if not granted and (excuse := _excuse(replay, output, bound, reference, error, allowed)):
        # What excuses single elements does not excuse a fault in all of them.
        status, pooled = judge_pooled(Pool(replay, output, got, reference, torch.maximum(allowed, error), bound))
        if status is Status.ERROR and not excuse.startswith("explained"):
            return output.verdict(status, RULE, f"{message}; {pooled}", outside=int(wrong.sum()), **figures)
        return output.verdict(Status.WARNING, RULE, f"{message}; {excuse}", outside=int(wrong.sum()), **figures)
    message = with_cause(message, Evidence(replay, output, reference, wrong))
    return output.verdict(Status.ERROR, RULE, message, outside=int(wrong.sum()), **figures)


def widest_bounds(
    replay: Replay, output: Output, sensitivities: Sensitivities, tolerance: Tolerance | None, *, excusing: bool
) -> tuple[Pool, Tensor]:
    """What any right device keeps to, whatever it gives: a pool with the allowed errors, and the expected values.

    Where `excusing`, that takes in what would be a Warning.
    """
    dtype, got = output.got.dtype, widen(output.got)
    reference = widen(replay.value(replay.wide, output.label)).to(got.dtype)
    bound, reduced = Bound(replay, output, reference, sensitivities), bool(reducing_switch(replay.call, dtype))
    allowed = reduce(torch.maximum, (bound.allowed(draws, reduced=excusing and reduced) for draws in _DRAWS))
    if tolerance is not None:
        tolerated = _tolerated(tolerance, reference, bound)
        allowed = tolerated if tolerance.strict else torch.maximum(allowed, tolerated)
    others = [replay.value(replay.flushed, output.label)] if replay.flushed else []
    if takes_either_side(replay.call.op, replay.call.device.versions, torch.__version__):
        others += _sides(replay, output.label)
    if excusing:
        others.append(torch.where((bound.peer - reference).abs() > allowed, bound.peer, reference))
    due = _due(reference, dtype)
    for other in others:
        allowed = allowed + (other - reference).abs().nan_to_num(0, 0)
    free = (reference.abs() - largest(dtype)).abs() <= allowed
    saturates = excusing and "saturation" in replay.call.device.modes
    if saturates or got.is_complex() or (poisoned_inputs(replay) and not is_pointwise(replay.call.op)):
        free |= ~due.isfinite()
    free |= False if output.free is None else output.free
    return Pool(replay, output, got, reference, allowed.masked_fill(free, math.inf), bound), due


def _is_alike(got: Tensor, peer: Tensor) -> Tensor:
    return same(got, peer) | (got.isfinite() & peer.isfinite())


def _tolerated(tolerance: Tolerance, reference: Tensor, bound: Bound) -> Tensor:
    return torch.maximum(tolerance.atol + tolerance.rtol * reference.abs().nan_to_num(0, 0), bound.ulp / 2)


def _due(reference: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where((nearest := rounded(reference, dtype)).isinf(), nearest, reference)


def _nearer_side(replay: Replay, label: str, got: Tensor, reference: Tensor) -> Tensor:
    for side in _sides(replay, label):
        reference = torch.where((got - side).abs() < (got - reference).abs(), side, reference)
    return reference


def _sides(replay: Replay, label: str) -> Iterator[Tensor]:
    point = replay.tensors["self"]
    for factor in (1 - 2**-50, 1 + 2**-50):
        beside = replay.altered(lambda recorded, value, by=factor: value * by if recorded is point else value)  # type: ignore[misc]
        if beside is not None:
            yield replay.value(beside, label)


def _error(replay: Replay, output: Output, got: Tensor, reference: Tensor) -> Tensor:
    """Infinite where a NaN or an infinity is out of place."""
    error = (got - reference).abs()
    if not all_finite(error):
        dtype = output.got.dtype
        if not got.is_complex():
            # An overflow stands for the first value out of range, which may be within the bound of a large reference.
            error = torch.where(got.isinf(), (got.sign() * largest(dtype) - reference).abs(), error)
        due = rounded(reference, dtype)
        error = error.nan_to_num(math.inf, math.inf).masked_fill(same(got, due), 0)
        error = error.masked_fill(unspecified_elements(replay, output, got, due), 0)
    return error if output.free is None else error.masked_fill(output.free, 0)


def _sharpened(bound: Bound, error: Tensor, *, reduced: bool = False) -> Tensor:
    allowed, in_doubt = bound.allowed(0), error.numel()
    for draws in _DRAWS:
        if draws:
            allowed = torch.maximum(allowed, bound.allowed(draws, reduced=reduced))
        before, in_doubt = in_doubt, int(((error > NEARLY_USED_UP * allowed) & error.isfinite()).sum())
        # Chance in the estimate puts few elements in doubt, and fewer with each stage. A fault does not go away.
        if not in_doubt or (draws > FIRST_DRAWS and in_doubt > max(before // 2, 100)):
            break
    return allowed


def _excuse(replay: Replay, output: Output, bound: Bound, reference: Tensor, error: Tensor, allowed: Tensor) -> str:
    """Why elements beyond the bound make a Warning and not an error."""
    if switch := saturated(replay.call, output.got, reference, error > allowed):
        return f"explained by {switch}"
    if (switch := reducing_switch(replay.call, output.got.dtype)) and (
        error <= _sharpened(bound, error, reduced=True)
    ).all():
        return f"explained by {switch}"
    got, right = widen(output.got), error <= allowed
    if works_in_tiles(replay.call.op) and (right | got.isnan()).all() and poisoned_inputs(replay):
        return "its inputs are not finite, and a kernel that works in tiles may spread that further"
    for device_type, peer in bound.stock_results():
        peers_error = (peer - reference).abs()
        # The bound grows with the value, so it shrinks beside a peer that has lost most of that.
        near = allowed * (peer.abs() / reference.abs()).nan_to_num(1).clamp(max=1)
        like_peer = same(got, peer) | (((got - peer).abs() <= near) & (peers_error > allowed / 2))
        # The very same kernel rounds elsewhere with another number of threads, but by as much.
        as_sloppy = error.norm() / 3 <= peers_error.nan_to_num(0, 0).norm() <= bound.size.norm() / 10
        if device_type == replay.call.device.type and as_sloppy:
            like_peer |= error <= allowed + bound.term_of(peer)
        if (like_peer | right).all():
            return f"torch's own {device_type} kernel is as far from the fp64 result"
    return ""
