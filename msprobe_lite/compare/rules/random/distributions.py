"""Tests a draw against its distribution. Each test returns what is wrong, or "" if nothing is."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from msprobe_lite.compare.diagnosis.messages import format_value, unravel_index, worst_index
from msprobe_lite.compare.floats import epsilon, ulp
from msprobe_lite.compare.rules.random.autocorrelation import find_repeat
from msprobe_lite.compare.rules.random.beta import incomplete_beta
from msprobe_lite.operators.output_rules import Distribution
from msprobe_lite.operators.schema import Arguments

# Each test's false-positive rate is about 1e-10.
LOG_ODDS = math.log(2e10)
_MAX_SAMPLE = 1 << 20
# 16-bit weights are summed in 16 bits.
_WEIGHT_SLACK = epsilon(torch.bfloat16)

# Gives the probability of a draw below x. For a discrete distribution, x is a whole number.
_Cdf = Callable[[Tensor, Arguments], Tensor]


class Quantiles(NamedTuple):
    """The quantiles of its distribution that one drawn value covers. A random point among them is uniform."""

    low: float
    high: float
    # How far rounding may have moved that point.
    slack: float


def check_draw(distribution: Distribution, drawn: Tensor, arguments: Arguments) -> str:
    """Test a draw against the distribution that these arguments define. Their floating tensors must be fp64."""
    return _TESTS[distribution](drawn, arguments)


def check_bernoulli(drawn: Tensor, arguments: Arguments) -> str:
    """Test a draw of zeros and ones. The probability of a 1 is the argument `p`, or else `self`."""
    ones, given = drawn.double(), arguments["p"] if "p" in arguments else arguments["self"]
    probability = torch.as_tensor(given, dtype=torch.float64, device=ones.device).expand(ones.shape)
    if (impossible := ~(((ones == 1) & (probability > 0)) | ((ones == 0) & (probability < 1)))).any():
        first = worst_index(impossible)
        value, chance = format_value(ones[first]), format_value(probability[first])
        return f"it drew {value} at {list(first)}, where the chance of a 1 is {chance}"
    count, (expected, margin) = float(ones.sum()), expected_ones(probability, drawn.dtype)
    if abs(count - expected) > margin:
        return f"{int(count):,} of {ones.numel():,} draws are 1; expected {expected:,.0f}, give or take {margin:,.0f}"
    return _check_runs(ones, torch.where(ones == 1, probability, 1 - probability)) or _check_repeats(ones - probability)


def expected_ones(probability: Tensor, dtype: torch.dtype) -> tuple[float, float]:
    """Return the expected number of ones in a Bernoulli draw, and how far a correct draw may be from it.

    The margin is that of Bernstein's inequality, plus the effect of rounding the probability to the draw's dtype.
    """
    variance = float((probability * (1 - probability)).sum())
    margin = LOG_ODDS / 3 + math.sqrt((LOG_ODDS / 3) ** 2 + 2 * LOG_ODDS * variance)
    rounding = probability.numel() * (epsilon(dtype) / 2 if dtype.is_floating_point else 0)
    return float(probability.sum()), margin + rounding


def _normal_cdf(x: Tensor, arguments: Arguments) -> Tensor:
    std = arguments.get("std", 1.0)
    return torch.erfc((arguments.get("mean", 0.0) - x) / std / math.sqrt(2)) / 2


def _uniform_cdf(x: Tensor, arguments: Arguments) -> Tensor:
    low: float = arguments.get("from") or arguments.get("low") or 0
    high: float = arguments["to"] if "to" in arguments else arguments.get("high", 1)
    return ((x - low) / (high - low)).clamp(0, 1)


def _dirichlet_cdf(x: Tensor, arguments: Arguments) -> Tensor:
    """Return the CDF of a row's first element, for which `_testable` has given the weight of the others."""
    return incomplete_beta(arguments["self"], arguments["others"], x.clamp(0, 1))


def _binomial_cdf(x: Tensor, arguments: Arguments) -> Tensor:
    count, below = arguments["count"], x.ceil()
    at_least = incomplete_beta(below.clamp(min=1), (count - below + 1).clamp(min=1), arguments["prob"])
    return (1 - at_least).masked_fill(below <= 0, 0).masked_fill(below > count, 1)


_CONTINUOUS: dict[Distribution, _Cdf] = {
    Distribution.NORMAL: _normal_cdf,
    Distribution.UNIFORM: _uniform_cdf,
    Distribution.EXPONENTIAL: lambda x, arguments: -torch.expm1(-arguments["lambd"] * x.clamp(min=0)),
    Distribution.LOG_NORMAL: lambda x, arguments: _normal_cdf(x.clamp(min=0).log(), arguments),
    Distribution.GAMMA: lambda x, arguments: torch.special.gammainc(arguments["self"], x.clamp(min=0)),
    Distribution.DIRICHLET: _dirichlet_cdf,
    Distribution.CAUCHY: lambda x, arguments: (
        0.5 + torch.atan((x - arguments["median"]) / arguments["sigma"]) / math.pi
    ),
}
_DISCRETE: dict[Distribution, _Cdf] = {
    Distribution.INTEGERS: _uniform_cdf,
    Distribution.INTEGERS_OF_DTYPE: _uniform_cdf,
    Distribution.POISSON: lambda x, arguments: (
        torch.special.gammaincc(x.ceil().clamp(min=1), arguments["self"]) * (x > 0)
    ),
    Distribution.BINOMIAL: _binomial_cdf,
    Distribution.GEOMETRIC: lambda x, arguments: 1 - (1 - arguments["p"]) ** (x - 1).clamp(min=0),
}


def _check_by_cdf(distribution: Distribution, drawn: Tensor, arguments: Arguments) -> str:
    """Test a draw through its CDF, which maps each value to an interval of quantiles, from `low` to `high`."""
    if drawn.is_complex():
        # The two parts are drawn separately. Those of a normal number each have half its variance.
        drawn = torch.view_as_real(drawn)
        arguments = arguments | {"std": arguments.get("std", 1.0) / math.sqrt(2)}
    drawn, arguments = _testable(distribution, drawn, arguments)
    rounding = _rounding(drawn)
    x, is_continuous = drawn.double(), distribution in _CONTINUOUS
    cdf, width = (_CONTINUOUS[distribution], 0) if is_continuous else (_DISCRETE[distribution], 1)
    # A 16-bit generator may draw its uniform numbers in 16 bits too.
    slack = 2 * epsilon(drawn.dtype) if drawn.is_floating_point() else 0.0
    low, high = cdf(x - rounding, arguments), cdf(x + rounding + width, arguments)
    is_flat = cdf(x - 4 * rounding - slack, arguments) == cdf(x + 4 * rounding + width + slack, arguments)
    if (impossible := ~x.isfinite() | (((high == 0) | (low == 1)) & is_flat)).any():
        return f"it drew {format_value(x[worst_index(impossible)])}, which its distribution cannot give"
    if distribution is Distribution.UNIFORM:
        slack += float((high - low).max())  # its limits may have been rounded to the dtype
    if problem := _check_runs(x, (high - low).clamp(min=slack)):
        return problem
    # We do not know how a rounded value is distributed within its interval, but an integer covers it evenly.
    quantiles = (low, high) if is_continuous or drawn.is_floating_point() else (_uniform_between(low, high),) * 2
    problem = _check_quantiles(*quantiles, slack)
    if not problem and distribution is Distribution.NORMAL:
        problem = _check_normal_spread(low, high, slack)
    return problem or _check_repeats(_uniform_between(low, high))


def _testable(distribution: Distribution, drawn: Tensor, arguments: Arguments) -> tuple[Tensor, Arguments]:
    """Return independent values of a draw, and the arguments that their CDF needs."""
    if distribution is Distribution.INTEGERS_OF_DTYPE and arguments.get("to") is None:
        return drawn, arguments | {"to": _count_of_integers(drawn.dtype)}
    if distribution is Distribution.DIRICHLET:
        weights = arguments["self"]
        return drawn[..., 0], {"self": weights[..., 0], "others": weights[..., 1:].sum(-1)}
    return drawn, arguments


def _rounding(drawn: Tensor) -> Tensor:
    """Return how far rounding may have moved each value. Above 2^53, our own arithmetic cannot tell integers apart."""
    if not drawn.is_floating_point():
        return ulp(drawn.double().abs(), torch.float64).floor()
    # A sampler may raise a result that underflows to the smallest normal number.
    return ulp(drawn.double().abs(), drawn.dtype).clamp(min=2 * torch.finfo(drawn.dtype).tiny)


def _uniform_between(low: Tensor, high: Tensor) -> Tensor:
    """Return a seeded random point in each interval of quantiles. For a correct draw, these points are uniform."""
    generator = torch.Generator(low.device).manual_seed(0x5EED)
    return torch.lerp(low, high, torch.rand(low.shape, dtype=low.dtype, device=low.device, generator=generator))


def _check_quantiles(low: Tensor, high: Tensor, slack: float) -> str:
    """Test that the quantiles cover the range from 0 to 1, and evenly (the Kolmogorov-Smirnov test)."""
    covered = float(high.max() - low.min()) + 4 * slack
    if covered < 1 and (low.numel() - 1) * math.log(max(covered, 1e-300)) < -LOG_ODDS - math.log(low.numel()):
        return f"its {low.numel():,} draws all lie within {covered:.2%} of their distribution"
    low, high = (each.flatten()[:: (low.numel() // _MAX_SAMPLE) | 1].sort().values for each in (low, high))
    ranks = torch.arange(len(low), dtype=torch.float64, device=low.device) / len(low)
    distance = float(torch.maximum(low - ranks, ranks + 1 / len(low) - high).max())
    if distance > (limit := math.sqrt(LOG_ODDS / 2 / len(low)) + slack):
        return f"its draws are {distance:.2g} from their distribution (Kolmogorov-Smirnov); chance allows {limit:.2g}"
    return ""


def _check_normal_spread(low: Tensor, high: Tensor, slack: float) -> str:
    """Test the extremes of a normal draw, and its variance by Laurent and Massart's bound on a sum of squares."""
    below, above = (torch.special.ndtri(quantiles.clamp(1e-300, 1 - 1e-16)) for quantiles in (low, high))
    least, most = torch.maximum(below, -above).clamp(min=0), torch.maximum(-below, above)
    if least.max().square() / 2 > LOG_ODDS + math.log(low.numel()):
        return f"it drew a number {float(least.max()):.0f} standard deviations from the mean"
    limit = 2 * math.sqrt(LOG_ODDS / low.numel()) + 2 * LOG_ODDS / low.numel() + 4 * slack
    min_variance, max_variance = float(least.square().mean()), float(most.square().mean())
    if min_variance > 1 + limit or max_variance < 1 - limit:
        return f"its draws spread {math.sqrt(min_variance):.3g} times as widely as they should"
    return ""


def _count_of_integers(dtype: torch.dtype) -> float:
    """Return how many consecutive integers from 0 the dtype can hold."""
    if dtype.is_floating_point:
        return 2 / epsilon(dtype) + 1
    return 2.0 if dtype == torch.bool else torch.iinfo(dtype).max + 1.0


def _check_runs(drawn: Tensor, probabilities: Tensor) -> str:
    """Test for a run of one value that is too long for chance. A tile that was never written leaves such a run."""
    values, runs, lengths = drawn.flatten().unique_consecutive(return_inverse=True, return_counts=True)
    continues = torch.cat([runs.new_zeros(1, dtype=torch.bool), runs.diff() == 0])
    log_odds = torch.zeros_like(values).index_add_(0, runs, torch.where(continues, -probabilities.flatten().log(), 0))
    run = int(log_odds.argmax())
    if not log_odds[run] > LOG_ODDS + math.log(len(runs)):
        return ""
    start = unravel_index(int(lengths[:run].sum()), drawn.shape)
    return f"it drew {format_value(values[run])} {int(lengths[run]):,} times in a row, from {list(start)} on"


def _check_repeats(draw: Tensor) -> str:
    """Test whether a draw repeats itself, as it does if a kernel gives each block the same seed."""
    repeat = find_repeat(draw)
    return f"its draws repeat {repeat.shift:,} elements later" if repeat else ""


def _check_dirichlet(drawn: Tensor, arguments: Arguments) -> str:
    totals = drawn.double().sum(-1)
    if not (is_one := (totals - 1).abs() <= (drawn.shape[-1] + 2) * epsilon(drawn.dtype)).all():
        return f"a row adds up to {format_value(totals[worst_index(~is_one)])}, and not to 1"
    return _check_by_cdf(Distribution.DIRICHLET, drawn, arguments) if drawn.shape[-1] > 1 else ""


def _check_permutation(drawn: Tensor, arguments: Arguments) -> str:
    length = arguments["n"]
    if not torch.equal(drawn.long().sort().values, torch.arange(length, device=drawn.device)):
        return f"it is not a permutation of {length:,} numbers"
    # The number of ascents is distributed as a sum of independent Bernoulli variables.
    ascents, expected = int((drawn.long().diff() > 0).sum()), (length - 1) / 2
    return "it is not shuffled" if abs(ascents - expected) > math.sqrt(LOG_ODDS * length / 2) else ""


def _check_multinomial(drawn: Tensor, arguments: Arguments) -> str:
    weights, replacement = arguments["self"], arguments["replacement"]
    if ((drawn < 0) | (drawn >= weights.shape[-1])).any():
        return "it chose an index out of range"
    if not replacement and (drawn.sort(-1).values.diff() == 0).any():
        return "it chose an index twice, without replacement"
    has_enough = (weights > 0).sum(-1, keepdim=True) >= (1 if replacement else drawn.shape[-1])
    if ((weights.gather(-1, drawn) == 0) & has_enough).any():
        return "it chose an index whose weight is zero"
    # Without replacement, each choice changes the probabilities of the next.
    by_index, by_probability = _choice_quantiles(weights, drawn if replacement else drawn[..., :1])
    if (least := float(by_probability[1].min())) < math.exp(-LOG_ODDS) / by_probability[1].numel():
        return f"it chose an index whose chance is {least:.1g}"
    points = (_uniform_between(*interval) for interval in (by_probability, by_index))
    return next(filter(None, (_check_quantiles(each, each, _WEIGHT_SLACK) for each in points)), "")


def _choice_quantiles(weights: Tensor, drawn: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the quantiles that each choice covers, with the indices in their own order and then sorted by probability.

    The first shows a preference for some indices, and the second one for the likely or the unlikely.
    """
    probabilities = weights / weights.sum(-1, keepdim=True)
    ordered, order = probabilities.sort(dim=-1, stable=True)
    ranks = torch.empty_like(order).scatter_(
        -1, order, torch.arange(order.shape[-1], device=order.device).expand_as(order)
    )
    ends = probabilities.cumsum(-1).gather(-1, drawn), ordered.cumsum(-1).gather(-1, ranks.gather(-1, drawn))
    return [(high - probabilities.gather(-1, drawn), high) for high in ends]


def quantiles_of_ends(
    distribution: Distribution, drawn: Tensor, arguments: Arguments, dtype: torch.dtype
) -> list[Quantiles]:
    """Return the quantiles of the first and of the last value of a draw, in each order that is tested.

    Args:
        distribution: Any but dropout's.
        drawn: The values.
        arguments: The call's arguments, with their floating tensors in fp64.
        dtype: The least precise floating-point dtype of the call.
    """
    slack = 2 * epsilon(dtype)
    if distribution is Distribution.MULTINOMIAL:
        weights, choices = torch.atleast_2d(arguments["self"], drawn)
        rows = sorted({0, len(choices) - 1})
        intervals = _choice_quantiles(weights[rows], choices[rows, :1])
    elif distribution is Distribution.BERNOULLI:
        zero = 1 - torch.as_tensor(arguments["p"] if "p" in arguments else arguments["self"], dtype=torch.float64)
        intervals = [(zero * drawn, torch.where(drawn == 0, zero, 1))]
    elif distribution is Distribution.PERMUTATION:
        intervals = [(drawn.double() / arguments["n"], (drawn.double() + 1) / arguments["n"])]
    elif drawn.is_complex() or (distribution is Distribution.DIRICHLET and drawn.shape[-1] == 1):
        return []
    else:
        low, high, moved = _cdf_quantiles(distribution, *_testable(distribution, drawn, arguments))
        intervals, slack = [(low, high)], slack + moved
    ends = (0, -1) if intervals[0][0].numel() > 1 else (0,)
    found = [
        Quantiles(float(low.clamp(min=0).flatten()[end]), float(high.flatten()[end]), slack)
        for end in ends
        for low, high in intervals
    ]
    return found if all(math.isfinite(sum(each)) for each in found) else []


def _cdf_quantiles(distribution: Distribution, drawn: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor, float]:
    """Return the two ends of each value's quantiles, and how far the rounding of a value may have moved them."""
    x, rounding = drawn.double(), _rounding(drawn)
    if cdf := _CONTINUOUS.get(distribution):
        low, high = cdf(x - rounding, arguments), cdf(x + rounding, arguments)
        return low, high, float((high - low).max())
    low, high = _DISCRETE[distribution](x, arguments), _DISCRETE[distribution](x + 1, arguments)
    # A large whole number that was rounded stands for its neighbours too.
    return low, high, float(((high - low) * 2 * rounding.floor()).max())


_TESTS: dict[Distribution, Callable[[Tensor, Arguments], str]] = {
    **{distribution: partial(_check_by_cdf, distribution) for distribution in (*_CONTINUOUS, *_DISCRETE)},
    Distribution.DIRICHLET: _check_dirichlet,
    Distribution.BERNOULLI: check_bernoulli,
    Distribution.PERMUTATION: _check_permutation,
    Distribution.MULTINOMIAL: _check_multinomial,
}
