"""Combines the results that a device has computed for the blocks of a long tensor into the result for all of it.

Each function takes `partial_results`, a list of vectors with one element for each block. There are `terms` elements
in all. Each block has `block` of them, and the last block also has the rest. The call's other settings come along.

A sum's vectors may end with each block's norm and its negative. They add nothing, but the error bound then sees how
large the terms were that cancelled inside a block.
"""

import math
from typing import Any

import torch
from torch import Tensor

_MEAN = 1


def order_of(ord: float | None = None, p: float | None = None) -> float:
    """Return the order of a norm, for which the schemas have two names."""
    return next((order for order in (ord, p) if order is not None), 2)


def correction_of(correction: float | None, unbiased: bool | None) -> Any:
    """Return what a variance subtracts from the number of terms before it divides."""
    return int(unbiased is not False) if correction is None else correction


def _lengths(like: Tensor, block: int, terms: int) -> Tensor:
    lengths = torch.full_like(like, block)
    lengths[-1] = terms - block * (len(like) - 1)
    return lengths


def _with_cancelled(totals: Tensor, *magnitudes: Tensor) -> Tensor:
    return totals + (magnitudes[0] + magnitudes[1]) if magnitudes else totals


def total(partial_results: list[Tensor], **settings: Any) -> Tensor:
    """Return the sum, from the blocks' sums. A sum of integers wraps around in the dtype that the call names."""
    result = _with_cancelled(*partial_results).sum()
    return result.to(settings.get("dtype") or result.dtype)


def running_total(partial_results: list[Tensor], **settings: Any) -> Tensor:
    """Return the sum up to the end of each block, from the blocks' sums."""
    return _with_cancelled(*partial_results).cumsum(0, dtype=settings.get("dtype"))


def mean(partial_results: list[Tensor], block: int, terms: int, **settings: Any) -> Tensor:
    """Return the mean, from the blocks' means."""
    means = _with_cancelled(*partial_results)
    return (means * (_lengths(means, block, terms) / terms)).sum()


def loss(partial_results: list[Tensor], block: int, terms: int, reduction: int, **settings: Any) -> Tensor:
    """Return a loss, from the blocks' losses with the same reduction."""
    return mean(partial_results, block, terms) if reduction == _MEAN else total(partial_results)


def norm(partial_results: list[Tensor], ord: float | None = None, p: float | None = None, **settings: Any) -> Tensor:
    """Return a norm, from the blocks' norms."""
    (norms,), order = partial_results, order_of(ord, p)
    if math.isinf(order):
        return norms.amax() if order > 0 else norms.amin()
    return norms.pow(order).sum().pow(1 / order) if order else norms.sum()


def log_of_total(partial_results: list[Tensor], **settings: Any) -> Tensor:
    """Return the `logsumexp`, from those of the blocks."""
    return partial_results[0].logsumexp(0)


def variance_and_mean(
    partial_results: list[Tensor],
    block: int,
    terms: int,
    correction: float | None = None,
    unbiased: bool | None = None,
    **settings: Any,
) -> tuple[Tensor, Tensor]:
    """Return the variance and the mean, from those of the blocks."""
    (variances, means, *magnitudes), lost = partial_results, correction_of(correction, unbiased)
    lengths, center = _lengths(means, block, terms), mean([means], block, terms)
    squares = variances * (lengths - lost) + lengths * (means - center).square()
    return squares.sum() / (terms - lost), mean([means, *magnitudes], block, terms)


def deviation_and_mean(partial_results: list[Tensor], **settings: Any) -> tuple[Tensor, Tensor]:
    """Return the standard deviation and the mean, from those of the blocks."""
    variance, center = variance_and_mean([partial_results[0].square(), *partial_results[1:]], **settings)
    return variance.sqrt(), center


def largest(partial_results: list[Tensor], **settings: Any) -> tuple[Tensor, Tensor]:
    """Return the largest element twice: as the value, and as what an index must point at."""
    return (partial_results[0].amax(),) * 2


def smallest(partial_results: list[Tensor], **settings: Any) -> tuple[Tensor, Tensor]:
    """Return the smallest element twice: as the value, and as what an index must point at."""
    return (partial_results[0].amin(),) * 2


def extremes(partial_results: list[Tensor], **settings: Any) -> tuple[Tensor, Tensor]:
    """Return the smallest and the largest element, from those of the blocks."""
    return partial_results[0].amin(), partial_results[1].amax()


def all_true(partial_results: list[Tensor], **settings: Any) -> bool:
    """Return whether the result is true for every block."""
    return bool(partial_results[0].all())
