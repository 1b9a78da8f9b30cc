"""Finds random numbers that come twice: within one draw, or in two consecutive draws."""

from typing import NamedTuple

import torch
from torch import Tensor

_MAX_SAMPLE = 1 << 20
# A correlation counts if it is this many standard errors, and if at least this share of the numbers repeats.
_SIGNIFICANCE, _MIN_SHARE = 8.0, 0.2
# Below this many informative elements, the correlation is far from normally distributed.
_MIN_OVERLAP = 64


class Repeat(NamedTuple):
    """A shift at which one draw repeats another."""

    shift: int
    # The share of the overlapping elements that hold the same random number.
    share: float


def find_repeat(later: Tensor, earlier: Tensor | None = None) -> Repeat | None:
    """Return where `later` repeats `earlier`, or itself, by cross-correlation at every shift."""
    second, information = _standardize(later, _MAX_SAMPLE)
    first, first_information = (second, information) if earlier is None else _standardize(earlier, 8 * _MAX_SAMPLE)
    if not (information > 0 and first_information > 0):
        return None  # a constant draw is left to the test of the distribution
    size = _quick_length(len(first) + len(second))
    spectrum = torch.fft.rfft(first, size)
    sums = torch.fft.irfft(spectrum * (spectrum if earlier is None else torch.fft.rfft(second, size)).conj(), size)
    shifts = torch.arange(size, device=sums.device)
    shifts = torch.where(shifts < len(first), shifts, shifts - size)
    overlap = ((len(first) - shifts).clamp(max=len(second)) - (-shifts).clamp(min=0)).clamp(min=1)
    correlation, informative = sums / overlap, overlap * min(information, first_information)
    found = (correlation > _MIN_SHARE) & (correlation * informative.sqrt() > _SIGNIFICANCE)
    found &= (informative > _MIN_OVERLAP) & (overlap > 1)
    if earlier is None:
        found &= shifts > 0
    best = torch.where(found, sums, 0).argmax()
    return Repeat(int(shifts[best]), min(float(correlation[best]), 1.0)) if found.any() else None


def _quick_length(least: int) -> int:
    """Return a length of at least `least` that has only small factors, with which an FFT is quick."""
    step = 1 << max(least.bit_length() - 3, 0)
    return -(-least // step) * step


def _standardize(draw: Tensor, length: int) -> tuple[Tensor, float]:
    """Return the first elements with mean 0 and variance 1, and how informative one element is.

    That is the inverse of the kurtosis, which is small if, for example, nearly all elements of a mask are 1.
    """
    series = draw.flatten()[:length].double().nan_to_num(0, 0, 0)
    series = series - series.mean()
    series = series / series.square().mean().sqrt()
    return series.float(), 1 / float(series.square().square().mean())
