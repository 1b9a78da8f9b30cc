"""Finds faults that stay within every element's bound, and show only when the elements are tested together.

Each test has two stages. `is_suspect` needs only a few sums, and runs both in the fast path and in the full check.
`confirm` may run torch's own kernel, and runs only in the full check, for a suspect.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.compare.batched_read import BatchedRead
from msprobe_lite.compare.floats import epsilon, is_low_precision, round_to, ulp
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay.operator import Replay
from msprobe_lite.compare.tolerance.bound import Bound
from msprobe_lite.records.call import TensorSnapshot, torch_name
from msprobe_lite.records.result import Status
from msprobe_lite.records.tree import leaves
from msprobe_lite.util.precision import MASK_LEVEL

# In standard errors. By Hoeffding's inequality, unbiased errors exceed it less than once in 10^7 outputs.
SIGNIFICANCE = 6.0
# An update is wrong if it is off by this share, beyond its rounding.
_UPDATE_GAIN = 0.01
_MAX_SAMPLE = 1 << 21
_INTERMEDIATE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# An element that is off by more ulps than this has lost precision.
_LOST_ULPS = 4
# Fewer different values than this may all round to one side by chance.
_MIN_MISROUNDED = 32
# What a kernel may keep of a scalar after rounding: the scalar, its reciprocal, or its complement to 1.
# Dropout's kernels keep the probability of keeping an element, whether they are given the scale or the rate.
_ScalarForm = Callable[[Callable[[float], float], float], float]
_SCALAR_FORMS: tuple[_ScalarForm, ...] = (
    lambda rounded, scalar: rounded(scalar),
    lambda rounded, scalar: 1 / rounded(1 / scalar),
    lambda rounded, scalar: rounded(1 / rounded(1 / scalar)),
    lambda rounded, scalar: 1 - rounded(1 - scalar),
)


@dataclass(frozen=True)
class ComparedOutput:
    """A floating-point output beside its reference. The tensors are in fp64 and have the output's shape."""

    replay: Replay
    output: Output
    got: Tensor
    reference: Tensor
    error: Tensor
    allowed: Tensor
    bound: Bound


class Bias(NamedTuple):
    """What a bias test has found."""

    status: Status
    message: str


def check_bias(compared: ComparedOutput) -> Bias | None:
    """Return the first bias that the tests find, or None."""
    tests = _start_tests(_Sample(compared, usable_only=True), BatchedRead())
    return next((bias for test in tests if test.is_suspect() and (bias := test.confirm())), None)


def may_be_biased(compared: ComparedOutput, batch: BatchedRead) -> Callable[[], bool]:
    """Start the tests on an output whose elements are all finite and specified, without waiting for the device.

    The function that is returned gives False if `check_bias` would find nothing.
    """
    got = compared.output.got
    if got.is_cpu and torch.equal(got, compared.reference.to(dtype=got.dtype)):
        return lambda: False  # every test looks for elements that are not correctly rounded
    tests = list(_start_tests(_Sample(compared, usable_only=False), batch))
    return lambda: any(test.is_suspect() for test in tests)


def gain_limits(compared: ComparedOutput) -> list[tuple[Tensor, float]]:
    """Return each gain test as the weights with which the errors add up to the gain, and the limit of that."""
    sample, limits = _Sample(compared, usable_only=True), []
    for gain in _gains_to_test(compared):
        scaled = (gain.direction / compared.allowed).nan_to_num(0, 0, 0)
        scaled = scaled.masked_fill(compared.reference <= MASK_LEVEL, 0)
        limit = _GainTest(sample, BatchedRead(), gain).limit_beside_peers()
        limits.append((scaled / compared.allowed / scaled.square().sum(), limit))
    return limits


class _Sample:
    """The elements that the tests look at. A few million say as much as all of them.

    With `usable_only`, the elements that are not finite, are ignored, or hold a correct mask value are dropped. That
    waits for the device.
    """

    def __init__(self, compared: ComparedOutput, *, usable_only: bool) -> None:
        self.compared, self.dtype = compared, compared.output.got.dtype
        self._stride = (compared.got.numel() // _MAX_SAMPLE) | 1
        self._usable: Tensor | None = None
        self.got, self.reference = self.select(compared.got), self.select(compared.reference)
        if usable_only and not compared.got.is_complex():
            usable = self.got.isfinite() & self.reference.isfinite() & ~self.is_mask()
            ignored = compared.output.ignored
            self._usable = usable if ignored is None else usable & ~self.select(ignored)
            self.got, self.reference = self.got[self._usable], self.reference[self._usable]

    def select(self, tensor: Tensor) -> Tensor:
        """Return the sampled elements of a tensor that has the output's shape."""
        tensor = tensor if self._stride == 1 else tensor.flatten()[:: self._stride]
        return tensor if self._usable is None else tensor[self._usable]

    def is_mask(self) -> Tensor:
        """Return where the output correctly holds a mask value, which says nothing about its arithmetic."""
        return (self.reference <= MASK_LEVEL) & (self.got == self.reference)

    @cached_property
    def nearest(self) -> Tensor:
        """The correctly rounded reference."""
        return round_to(self.reference, self.dtype)

    def peers(self) -> Iterator[Tensor]:
        """Yield the sampled outputs of torch's own kernels, with the reference where they are not finite."""
        for _, peer in self.compared.bound.torch_outputs():
            sampled = self.select(peer)
            yield torch.where(sampled.isfinite(), sampled, self.reference)


class _BiasTest(ABC):
    """A test of one sample. Its constructor adds the sums that `is_suspect` needs to a batch."""

    @abstractmethod
    def is_suspect(self) -> bool:
        """Return False if the sums rule the bias out."""

    @abstractmethod
    def confirm(self) -> Bias | None:
        """Return the bias of a suspect sample, unless chance or torch's own kernel explains it."""


class _Gain(NamedTuple):
    """A direction in which the errors must not add up."""

    direction: Tensor
    limit: float
    # Gives the message, from the factor by which the output is too large in that direction.
    describe: Callable[[float], str]


class _GainTest(_BiasTest):
    """Finds an error that is proportional to the result, or to an in-place update."""

    def __init__(self, sample: _Sample, batch: BatchedRead, gain: _Gain) -> None:
        self._sample, self._tested = sample, gain
        self._allowed = sample.select(sample.compared.allowed)
        self._weights = sample.select(gain.direction) / self._allowed
        if sample.compared.bound.may_have_masks:
            self._weights.masked_fill_(sample.is_mask(), 0)
        self._total_weight = (self._weights * self._weights).sum()
        self._terms = self._terms_of(sample.got)
        self._gain = batch.defer(self._terms.sum() / self._total_weight)

    def is_suspect(self) -> bool:
        """Return whether the gain is above the limit."""
        return bool(abs(self._gain()) > self._tested.limit)

    def confirm(self) -> Bias | None:
        """Return an error if the gain is significant, and well above that of torch's own kernels."""
        is_significant = self._terms.sum().abs() / self._terms.norm() > SIGNIFICANCE
        if is_significant and abs(self._gain()) > self.limit_beside_peers():
            return Bias(Status.ERROR, self._tested.describe(1 + self._gain()))
        return None

    def limit_beside_peers(self) -> float:
        """Return the limit, raised by twice the largest gain of torch's own kernels."""
        gains = (float(self._terms_of(peer).sum() / self._total_weight) for peer in self._sample.peers())
        return self._tested.limit + 2 * max(map(abs, gains))

    def _terms_of(self, values: Tensor) -> Tensor:
        # From the rounded reference, because correct rounding has a gain too when many elements are equal.
        return (values - self._sample.nearest).div_(self._allowed).nan_to_num_(0, 0, 0).mul_(self._weights)


class _LostPrecisionTest(_BiasTest):
    """Finds an output that was rounded to a dtype with less precision on the way."""

    def __init__(self, sample: _Sample, batch: BatchedRead, dtypes: list[torch.dtype]) -> None:
        self._sample, compared = sample, sample.compared
        self._ulps = sample.select(compared.error) / sample.select(compared.bound.ulp)
        self._max_ulps = batch.defer(self._ulps.max())
        got = sample.select(compared.output.got)
        self._needs_more_bits = {dtype: batch.defer_optional(partial(_needs_more_bits, dtype), got) for dtype in dtypes}

    def is_suspect(self) -> bool:
        """Return whether some element has lost precision, and all of them fit one of the dtypes."""
        return bool(self._max_ulps() > _LOST_ULPS and self._fitting_dtypes())

    def confirm(self) -> Bias | None:
        """Return an error if the elements are the reference rounded to such a dtype, or a Warning if inputs have it."""
        sample = self._sample
        error, lost = sample.select(sample.compared.error), (self._ulps > _LOST_ULPS) & (sample.got != 0)
        for dtype in self._fitting_dtypes():
            # Cancellation leaves few bits too, but then the values are not within one step of the reference.
            near = error <= ulp(sample.reference.abs(), dtype)
            is_clear = _count_distinct(sample.got[lost & near]) >= 3 and near.double().mean() > 0.9
            if is_clear and not any(torch.equal(round_to(peer, dtype), peer) for peer in sample.peers()):
                status = Status.WARNING if dtype == sample.compared.bound.low_precision_dtype else Status.ERROR
                return Bias(status, f"every element is a {torch_name(dtype)} value, as if rounded through that dtype")
        return None

    def _fitting_dtypes(self) -> list[torch.dtype]:
        return [dtype for dtype, needs_more_bits in self._needs_more_bits.items() if not needs_more_bits()]


class _OneSidedRoundingTest(_BiasTest):
    """Finds an output that is always rounded in one direction, as truncation does."""

    def __init__(self, sample: _Sample, batch: BatchedRead) -> None:
        self._sample = sample
        self._is_often_misrounded = self._defer_often_misrounded(sample.got, batch)

    def is_suspect(self) -> bool:
        """Return whether many elements are not the nearest value."""
        return self._is_often_misrounded()

    def confirm(self) -> Bias | None:
        """Return a Warning if nearly all errors have one direction, unless torch's kernel or a scalar explains it."""
        if not (direction := self._direction_of(self._sample.got)):
            return None
        for peer in self._sample.peers():
            if self._defer_often_misrounded(peer, BatchedRead())() and self._direction_of(peer) == direction:
                return None
        if is_low_precision(self._sample.dtype) and _matches_rounded_scalars(self._sample):
            return None
        return Bias(Status.WARNING, f"the rounding is always {direction}, a bias that builds up from layer to layer")

    def _defer_often_misrounded(self, values: Tensor, batch: BatchedRead) -> Callable[[], bool]:
        misrounded = batch.defer((values != self._sample.nearest).count_nonzero())
        inexact = batch.defer_optional(lambda each: (each != self._sample.reference).count_nonzero(), values)
        return lambda: bool(misrounded() >= _MIN_MISROUNDED and misrounded() >= inexact() / 4)

    def _direction_of(self, values: Tensor) -> str:
        reference = self._sample.reference
        if _count_distinct(reference[values != self._sample.nearest]) < _MIN_MISROUNDED:
            return ""
        inexact = values != reference
        error = (values - reference)[inexact]
        outward = error * reference[inexact].sign()
        directions = {"toward zero": outward < 0, "away from zero": outward > 0, "down": error < 0, "up": error > 0}
        return next((name for name, holds in directions.items() if holds.double().mean() > 0.99), "")


def _start_tests(sample: _Sample, batch: BatchedRead) -> Iterator[_BiasTest]:
    """Yield the tests that apply to the sample, the most serious first."""
    compared, dtype = sample.compared, sample.dtype
    if compared.got.is_complex() or compared.got.numel() < 3 or not sample.got.numel():
        return
    for gain in _gains_to_test(compared):
        yield _GainTest(sample, batch, gain)
    if dtypes := [each for each in _INTERMEDIATE_DTYPES if epsilon(each) > epsilon(dtype)]:
        yield _LostPrecisionTest(sample, batch, dtypes)
    # In fp32, a function's approximation or a rounded factor that all elements share is off to one side by an ulp.
    if is_low_precision(dtype) or _is_one_ieee_operation(compared):
        yield _OneSidedRoundingTest(sample, batch)


def _gains_to_test(compared: ComparedOutput) -> Iterator[_Gain]:
    dtype, bound = compared.output.got.dtype, compared.bound
    # In fp32, one factor that many elements share, such as a row's sum, may carry all of the working error.
    if low_precision := dtype if is_low_precision(dtype) else bound.low_precision_dtype:
        # Terms that underflow to 0 make the whole result smaller.
        underflow = bound.gradient_underflow and float(bound.gradient_underflow / bound.size.mean())
        yield _Gain(
            compared.reference,
            max(epsilon(low_precision), underflow),
            lambda factor: f"taken together, the elements are {factor:.4g} times their right values",
        )
    if bound.update is not None:
        yield _Gain(
            bound.update,
            max(_UPDATE_GAIN, 2 * epsilon(dtype)),
            lambda factor: f"taken together, the updates are {max(factor, 0):.3g} times their right size",
        )


def _is_one_ieee_operation(compared: ComparedOutput) -> bool:
    """Return whether each element is one correctly rounded operation, on operands that no other element shares."""
    return compared.replay.spec.error.rounds_once and all(
        isinstance(value, TensorSnapshot) and value.values.shape == compared.got.shape
        for _, value in leaves(compared.replay.call.arguments)
    )


def _matches_rounded_scalars(sample: _Sample) -> bool:
    """Return whether the values are correctly rounded, once the call's scalars are rounded to the output's dtype."""
    replay, label = sample.compared.replay, sample.compared.output.label

    def round_scalar(scalar: float) -> float:
        return torch.tensor(scalar, dtype=torch.float64).to(sample.dtype).item()

    def is_scalar(recorded: object) -> bool:
        return isinstance(recorded, float) and recorded != 0

    def perturb(form: _ScalarForm, recorded: Any, value: Any) -> Any:
        return form(round_scalar, value) if is_scalar(recorded) else value

    if not any(is_scalar(value) for _, value in leaves(replay.call.arguments)):
        return False
    for form in _SCALAR_FORMS:
        if (outputs := replay.perturbed(partial(perturb, form))) is not None:
            expected = round_to(sample.select(replay.value(outputs, label)), sample.dtype)
            if (sample.got == expected).double().mean() > 0.95:
                return True
    return False


def _needs_more_bits(dtype: torch.dtype, values: Tensor) -> Tensor:
    return (values.to(dtype=dtype) != values).any()


def _count_distinct(values: Tensor) -> int:
    """Return how many different values there are among the first few thousand."""
    return len(values[:4096].unique())
