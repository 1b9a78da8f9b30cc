"""The rule for random operators: the right distribution, no repeats, and what must hold given the draw."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.dropout import unpacked
from msprobe_lite.compare.echoes import Echo, echo
from msprobe_lite.compare.messages import index_of, show, worst_index
from msprobe_lite.compare.numbers import epsilon, ulp, widen
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay import CannotJudge, Replay, output_label
from msprobe_lite.operators.names import family
from msprobe_lite.records.call import Call, Snapshot, leaves, map_leaves
from msprobe_lite.records.result import OutputResult, Status

RULE = "random"
# A right generator fails a test of its distribution once in 10^10 calls.
_LOG_ODDS = math.log(2e10)
_SAMPLE = 1 << 20
# A stretch that comes again whole is wrong. Interleaved sharing is a Warning, because it is no fault of a port:
# torch's own 16-bit CUDA dropout shares every other group of four numbers.
_WHOLE_STRETCH = 0.75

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
    "cauchy": lambda x, given: 0.5 + torch.atan((x - given["median"]) / given["sigma"]) / math.pi,
}
_DISCRETE: dict[str, Cdf] = {
    **dict.fromkeys(("randint", "randint_like", "random"), _uniform),
    "geometric": lambda x, given: 1 - (1 - given["p"]) ** (x - 1).clamp(min=0),
}


def _distribution(drawn: Tensor, given: Arguments, name: str) -> str:
    """Kolmogorov and Smirnov's test, with each value standing for all that may have been rounded to it."""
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
    if stuck := _stuck(x, (high - low).clamp(min=slack)):
        return stuck
    low, high = (shares.flatten()[:: (x.numel() // _SAMPLE) | 1].sort().values for shares in (low, high))
    ranks = torch.arange(len(low), dtype=torch.float64, device=x.device) / len(low)
    distance = float(torch.maximum(low - ranks, ranks + 1 / len(low) - high).max())
    if distance > (limit := math.sqrt(_LOG_ODDS / 2 / len(low)) + slack):
        return f"its draws are {distance:.2g} from their distribution (Kolmogorov-Smirnov); chance allows {limit:.2g}"
    return _repeats(cdf(x + width / 2, given))


def _whole_numbers_in(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return 2 / epsilon(dtype) + 1
    return 2.0 if dtype == torch.bool else torch.iinfo(dtype).max + 1.0


def _coin_flips(drawn: Tensor, given: Arguments, _name: str = "") -> str:
    ones = drawn.double()
    chance = torch.as_tensor(given["p"] if "p" in given else given["self"], dtype=torch.float64, device=ones.device)
    chance = chance.expand(ones.shape)
    if (impossible := ~(((ones == 1) & (chance > 0)) | ((ones == 0) & (chance < 1)))).any():
        first = worst_index(impossible)
        return f"it drew {show(ones[first])} at {list(first)}, where the chance of a 1 is {show(chance[first])}"
    due, variance = float(chance.sum()), float((chance * (1 - chance)).sum())
    # Bernstein's inequality, and a chance that was rounded to the dtype of the draw.
    limit = _LOG_ODDS / 3 + math.sqrt((_LOG_ODDS / 3) ** 2 + 2 * _LOG_ODDS * variance)
    limit += ones.numel() * (epsilon(drawn.dtype) / 2 if drawn.is_floating_point() else 0)
    if abs(float(ones.sum()) - due) > limit:
        return f"{int(ones.sum()):,} of {ones.numel():,} draws are 1; expected {due:,.0f}, give or take {limit:,.0f}"
    return _stuck(ones, torch.where(ones == 1, chance, 1 - chance)) or _repeats(ones - chance)


def _stuck(drawn: Tensor, chances: Tensor) -> str:
    """A run of one value that is too long for chance, as a tile that was never written leaves."""
    values, runs, lengths = drawn.flatten().unique_consecutive(return_inverse=True, return_counts=True)
    again = torch.cat([runs.new_zeros(1, dtype=torch.bool), runs.diff() == 0])
    surprise = torch.zeros_like(values).index_add_(0, runs, torch.where(again, -chances.flatten().log(), 0))
    run = int(surprise.argmax())
    if not surprise[run] > _LOG_ODDS + math.log(len(runs)):
        return ""
    start = index_of(int(lengths[:run].sum()), drawn.shape)
    return f"it drew {show(values[run])} {int(lengths[run]):,} times in a row, from {list(start)} on"


def _repeats(draw: Tensor) -> str:
    """A kernel that gives each block the same seed repeats itself."""
    found = echo(draw)
    return f"its draws repeat {found.shift:,} elements later" if found else ""


def _shared_with_earlier(replay: Replay, drawn: Tensor) -> Echo | None:
    earlier = replay.call.earlier_draw
    # Tensors of chances or means make two draws alike with good reason.
    shaped = replay.tensors.keys() - replay.written - {"input"} and not family(replay.call.op).endswith("_like")
    if earlier is None or shaped or drawn.is_complex() or earlier.dtype.is_complex or not earlier.nbytes:
        return None
    values = earlier.values.to(drawn.device)
    if drawn.dtype == torch.bool and values.dtype == torch.uint8 and "dropout" in replay.call.op:
        values = unpacked(values, (8 * len(values),))
    return echo(drawn, values)


def _permutation(drawn: Tensor, given: Arguments, _name: str) -> str:
    in_order = torch.arange(given["n"], device=drawn.device)
    if not torch.equal(drawn.long().sort().values, in_order):
        return f"it is not a permutation of {given['n']:,} numbers"
    return "it is not shuffled" if given["n"] > 14 and torch.equal(drawn.long(), in_order) else ""


def _choices(drawn: Tensor, given: Arguments, _name: str) -> str:
    weights = given["self"]
    if ((drawn < 0) | (drawn >= weights.shape[-1])).any():
        return "it chose an index out of range"
    if not given["replacement"] and (drawn.sort(-1).values.diff() == 0).any():
        return "it chose an index twice, without replacement"
    enough = (weights > 0).sum(-1, keepdim=True) >= (1 if given["replacement"] else drawn.shape[-1])
    return "it chose an index whose weight is zero" if ((weights.gather(-1, drawn) == 0) & enough).any() else ""


_TESTS: dict[str, Callable[[Tensor, Arguments, str], str]] = {
    **dict.fromkeys((*_CONTINUOUS, *_DISCRETE), _distribution),
    "bernoulli": _coin_flips,
    "randperm": _permutation,
    "multinomial": _choices,
}


def judge_random(replay: Replay) -> tuple[list[OutputResult], Call | None]:
    """The verdict on the draw, and the deterministic call that remains once the draw is known."""
    name = family(replay.call.op)
    if name in ("native_dropout", "npu::_npu_dropout"):
        return _dropout(replay)
    if name not in _TESTS:
        hidden = replay.arguments.keys() & {"dropout_p", "dropout", "keep_prob"}
        raise CannotJudge(
            "its dropout mask comes from the device's generator and is not returned"
            if hidden
            else "it is random, and there is no rule for its distribution"
        )
    given = map_leaves(
        lambda value: widen(value.tensor().to(replay.device)) if isinstance(value, Snapshot) else value,
        replay.arguments,
    )
    output = Output(output_label(0), next(leaves(replay.call.result))[1].tensor().to(replay.device))
    return [_verdict(replay, output, lambda: _TESTS[name](output.got, given, name))], None


def _dropout(replay: Replay) -> tuple[list[OutputResult], Call]:
    call, rate = replay.call, replay.arguments["p"]
    dropped, mask = call.result
    source = next(iter(replay.tensors.values()))
    output = Output(output_label(1), unpacked(mask.tensor().to(replay.device), source.shape))
    arguments = {"grad_output": source, "mask": mask, "scale": 1 / (1 - rate) if rate < 1 else 0.0}
    changed = dict.fromkeys(["grad_output"], *call.changed.values()) if call.changed else {}
    scaling = replace(
        call, op="aten.native_dropout_backward.default", arguments=arguments, result=dropped, changed=changed
    )
    return [_verdict(replay, output, lambda: _coin_flips(output.got, {"p": 1 - rate}))], scaling


def _verdict(replay: Replay, output: Output, test: Callable[[], str]) -> OutputResult:
    if output.got.numel() and (fault := test()):
        return output.verdict(Status.ERROR, RULE, fault)
    if not output.got.numel() or (found := _shared_with_earlier(replay, output.got)) is None:
        return output.verdict(Status.PASS, RULE)
    whole, where = found.share > _WHOLE_STRETCH, f", shifted by {abs(found.shift):,} elements" if found.shift else ""
    which = "its random numbers" if whole else f"about {round(found.share, 1):.0%} of its random numbers"
    message = f"it shares {which} with the draw before{where}: the generator advances too little"
    return output.verdict(Status.ERROR if whole else Status.WARNING, RULE, message)
