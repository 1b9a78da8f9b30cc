"""Filters logits before a token is drawn from them."""

import math

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import NotModelled, PartialOutput

_FP32_ROUNDOFF = torch.finfo(torch.float32).eps / 2


def top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> PartialOutput:
    """Keep the k largest logits with their ties, then the fewest whose probability reaches p. The rest become -inf."""
    width = logits.shape[1]
    ascending, order = logits.double().sort(stable=True)
    if k is not None:
        if not k.is_meta and ((k < 1) | (k > width)).any():
            raise NotModelled("the reference does not model a `k` below 1 or above the number of logits")
        ascending = ascending.masked_fill(ascending < ascending.gather(1, width - k.long()[:, None]), -math.inf)
    dropped = fewest = most = (ascending == -math.inf).sum(1, keepdim=True)
    if p is not None:
        dropped, fewest, most = (count.maximum(dropped) for count in _dropped_by_top_p(ascending, p.double()))
    expected = logits.masked_fill(order.argsort() < dropped, -math.inf)

    def resolve_ties(got: Tensor) -> Tensor:
        """Accept a row that keeps an allowed number of the largest logits, whichever of equal ones it keeps."""
        if got.shape != expected.shape:
            return got
        values = got.to(expected.device).double()
        is_dropped = values == -math.inf
        count = is_dropped.sum(1, keepdim=True)
        smallest_kept = logits.masked_fill(is_dropped, math.inf).amin(1, keepdim=True)
        valid = torch.where(is_dropped, logits <= smallest_kept, values == logits).all(1, keepdim=True)
        valid &= (fewest <= count) & (count <= most)
        return torch.where(valid.to(got.device), expected.to(got), got)

    # Neither the order nor the softmax of such a row is defined.
    undefined = ~(logits < math.inf).all(1, keepdim=True)
    return PartialOutput(expected, resolve_ties, ignored=undefined, shape=tuple(logits.shape))


def _dropped_by_top_p(ascending: Tensor, p: Tensor) -> list[Tensor]:
    """Return how many logits of each row are dropped: in exact arithmetic, and at least and at most in fp32."""
    totals, threshold = ascending.softmax(1).cumsum(1)[:, :-1], 1 - p[:, None]  # the largest logit always stays
    # A kernel may compute `1 - p` in the 16-bit dtype that holds p.
    narrow = (torch.float16, torch.bfloat16)
    thresholds = [torch.where((p.to(each) == p)[:, None], threshold.to(each), threshold) for each in narrow]
    candidates = torch.stack([threshold, *thresholds])
    # Equal terms all round one way, and logits that were once 16-bit values have long runs of them.
    run_lengths = torch.searchsorted(ascending, ascending, right=True) - torch.searchsorted(ascending, ascending)
    coherent = run_lengths.masked_fill(ascending == -math.inf, 0).sum(1, keepdim=True).double().sqrt() / 2
    margin = (32 + 2 * math.sqrt(ascending.shape[1]) + coherent) * _FP32_ROUNDOFF
    limits = threshold, candidates.amin(0) - margin, candidates.amax(0) + margin
    return [(totals <= limit).sum(1, keepdim=True) for limit in limits]
