"""Upstream's measures of one device's output against the reference."""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from msprobe_lite.compare.numbers import largest, ulp


class Limits(NamedTuple):
    small: float
    rtol: float
    atol: float
    # Keeps a ratio finite when the GPU's metric is 0.
    floor: float
    ulps: int
    accumulative_bound: float
    accumulative_balance: float


# Upstream has 1e-16 for three of its four 16-bit absolute tolerances, which fails correctly rounded values.
LIMITS = {
    torch.float16: Limits(2**-10, 2**-10, 2**-16, 2**-11, 1, 2**-8, 2**-20),
    torch.bfloat16: Limits(2**-10, 2**-8, 2**-16, 2**-8, 1, 2**-7, 2**-7),
    torch.float32: Limits(2**-20, 2**-20, 2**-30, 2**-14, 32, 2**-11, 2**-14),
}


def _share(hits: Tensor, among: Tensor) -> float:
    return int((hits & among).count_nonzero()) / max(int(among.count_nonzero()), 1)


class Metrics:
    """The arithmetic is in the reference's dtype, as upstream's is."""

    def __init__(self, device: Tensor, reference: Tensor, limits: Limits) -> None:
        self._dtype, self._limits, self._count = device.dtype, limits, device.numel()
        self._got, self._due = device.to(reference.dtype), reference
        self._epsilon = 2**-8 if device.dtype == torch.bfloat16 else torch.finfo(reference.dtype).eps
        self._size = reference.abs()
        self._error = (self._got - reference).abs_()

    @cached_property
    def _due_rounded(self) -> Tensor:
        return self._due.to(torch.float32 if self._dtype == torch.bfloat16 else self._dtype).to(self._due.dtype)

    @cached_property
    def _relative(self) -> Tensor:
        return self._error / (self._size + self._epsilon)

    @cached_property
    def _finite(self) -> Tensor:
        return (self._got.abs() < math.inf) & (self._due_rounded.abs() < math.inf)

    @cached_property
    def _small(self) -> Tensor:
        return self._finite & (self._size <= self._limits.small)

    @cached_property
    def _normal(self) -> Tensor:
        return self._finite & ~self._small

    @cached_property
    def _normal_relative(self) -> Tensor:
        return torch.where(self._normal, self._relative, 0)

    @cached_property
    def _ulps(self) -> Tensor:
        # The same infinity or NaN on both sides is no error.
        agreed = (self._got == self._due) | (self._got.isnan() & self._due.isnan())
        gaps = ulp(self._size.double().masked_fill(self._size == 0, 1), self._dtype)
        return (self._error / gaps).masked_fill_(agreed, 0)

    def rel_fail_rate(self) -> float:
        return _share(self._relative > self._limits.rtol, self._normal)

    def abs_fail_rate(self) -> float:
        return _share(self._error > self._limits.atol, self._small)

    small_fail_rate = abs_fail_rate

    def nonfinite_fail_rate(self) -> float:
        if self._finite.all():
            return 0.0
        limit = largest(self._dtype)
        gap = (self._got.clamp(-limit, limit) - self._due_rounded.clamp(-limit, limit)).abs()
        near = gap / (self._size + self._epsilon) <= self._limits.rtol
        return _share(~(near | (self._got.isnan() & self._due.isnan())), ~self._finite)

    def rmse(self) -> float:
        squares, normal = float(torch.where(self._normal, self._error, 0).square_().sum()), int(self._normal.sum())
        return math.sqrt(squares / self._count * (self._count / (normal + 0.0001) + 0.0001))

    def max_rel(self) -> float:
        return float(self._normal_relative.max())

    def mean_rel(self) -> float:
        return float(self._normal_relative.sum()) / max(int(self._normal.sum()), 1)

    def balance(self) -> float:
        above, below = (self._got > self._due_rounded).count_nonzero(), (self._got < self._due_rounded).count_nonzero()
        return abs(int(above) - int(below)) / self._count

    def ulp_mean(self) -> float:
        return float(self._ulps.mean())

    def ulp_share(self) -> float:
        return int((self._ulps > self._limits.ulps).count_nonzero()) / self._count

    def within_thousandth(self) -> float:
        return int((self._relative < 1e-3).count_nonzero()) / self._count
