"""Faults that stay inside every element's bound, and show only when the elements are taken together."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.bound import Bound
from msprobe_lite.compare.numbers import MASK_LEVEL, epsilon, is_narrow, rounded, ulp
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.readout import Readout
from msprobe_lite.compare.replay import Replay
from msprobe_lite.operators.names import families, family
from msprobe_lite.records.call import Snapshot, leaves, short_name
from msprobe_lite.records.result import Status

# In standard errors. By Hoeffding's inequality, errors with fair signs pass it less than once in 10^7 outputs.
SIGNIFICANT = 6.0
# An update is wrong if, over and above rounding, it is off by this share.
UPDATE_GAIN = 0.01
_SAMPLE = 1 << 21
_NARROWER = (torch.bfloat16, torch.float16, torch.float32)
_ROUNDED_ONCE = families("add sub mul div sqrt")
# What a kernel may hold of a scalar, given its rounding: the scalar, its reciprocal, or its complement to 1.
# Dropout's kernels hold the share that is kept, whether they are given the scale or the rate.
_ScalarForm = Callable[[Callable[[float], float], float], float]
_SCALAR_FORMS: tuple[_ScalarForm, ...] = (
    lambda narrowed, scalar: narrowed(scalar),
    lambda narrowed, scalar: 1 / narrowed(1 / scalar),
    lambda narrowed, scalar: narrowed(1 / narrowed(1 / scalar)),
    lambda narrowed, scalar: 1 - narrowed(1 - scalar),
)

Verdict = tuple[Status, str]


@dataclass(frozen=True)
class Pool:
    replay: Replay
    output: Output
    got: Tensor
    reference: Tensor
    allowed: Tensor
    bound: Bound


class _Sample:
    """The elements that can tell something, flat. A few million are as good as all."""

    def __init__(self, pool: Pool) -> None:
        self.pool, self.dtype = pool, pool.output.got.dtype
        self._stride = (pool.got.numel() // _SAMPLE) | 1
        got, reference = self._thinned(pool.got), self._thinned(pool.reference)
        self._telling = got.isfinite() & reference.isfinite() & ((reference > MASK_LEVEL) | (got != reference))
        if pool.output.free is not None:
            self._telling &= ~self._thinned(pool.output.free)
        self.got, self.reference, self.allowed = map(self.of, (pool.got, pool.reference, pool.allowed))

    def of(self, tensor: Tensor) -> Tensor:
        return self._thinned(tensor)[self._telling]

    def peers(self) -> Iterator[Tensor]:
        for _, peer in self.pool.bound.stock_results():
            yield torch.where(self.of(peer).isfinite(), self.of(peer), self.reference)

    def gain(self, values: Tensor, along: Tensor) -> tuple[float, float]:
        """The part of the error that is proportional to `along`, and how many standard errors that is."""
        # From the rounded reference, because correct rounding has a gain too when many elements are alike.
        weights = along / self.allowed
        terms = weights * ((values - rounded(self.reference, self.dtype)) / self.allowed).nan_to_num(0, 0, 0)
        return float(terms.sum() / weights.square().sum()), float(terms.sum().abs() / terms.norm())

    def shared_gain(self, along: Tensor) -> float:
        """The most that torch's own kernels have."""
        return max(abs(self.gain(peer, along)[0]) for peer in self.peers())

    def _thinned(self, tensor: Tensor) -> Tensor:
        return tensor.flatten()[:: self._stride]


def _excess_gain(sample: _Sample, along: Tensor, limit: float) -> float:
    gain, significance = sample.gain(sample.got, along)
    if not (abs(gain) > limit and significance > SIGNIFICANT):
        return 0.0
    return gain if abs(gain) > limit + 2 * sample.shared_gain(along) else 0.0


def _scaled(sample: _Sample) -> Verdict | None:
    # In fp32 one factor that many elements share, such as a row's sum, may carry the whole of the working error.
    narrow = sample.dtype if is_narrow(sample.dtype) else sample.pool.bound.narrow_dtype
    if narrow is None or not (gain := _excess_gain(sample, sample.reference, epsilon(narrow))):
        return None
    return Status.ERROR, f"taken together, the elements are {1 + gain:.4g} times their right values"


def _wrong_update(sample: _Sample) -> Verdict | None:
    update = sample.pool.bound.update
    limit = max(UPDATE_GAIN, 2 * epsilon(sample.dtype))
    if update is None or not (gain := _excess_gain(sample, sample.of(update), limit)):
        return None
    return Status.ERROR, f"taken together, the updates are {max(1 + gain, 0):.3g} times their right size"


def _rounded_through_narrower(sample: _Sample) -> Verdict | None:
    for dtype in _NARROWER:
        if epsilon(dtype) <= epsilon(sample.dtype) or not torch.equal(rounded(sample.got, dtype), sample.got):
            continue
        error, size = (sample.got - sample.reference).abs(), sample.reference.abs()
        # Cancellation leaves few bits too, but then nowhere near the reference, in steps of the narrow dtype.
        lost = (error > 4 * ulp(size, sample.dtype)) & (sample.got != 0)
        near = error <= ulp(size, dtype)
        telling = len(sample.got[lost & near][:4096].unique()) >= 3 and near.double().mean() > 0.9
        if telling and not any(torch.equal(rounded(peer, dtype), peer) for peer in sample.peers()):
            status = Status.WARNING if dtype == sample.pool.bound.narrow_dtype else Status.ERROR
            return status, f"every element is a {short_name(dtype)} value, as if rounded through that dtype"
    return None


def _one_sided(sample: _Sample) -> Verdict | None:
    # In fp32 an approximation to a function leans one way by an ulp, and so does a rounded factor that all share.
    if not (is_narrow(sample.dtype) or _is_plain_elementwise(sample.pool)):
        return None
    side = _side_of_rounding(sample, sample.got)
    if not side or any(side == _side_of_rounding(sample, peer) for peer in sample.peers()):
        return None
    if is_narrow(sample.dtype) and _fits_rounded_scalars(sample):
        return None
    return Status.WARNING, f"the rounding is always {side}, a bias that builds up from layer to layer"


def _fits_rounded_scalars(sample: _Sample) -> bool:
    """Whether the values are correctly rounded once the call's scalars have been rounded to the output's dtype."""
    replay, label = sample.pool.replay, sample.pool.output.label

    def narrowed(scalar: float) -> float:
        return torch.tensor(scalar, dtype=torch.float64).to(sample.dtype).item()

    def is_scalar(recorded: object) -> bool:
        return isinstance(recorded, float) and recorded != 0

    def altered(form: _ScalarForm, recorded: Any, value: Any) -> Any:
        return form(narrowed, value) if is_scalar(recorded) else value

    if not any(is_scalar(value) for _, value in leaves(replay.call.arguments)):
        return False
    for form in _SCALAR_FORMS:
        outcome = replay.altered(partial(altered, form))
        if outcome is not None:
            due = rounded(sample.of(replay.value(outcome, label)), sample.dtype)
            if (sample.got == due).double().mean() > 0.95:
                return True
    return False


def _is_plain_elementwise(pool: Pool) -> bool:
    call = pool.replay.call
    full_sized = (
        isinstance(value, Snapshot) and value.values.shape == pool.got.shape for _, value in leaves(call.arguments)
    )
    return family(call.op) in _ROUNDED_ONCE and all(full_sized)


def _side_of_rounding(sample: _Sample, values: Tensor) -> str:
    reference = sample.reference
    inexact, misrounded = values != reference, values != rounded(reference, sample.dtype)
    if misrounded.sum() < inexact.sum() / 4 or len(reference[misrounded][:4096].unique()) < 32:
        return ""
    error = (values - reference)[inexact]
    outward = error * reference[inexact].sign()
    sides = {"toward zero": outward < 0, "away from zero": outward > 0, "down": error < 0, "up": error > 0}
    return next((side for side, holds in sides.items() if holds.double().mean() > 0.99), "")


_TESTS: tuple[Callable[[_Sample], Verdict | None], ...] = (
    _scaled,
    _wrong_update,
    _rounded_through_narrower,
    _one_sided,
)


def judge_pooled(pool: Pool) -> Verdict:
    if pool.got.is_complex() or pool.got.numel() < 3:
        return Status.PASS, ""
    sample = _Sample(pool)
    return next(filter(None, (test(sample) for test in _TESTS)), (Status.PASS, ""))


def _directions(pool: Pool) -> list[tuple[Tensor, float]]:
    """Along which the errors must not add up, each with the gain that is too much."""
    dtype, bound = pool.output.got.dtype, pool.bound
    narrow = dtype if is_narrow(dtype) else bound.narrow_dtype
    directions = [(pool.reference, epsilon(narrow))] if narrow else []
    return directions + ([] if bound.update is None else [(bound.update, max(UPDATE_GAIN, 2 * epsilon(dtype)))])


def gain_limits(pool: Pool) -> Iterator[tuple[Tensor, float]]:
    """Weights for the errors from the rounded reference, with which they sum to a gain, and its limit."""
    sample = _Sample(pool)
    for along, limit in _directions(pool):
        shared = sample.shared_gain(sample.of(along))
        scaled = (along / pool.allowed).nan_to_num(0, 0, 0).masked_fill(pool.reference <= MASK_LEVEL, 0)
        yield scaled / pool.allowed / scaled.square().sum(), limit + 2 * shared


def pooled_doubt(pool: Pool, error: Tensor, readout: Readout) -> Callable[[], bool]:
    """Whether any of the tests could find something, in finite elements. Each of these is a test's first condition."""
    got, reference, bound, dtype = pool.got, pool.reference, pool.bound, pool.output.got.dtype
    doubts: list[Callable[[], bool]] = []
    directions, one_sided = _directions(pool), is_narrow(dtype) or _is_plain_elementwise(pool)
    if directions or one_sided:
        excess = got - rounded(reference, dtype)
    for along, limit in directions:
        weights = (along / pool.allowed).masked_fill_((reference <= MASK_LEVEL) & (got == reference), 0)
        gain = readout.later((weights * (excess / pool.allowed)).sum() / weights.square().sum())
        doubts.append(lambda gain=gain, limit=limit: abs(gain()) > limit / 2)  # type: ignore[misc]
    if one_sided:
        misrounded, inexact = readout.later(excess.count_nonzero()), readout.later(error.count_nonzero())
        doubts.append(lambda: misrounded() >= max(32, inexact() / 8))
    narrower = [each for each in _NARROWER if epsilon(each) > epsilon(dtype)]
    if narrower:
        lost = readout.later((error / bound.ulp).max())
        misfits = [readout.later((pool.output.got.to(each) != pool.output.got).any()) for each in narrower]
        doubts.append(lambda: lost() > 4 and not all(misfit() for misfit in misfits))
    return lambda: any(doubt() for doubt in doubts)
