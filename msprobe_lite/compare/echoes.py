"""Finds random numbers that come twice: within one draw, or in two draws one after the other."""

from typing import NamedTuple

import torch
from torch import Tensor

_SAMPLE = 1 << 20
# In standard errors, and as the least share of the numbers that must come again.
_SIGNIFICANT, _LEAST_SHARE = 8.0, 0.2


def _centred(draw: Tensor, length: int) -> tuple[Tensor, float]:
    """With a mean square of 1, and how much one element tells: a rare 0 among many 1s tells little."""
    series = draw.flatten()[:length].double().nan_to_num(0, 0, 0)
    series = series - series.mean()
    series = series / series.square().mean().sqrt()
    return series, 1 / float(series.pow(4).mean())


class Echo(NamedTuple):
    shift: int
    # Of the elements that the shift lays over each other, how many hold the same random number.
    share: float


def echo(later: Tensor, earlier: Tensor | None = None) -> Echo | None:
    """Where `later` repeats `earlier`, or itself, by cross-correlation at every shift."""
    second, weight = _centred(later, _SAMPLE)
    first, other_weight = (second, weight) if earlier is None else _centred(earlier, 8 * _SAMPLE)
    if not (weight > 0 and other_weight > 0):
        return None  # a constant draw is for the test of the distribution
    size = -(len(first) + len(second)) // 1024 * -1024  # a length with small factors is quick
    sums = torch.fft.irfft(torch.fft.rfft(first, size) * torch.fft.rfft(second, size).conj(), size)
    shifts = torch.arange(size, device=sums.device)
    shifts = torch.where(shifts < len(first), shifts, shifts - size)
    overlap = ((len(first) - shifts).clamp(max=len(second)) - (-shifts).clamp(min=0)).clamp(min=1)
    correlation = sums / overlap
    telling = overlap * min(weight, other_weight)
    found = (
        (correlation > _LEAST_SHARE) & (correlation * telling.sqrt() > _SIGNIFICANT) & (telling > 64) & (overlap > 1)
    )
    if earlier is None:
        found &= shifts > 0
    best = torch.where(found, sums, 0).argmax()
    return Echo(int(shifts[best]), min(float(correlation[best]), 1.0)) if found.any() else None
