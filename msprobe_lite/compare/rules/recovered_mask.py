"""Tests the dropout mask that the training process has recovered from an attention kernel."""

from collections.abc import Iterator

import torch
from msgspec import structs

from msprobe_lite.bench_functions.attention import KEPT_WEIGHTS
from msprobe_lite.compare.replay.operator import Replay, output_label
from msprobe_lite.compare.rules.random.distributions import check_bernoulli, expected_ones
from msprobe_lite.errors import CannotCheck, SkipCause
from msprobe_lite.operators.attention.traits import HiddenMask
from msprobe_lite.records.result import OutputResult, RuleName, Status

_LABEL = "dropout mask"
_MASKS_MAY_DIFFER = (
    "the dropout mask is the one that its backward kernel applies, so the two kernels may disagree on it"
)


def with_mask_verdict(replay: Replay, verdicts: Iterator[OutputResult]) -> Iterator[OutputResult]:
    """Yield the verdicts on a call's outputs, and then one on its recovered dropout mask if it has one.

    Raises:
        CannotCheck: A forward call's mask is wrong and does not explain its output. The fault is then in the backward
            kernel, from which the mask was recovered.
    """
    hidden_mask = replay.spec.attention and replay.spec.attention.hidden_mask
    if not hidden_mask or KEPT_WEIGHTS not in replay.tensors:
        yield from verdicts
        return
    problem, listed = _problem_of(replay, hidden_mask), list(verdicts)
    # The softmax statistics do not depend on the mask.
    wrong = [each.label for each in listed if each.status is Status.ERROR]
    if not replay.spec.is_backward and wrong == [output_label(0)]:
        if problem:
            reason = f"its backward kernel shows another dropout mask, and a wrong one: {problem}"
            raise CannotCheck(reason, SkipCause.DROPOUT)
        listed[0] = structs.replace(listed[0], message=f"{listed[0].message}; {_MASKS_MAY_DIFFER}")
    yield from listed
    mask = replay.tensors[KEPT_WEIGHTS]
    yield OutputResult(_LABEL, Status.ERROR if problem else Status.PASS, RuleName.RANDOM, problem, "bool", mask.shape)


def _problem_of(replay: Replay, hidden_mask: HiddenMask) -> str:
    """Test the mask's rate against the nearest that the kernel may have rounded to, and then its pattern."""
    arguments = replay.fp64_arguments()
    draws = hidden_mask.visible_draws(arguments)
    if not (count := draws.numel()):
        return ""
    asked = arguments["keep_prob"] if "keep_prob" in arguments else 1 - arguments["dropout_p"]
    observed = int(draws.count_nonzero()) / count
    nearest = min(max(observed, asked - hidden_mask.resolution), asked + hidden_mask.resolution)
    expected, margin = expected_ones(torch.tensor(nearest, dtype=torch.float64).expand(count), draws.dtype)
    if abs(observed * count - expected) > margin:
        return f"it keeps {observed:.1%} of {count:,} weights, and should keep {asked:.1%}"
    return check_bernoulli(draws, {"p": nearest}) if hidden_mask.is_independent else ""
