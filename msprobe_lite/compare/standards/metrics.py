"""Measures a device's output against the reference, with upstream's formulas."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from msprobe_lite.compare.batched_read import BatchedRead
from msprobe_lite.compare.floats import max_finite, ulp


class Limits(NamedTuple):
    """Upstream's thresholds for one dtype."""

    # An expected value up to this size is "small", and is held to `atol`. Any other finite one is held to `rtol`.
    small: float
    rtol: float
    atol: float
    # Keeps a ratio finite when the peer's figure is 0.
    floor: float
    # `ulp_share` counts the elements that are off by more than this.
    ulps: int
    accumulative_bound: float
    accumulative_balance: float


# Upstream has 1e-16 for three of its four 16-bit absolute tolerances, which fails correctly rounded values.
LIMITS = {
    torch.float16: Limits(2**-10, 2**-10, 2**-16, 2**-11, 1, 2**-8, 2**-20),
    torch.bfloat16: Limits(2**-10, 2**-8, 2**-16, 2**-8, 1, 2**-7, 2**-7),
    torch.float32: Limits(2**-20, 2**-20, 2**-30, 2**-14, 32, 2**-11, 2**-14),
}

# Reads the batch, and gives each device's figure.
DeferredFigure = Callable[[], list[float]]


class _Classes(NamedTuple):
    """The errors of the small elements and of the normal ones, each with zeros for all others, and their numbers."""

    # None if no element is small.
    small_error: Tensor | None
    normal_error: Tensor
    normal_relative: Tensor
    small_count: DeferredFigure
    normal_count: DeferredFigure


def _is_above(values: Tensor, limit: float) -> Tensor:
    """Return 1 where a value is above the limit and 0 elsewhere, in the same dtype. A CPU is much slower at bools."""
    return torch.gt(values, float(limit), out=torch.empty_like(values))


def _count_dtype(hits: Tensor) -> torch.dtype:
    """Return a dtype in which the sum of these ones, zeros and minus ones is exact."""
    return hits.dtype if hits.is_floating_point() and hits.numel() <= 1 << 24 else torch.float64


class Metrics:
    """Measures the flat outputs of one or two devices at once, in the reference's dtype as upstream does.

    Each public method is named after the figure that it adds to the batch. "Normal" elements are finite and not small.
    """

    def __init__(self, devices: list[Tensor], reference: Tensor, limits: Limits, batch: BatchedRead) -> None:
        self._dtype, self._limits, self._defer = devices[0].dtype, limits, batch.defer
        self._length, self._device_count = reference.numel(), len(devices)
        self._got, self._reference = torch.stack(devices).type_as(reference), reference
        self._epsilon = 2**-8 if self._dtype == torch.bfloat16 else torch.finfo(reference.dtype).eps
        self._size = reference.abs()
        self._error = (self._got - reference).abs_()
        # Masks take most of the time. A CPU can look at the values without waiting, and then leaves out needless ones.
        self._is_all_finite = self._is_all_normal = False
        if reference.is_cpu:
            smallest, largest = self._size.aminmax()
            self._is_all_finite = largest.item() <= max_finite(self._dtype) and math.isfinite(self._error.sum().item())
            self._is_all_normal = self._is_all_finite and smallest.item() > limits.small

    @cached_property
    def _rounded_reference(self) -> Tensor:
        if self._dtype == torch.bfloat16:
            return self._reference
        return self._reference.to(dtype=self._dtype).type_as(self._reference)

    @cached_property
    def _finite(self) -> Tensor:
        return torch.maximum(self._got.abs(), self._rounded_reference.abs()) < math.inf

    @cached_property
    def _classes(self) -> _Classes:
        error, size, devices = self._error, self._size, self._device_count
        counts: tuple[DeferredFigure, DeferredFigure]
        if self._is_all_normal:
            counts = (lambda: [0] * devices), (lambda: [self._length] * devices)
            return _Classes(None, error, error / (size + self._epsilon), *counts)
        if self._is_all_finite:
            normal = _is_above(size, self._limits.small)
            normal_error, normals = error * normal, self._defer(normal.sum(dtype=_count_dtype(normal)))
            counts = (lambda: [self._length - normals()] * devices), (lambda: [normals()] * devices)
            return _Classes(error - normal_error, normal_error, normal_error / (size + self._epsilon), *counts)
        small = self._finite & (size <= self._limits.small)
        normal = self._finite ^ small
        errors = error.where(small, 0), error.where(normal, 0), (error / (size + self._epsilon)).where(normal, 0)
        return _Classes(*errors, self._count_of(small), self._count_of(normal))

    @cached_property
    def _ulps(self) -> Tensor:
        size = self._size.double()
        # A zero has the spacing of 1.
        ulps = self._error / ulp(size if self._is_all_normal else size.clone().eq_(0.0).add_(size), self._dtype)
        if self._is_all_finite:
            return ulps
        # The same infinity or NaN on both sides is no error.
        return ulps.masked_fill_((self._got == self._reference) | (self._got.isnan() & self._reference.isnan()), 0)

    def _count_of(self, hits: Tensor) -> DeferredFigure:
        return self._defer(hits.sum(1, dtype=_count_dtype(hits)))

    def _zeros(self) -> list[float]:
        return [0.0] * self._device_count

    def _share(self, part: DeferredFigure, whole: DeferredFigure | None = None) -> DeferredFigure:
        if whole is None:
            return lambda: [amount / self._length for amount in part()]
        return lambda: [amount / max(count, 1) for amount, count in zip(part(), whole(), strict=True)]

    def rel_fail_rate(self) -> DeferredFigure:
        """Measure the share of the normal elements whose relative error is above `rtol`."""
        classes = self._classes
        return self._share(self._count_of(_is_above(classes.normal_relative, self._limits.rtol)), classes.normal_count)

    def abs_fail_rate(self) -> DeferredFigure:
        """Measure the share of the small elements whose error is above `atol`."""
        if (error := self._classes.small_error) is None:
            return self._zeros
        return self._share(self._count_of(_is_above(error, self._limits.atol)), self._classes.small_count)

    small_fail_rate = abs_fail_rate

    def nonfinite_fail_rate(self) -> DeferredFigure:
        """Measure the share of the non-finite elements that do not match the reference."""
        if self._is_all_finite:
            return self._zeros
        smalls, normals = self._classes.small_count, self._classes.normal_count

        def rates() -> list[float]:
            others = [self._length - small - normal for small, normal in zip(smalls(), normals(), strict=True)]
            if not any(others):
                return self._zeros()
            limit = max_finite(self._dtype)
            gap = (self._got.clamp(-limit, limit) - self._rounded_reference.clamp(-limit, limit)).abs()
            near = gap / (self._size + self._epsilon) <= self._limits.rtol
            wrong = ~(near | self._finite | (self._got.isnan() & self._reference.isnan()))
            return self._share(self._count_of(wrong), lambda: others)()

        return rates

    def rmse(self) -> DeferredFigure:
        """Measure the root mean square error of the normal elements, with upstream's correction for their number."""
        error = self._classes.normal_error
        squares, normals = self._defer((error * error).sum(1)), self._classes.normal_count
        return lambda: [
            math.sqrt(total / self._length * (self._length / (normal + 0.0001) + 0.0001))
            for total, normal in zip(squares(), normals(), strict=True)
        ]

    def max_rel(self) -> DeferredFigure:
        """Measure the largest relative error of a normal element."""
        return self._defer(self._classes.normal_relative.amax(1))

    def mean_rel(self) -> DeferredFigure:
        """Measure the mean relative error of the normal elements."""
        return self._share(self._defer(self._classes.normal_relative.sum(1)), self._classes.normal_count)

    def balance(self) -> DeferredFigure:
        """Measure by what share of the elements the errors of one sign outnumber those of the other."""
        sides = self._count_of((self._got - self._rounded_reference).sign_())
        return self._share(lambda: [abs(excess) for excess in sides()])

    def ulp_max(self) -> DeferredFigure:
        """Measure the largest error in ulps."""
        return self._defer(self._ulps.amax(1))

    def ulp_mean(self) -> DeferredFigure:
        """Measure the mean error in ulps."""
        return self._defer(self._ulps.mean(1))

    def ulp_share(self) -> DeferredFigure:
        """Measure the share of the elements that are off by more than `ulps`."""
        return self._share(self._count_of(_is_above(self._ulps, self._limits.ulps)))

    def within(self, relative_error: float) -> DeferredFigure:
        """Measure the share of the elements whose relative error is below `relative_error`."""
        return self._share(self._count_of(self._error / (self._size + self._epsilon) < relative_error))

    def within_thousandth(self) -> DeferredFigure:
        """Measure the share of the elements whose relative error is below 0.001."""
        return self.within(1e-3)
