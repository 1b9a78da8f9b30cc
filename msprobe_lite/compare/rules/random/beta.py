"""Computes the regularized incomplete beta function, which torch lacks."""

import torch
from torch import Tensor

# The continued fraction needs about the root of its larger parameter in steps.
_MAX_STEPS = 10_000
_PRECISION = 1e-10


def incomplete_beta(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """Return the probability that a beta variable with the parameters `a` and `b` is at most `x`. All are fp64."""
    # The fraction converges quickly below the mean, and above it the parameters can change places.
    is_mirrored = x > (a + 1) / (a + b + 2)
    a, b, x = torch.where(is_mirrored, b, a), torch.where(is_mirrored, a, b), torch.where(is_mirrored, 1 - x, x)
    factor = (a * x.log() + b * (-x).log1p() + (a + b).lgamma() - a.lgamma() - b.lgamma()).exp() / a
    # Lentz's method: each step multiplies the value by the ratios of successive numerators and denominators.
    upper, lower = torch.ones_like(x), 1 / (1 - (a + b) * x / (a + 1))
    value = lower
    for m in range(1, _MAX_STEPS):
        even = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        for term in (even, odd):
            upper, lower = 1 + term / upper, 1 / (1 + term * lower)
            value = value * upper * lower
        if not ((upper * lower - 1).abs() > _PRECISION).any():
            break
    return torch.where(is_mirrored, 1 - factor * value, factor * value)
