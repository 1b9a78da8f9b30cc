"""Upstream's measures of one device's output against the reference."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from msprobe_lite.compare.numbers import largest, ulp
from msprobe_lite.compare.readout import Readout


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


# Gives each device's figure, once the readout has been made.
Figure = Callable[[], list[float]]


class Metrics:
    """Of one or two devices at once. The arithmetic is in the reference's dtype, as upstream's is."""

    def __init__(self, devices: list[Tensor], reference: Tensor, limits: Limits, readout: Readout) -> None:
        self._dtype, self._limits, self._count, self._later = devices[0].dtype, limits, len(reference), readout.later
        self._got, self._due = torch.stack(devices).to(reference.dtype), reference
        self._epsilon = 2**-8 if self._dtype == torch.bfloat16 else torch.finfo(reference.dtype).eps
        self._size = reference.abs()
        self._error = (self._got - reference).abs_()

    @cached_property
    def _due_rounded(self) -> Tensor:
        return self._due if self._dtype == torch.bfloat16 else self._due.to(self._dtype).to(self._due.dtype)

    @cached_property
    def _relative(self) -> Tensor:
        return self._error / (self._size + self._epsilon)

    @cached_property
    def _finite(self) -> Tensor:
        return torch.maximum(self._got.abs(), self._due_rounded.abs()) < math.inf

    @cached_property
    def _small(self) -> Tensor:
        return self._finite & (self._size <= self._limits.small)

    @cached_property
    def _normal(self) -> Tensor:
        return self._finite ^ self._small

    @cached_property
    def _normal_relative(self) -> Tensor:
        return torch.where(self._normal, self._relative, 0)

    @cached_property
    def _smalls(self) -> Figure:
        return self._counted(self._small)

    @cached_property
    def _normals(self) -> Figure:
        return self._counted(self._normal)

    @cached_property
    def _ulps(self) -> Tensor:
        # The same infinity or NaN on both sides is no error.
        agreed = (self._got == self._due) | (self._got.isnan() & self._due.isnan())
        gaps = ulp(self._size.double().masked_fill(self._size == 0, 1), self._dtype)
        return (self._error / gaps).masked_fill_(agreed, 0)

    def _counted(self, hits: Tensor) -> Figure:
        return self._later(hits.sum(1))

    def _share(self, part: Figure, whole: Figure | None = None) -> Figure:
        if whole is None:
            return lambda: [amount / self._count for amount in part()]
        return lambda: [amount / max(count, 1) for amount, count in zip(part(), whole(), strict=True)]

    def rel_fail_rate(self) -> Figure:
        return self._share(self._counted(self._normal_relative > self._limits.rtol), self._normals)

    def abs_fail_rate(self) -> Figure:
        return self._share(self._counted((self._error > self._limits.atol) & self._small), self._smalls)

    small_fail_rate = abs_fail_rate

    def nonfinite_fail_rate(self) -> Figure:
        smalls, normals = self._smalls, self._normals

        def rates() -> list[float]:
            others = [self._count - small - normal for small, normal in zip(smalls(), normals(), strict=True)]
            if not any(others):
                return [0.0] * len(others)
            limit = largest(self._dtype)
            gap = (self._got.clamp(-limit, limit) - self._due_rounded.clamp(-limit, limit)).abs()
            near = gap / (self._size + self._epsilon) <= self._limits.rtol
            wrong = ~(near | self._finite | (self._got.isnan() & self._due.isnan()))
            return self._share(self._counted(wrong), lambda: others)()

        return rates

    def rmse(self) -> Figure:
        squares, normals = self._later(torch.where(self._normal, self._error, 0).square_().sum(1)), self._normals
        return lambda: [
            math.sqrt(total / self._count * (self._count / (normal + 0.0001) + 0.0001))
            for total, normal in zip(squares(), normals(), strict=True)
        ]

    def max_rel(self) -> Figure:
        return self._later(self._normal_relative.amax(1))

    def mean_rel(self) -> Figure:
        return self._share(self._later(self._normal_relative.sum(1)), self._normals)

    def balance(self) -> Figure:
        sides = self._later((self._got - self._due_rounded).sign_().sum(1, dtype=torch.float64))
        return self._share(lambda: [abs(excess) for excess in sides()])

    def ulp_max(self) -> Figure:
        return self._later(self._ulps.amax(1))

    def ulp_mean(self) -> Figure:
        return self._later(self._ulps.mean(1))

    def ulp_share(self) -> Figure:
        return self._share(self._counted(self._ulps > self._limits.ulps))

    def within(self, relative_error: float) -> Figure:
        return self._share(self._counted(self._relative < relative_error))

    def within_thousandth(self) -> Figure:
        return self.within(1e-3)
