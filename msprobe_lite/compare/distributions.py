"""Tests of a draw against its distribution. Each returns what is wrong, or nothing."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.echoes import echo
from msprobe_lite.compare.messages import index_of, show, worst_index
from msprobe_lite.compare.numbers import epsilon, ulp

# A right generator fails a test once in 10^10 calls.
LOG_ODDS = math.log(2e10)
_SAMPLE = 1 << 20

Arguments = dict[str, Any]
Cdf = Callable[[Tensor, Arguments], Tensor]


def _normal(x: Tensor, given: Arguments) -> Tensor:
    spread = given.get("std", 1.0)
    return torch.erfc((given.get("mean", 0.0) - x) / spread / math.sqrt(2)) / 2


def _uniform(x: Tensor, given: Arguments) -> Tensor:
    low: float = given.get("from") or given.get("low") or 0
    high: float = given["to"] if "to" in given else given.get("high", 1)
    return ((x - low) / (high - low)).clamp(0, 1)


# The share of draws that lie below x. For a discrete distribution, x is a whole number.
_CONTINUOUS: dict[str, Cdf] = {
    **dict.fromkeys(("normal", "normal_functional", "randn", "randn_like"), _normal),
    **dict.fromkeys(("uniform", "rand", "rand_like"), _uniform),
    "exponential": lambda x, given: -torch.expm1(-given["lambd"] * x.clamp(min=0)),
    "log_normal": lambda x, given: _normal(x.clamp(min=0).log(), given),
    "_standard_gamma": lambda x, given: torch.special.gammainc(given["self"], x.clamp(min=0)),
    "cauchy": lambda x, given: 0.5 + torch.atan((x - given["median"]) / given["sigma"]) / math.pi,
}
_DISCRETE: dict[str, Cdf] = {
    **dict.fromkeys(("randint", "randint_like", "random"), _uniform),
    "poisson": lambda x, given: torch.special.gammaincc(x.ceil().clamp(min=1), given["self"]) * (x > 0),
    "geometric": lambda x, given: 1 - (1 - given["p"]) ** (x - 1).clamp(min=0),
}


def _distribution(drawn: Tensor, given: Arguments, name: str) -> str:
    if drawn.is_complex():
        # The two parts are drawn alike. Those of a normal number share its variance.
        drawn = torch.view_as_real(drawn)
        given = given | {"std": given.get("std", 1.0) / math.sqrt(2)}
    if name == "random" and given.get("to") is None:
        given = given | {"to": _whole_numbers_in(drawn.dtype)}
    x = drawn.double()
    # Above 2^53 our own arithmetic cannot tell whole numbers apart.
    blur = ulp(x.abs(), drawn.dtype) if drawn.is_floating_point() else ulp(x.abs(), torch.float64).floor()
    cdf, width = (_CONTINUOUS[name], 0) if name in _CONTINUOUS else (_DISCRETE[name], 1)
    # A 16-bit generator may draw its uniforms in 16 bits too.
    slack = 2 * epsilon(drawn.dtype) if drawn.is_floating_point() else 0.0
    low, high = cdf(x - blur, given), cdf(x + blur + width, given)
    impossible = ~x.isfinite() | (
        ((high == 0) | (low == 1)) & (cdf(x - 4 * blur - slack, given) == cdf(x + 4 * blur + width + slack, given))
    )
    if impossible.any():
        return f"it drew {show(x[worst_index(impossible)])}, which its distribution cannot give"
    if name in _CONTINUOUS and cdf is _uniform:
        slack += float((high - low).max())  # its limits may have been rounded to the dtype
    if stuck := _stuck(x, (high - low).clamp(min=slack)):
        return stuck
    # Rounding blurs a continuous draw in ways that we do not know, but a discrete one covers its interval evenly.
    shares = (low, high) if name in _CONTINUOUS or drawn.is_floating_point() else (_within(low, high),) * 2
    fault = _misfit(*shares, slack) or (_wrong_spread(low, high, slack) if cdf is _normal else "")
    return fault or _repeats(_within(low, high))


def _within(low: Tensor, high: Tensor) -> Tensor:
    """A uniform number for each draw, whatever its own distribution is."""
    generator = torch.Generator(low.device).manual_seed(0x5EED)
    return torch.lerp(low, high, torch.rand(low.shape, dtype=low.dtype, device=low.device, generator=generator))


def _misfit(low: Tensor, high: Tensor, slack: float) -> str:
    """Kolmogorov and Smirnov's test. Each draw stands for the shares between its `low` and its `high`."""
    reach = float(high.max() - low.min()) + 4 * slack
    if reach < 1 and (low.numel() - 1) * math.log(max(reach, 1e-300)) < -LOG_ODDS - math.log(low.numel()):
        return f"its {low.numel():,} draws all lie within {reach:.2%} of their distribution"
    low, high = (shares.flatten()[:: (low.numel() // _SAMPLE) | 1].sort().values for shares in (low, high))
    ranks = torch.arange(len(low), dtype=torch.float64, device=low.device) / len(low)
    distance = float(torch.maximum(low - ranks, ranks + 1 / len(low) - high).max())
    if distance > (limit := math.sqrt(LOG_ODDS / 2 / len(low)) + slack):
        return f"its draws are {distance:.2g} from their distribution (Kolmogorov-Smirnov); chance allows {limit:.2g}"
    return ""


def _wrong_spread(low: Tensor, high: Tensor, slack: float) -> str:
    """Of normal draws, by Laurent and Massart's bound on a sum of squares."""
    below, above = (torch.special.ndtri(shares.clamp(1e-300, 1 - 1e-16)) for shares in (low, high))
    least, most = torch.maximum(below, -above).clamp(min=0), torch.maximum(-below, above)
    if least.max().square() / 2 > LOG_ODDS + math.log(low.numel()):
        return f"it drew a number {float(least.max()):.0f} standard deviations from the mean"
    limit = 2 * math.sqrt(LOG_ODDS / low.numel()) + 2 * LOG_ODDS / low.numel() + 4 * slack
    smallest, largest = float(least.square().mean()), float(most.square().mean())
    if smallest > 1 + limit or largest < 1 - limit:
        return f"its draws spread {math.sqrt(smallest):.3g} times as widely as they should"
    return ""


def _whole_numbers_in(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return 2 / epsilon(dtype) + 1
    return 2.0 if dtype == torch.bool else torch.iinfo(dtype).max + 1.0


def coin_flips(drawn: Tensor, given: Arguments, _name: str = "") -> str:
    ones = drawn.double()
    chance = torch.as_tensor(given["p"] if "p" in given else given["self"], dtype=torch.float64, device=ones.device)
    chance = chance.expand(ones.shape)
    if (impossible := ~(((ones == 1) & (chance > 0)) | ((ones == 0) & (chance < 1)))).any():
        first = worst_index(impossible)
        return f"it drew {show(ones[first])} at {list(first)}, where the chance of a 1 is {show(chance[first])}"
    due, limit = ones_due(chance, drawn.dtype)
    if abs(float(ones.sum()) - due) > limit:
        return f"{int(ones.sum()):,} of {ones.numel():,} draws are 1; expected {due:,.0f}, give or take {limit:,.0f}"
    return _stuck(ones, torch.where(ones == 1, chance, 1 - chance)) or _repeats(ones - chance)


def ones_due(chance: Tensor, dtype: torch.dtype) -> tuple[float, float]:
    """How many, give or take: by Bernstein's inequality, and for a chance that was rounded to the dtype of the draw."""
    variance = float((chance * (1 - chance)).sum())
    limit = LOG_ODDS / 3 + math.sqrt((LOG_ODDS / 3) ** 2 + 2 * LOG_ODDS * variance)
    return float(chance.sum()), limit + chance.numel() * (epsilon(dtype) / 2 if dtype.is_floating_point else 0)


def _stuck(drawn: Tensor, chances: Tensor) -> str:
    """A run of one value that is too long for chance, as a tile that was never written leaves."""
    values, runs, lengths = drawn.flatten().unique_consecutive(return_inverse=True, return_counts=True)
    again = torch.cat([runs.new_zeros(1, dtype=torch.bool), runs.diff() == 0])
    surprise = torch.zeros_like(values).index_add_(0, runs, torch.where(again, -chances.flatten().log(), 0))
    run = int(surprise.argmax())
    if not surprise[run] > LOG_ODDS + math.log(len(runs)):
        return ""
    start = index_of(int(lengths[:run].sum()), drawn.shape)
    return f"it drew {show(values[run])} {int(lengths[run]):,} times in a row, from {list(start)} on"


def _repeats(draw: Tensor) -> str:
    """A kernel that gives each block the same seed repeats itself."""
    found = echo(draw)
    return f"its draws repeat {found.shift:,} elements later" if found else ""


def _permutation(drawn: Tensor, given: Arguments, _name: str) -> str:
    in_order = torch.arange(given["n"], device=drawn.device)
    if not torch.equal(drawn.long().sort().values, in_order):
        return f"it is not a permutation of {given['n']:,} numbers"
    # The number of ascents is a sum of n independent coin flips.
    ascents, due = int((drawn.long().diff() > 0).sum()), (given["n"] - 1) / 2
    return "it is not shuffled" if abs(ascents - due) > math.sqrt(LOG_ODDS * given["n"] / 2) else ""


def _choices(drawn: Tensor, given: Arguments, _name: str) -> str:
    weights = given["self"]
    if ((drawn < 0) | (drawn >= weights.shape[-1])).any():
        return "it chose an index out of range"
    if not given["replacement"] and (drawn.sort(-1).values.diff() == 0).any():
        return "it chose an index twice, without replacement"
    enough = (weights > 0).sum(-1, keepdim=True) >= (1 if given["replacement"] else drawn.shape[-1])
    if ((weights.gather(-1, drawn) == 0) & enough).any():
        return "it chose an index whose weight is zero"
    if not given["replacement"] and drawn.shape[-1] > 1:
        return ""  # each choice changes the chances of the next
    # Least likely first, so that a leaning toward likely or unlikely choices shows.
    shares, order = (weights / weights.sum(-1, keepdim=True)).sort(-1)
    places = order.argsort(-1).gather(-1, drawn)
    high = shares.cumsum(-1).gather(-1, places)
    low = high - shares.gather(-1, places)
    if high.min() < math.exp(-LOG_ODDS) / high.numel():
        return f"it chose an index whose chance is {float(high.min()):.1g}"
    uniform = _within(low, high)
    return _misfit(uniform, uniform, 2**-7)  # 16-bit weights are summed in 16 bits


TESTS: dict[str, Callable[[Tensor, Arguments, str], str]] = {
    **dict.fromkeys((*_CONTINUOUS, *_DISCRETE), _distribution),
    "bernoulli": coin_flips,
    "randperm": _permutation,
    "multinomial": _choices,
}
