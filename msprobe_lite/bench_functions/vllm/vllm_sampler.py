"""Tests the tokens that vLLM's CPU sampler chooses. Several may be correct, so each is tested for being possible."""

import math

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import PartialOutput

# A correct sampler draws one of the tokens that together have this probability about once in so many draws.
_RAREST_TAIL = 1e-10


def greedy_argmax(logits: Tensor) -> PartialOutput:
    """Choose a token with the largest logit, whichever of equal ones."""
    return _any_of(logits, logits == logits.amax(1, keepdim=True))


def gumbel_argmax(logits: Tensor, seeds: Tensor) -> PartialOutput:
    """Draw a token. It must not be masked, nor among the least likely 1e-10. The distribution is not tested."""
    ascending, order = logits.double().softmax(1).sort(1)
    return _any_of(logits, (ascending.cumsum(1) > _RAREST_TAIL).gather(1, order.argsort(1)))


def _any_of(logits: Tensor, allowed: Tensor) -> PartialOutput:
    best = logits.argmax(1)

    def accept_allowed(got: Tensor) -> Tensor:
        if got.shape != best.shape or got.dtype != best.dtype:
            return got
        tokens = got.to(best.device)
        in_range = tokens.clamp(0, logits.shape[1] - 1)
        is_allowed = allowed.gather(1, in_range[:, None])[:, 0] & (tokens == in_range)
        return torch.where(is_allowed, best, tokens).to(got.device)

    # Such a row has no largest logit, or no softmax.
    undefined = ~(logits < math.inf).all(1) | (logits == -math.inf).all(1)
    return PartialOutput(best, accept_allowed, ignored=undefined, shape=tuple(best.shape))
