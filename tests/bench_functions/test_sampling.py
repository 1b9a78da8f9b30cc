"""Compares the reference for top-k and top-p with a filter that works from the largest logit down."""

import torch
from helpers.references import call_with_result, fails, ints, passes, skips
from helpers.stand_ins import assert_samples_agree, expect_both_ways

from msprobe_lite.records.result import Status

OP, OUT = "npu.npu_top_k_top_p", -torch.inf


def kernel(logits, p=None, k=None):
    """Of equal logits at the limit of top-p this keeps the first, where the reference keeps the last."""
    values, order = logits.float().sort(descending=True, stable=True)
    if k is not None:
        values = values.masked_fill(values < values.gather(1, k.long()[:, None] - 1), OUT)
    if p is not None:
        probabilities = values.softmax(1)
        values = values.masked_fill(probabilities.cumsum(1) - probabilities >= p.float()[:, None], OUT)
    return values.scatter(1, order, values).to(logits.dtype)


def test_the_samples():
    assert_samples_agree("npu::npu_top_k_top_p", kernel, [torch.float32, torch.bfloat16])


def test_a_whole_vocabulary_with_requests_that_filter_nothing():
    logits = (3 * torch.randn(4, 50_000)).bfloat16().float()
    arguments = {"logits": logits, "p": torch.tensor([0.9, 1.0, 0.999, 0.3]), "k": ints([50_000, 50_000, 900, 20])}
    expect_both_ways(Status.PASS, OP, kernel(**arguments), **arguments)
    expect_both_ways(Status.ERROR, OP, kernel(**arguments | {"p": arguments["p"] / 2}), **arguments)


def test_equal_probabilities_that_all_round_one_way():
    logits, p = torch.zeros(1, 100_000), torch.tensor([0.1])
    totals = torch.from_numpy(logits.softmax(1).numpy().cumsum(1))  # torch's own cumsum adds in fp64
    passes(call_with_result(OP, logits.masked_fill(totals <= 1 - p, OUT), logits=logits, p=p))
    fails(call_with_result(OP, logits.masked_fill(totals <= 0.99 - p, OUT), logits=logits, p=p))


def test_ties_and_the_limits_of_both_filters():
    def call(kept, **arguments):
        logits = torch.tensor([[4.0, 1.0, 1.0, 2.0]]).log()
        return call_with_result(OP, logits.masked_fill(torch.tensor(kept) == 0, OUT), logits=logits, **arguments)

    passes(call([1, 1, 1, 1], k=ints([3])))
    fails(call([1, 1, 0, 1], k=ints([3])))
    for kept in ([1, 1, 0, 1], [1, 0, 1, 1]):
        passes(call(kept, p=torch.tensor([0.8])))
    for kept in ([1, 0, 0, 1], [1, 1, 1, 1], [1, 1, 1, 0]):
        fails(call(kept, p=torch.tensor([0.8])))
    for kept in ([1, 0, 0, 1], [1, 1, 0, 1]):  # the first two reach p exactly
        passes(call(kept, p=torch.tensor([0.75])))
    passes(call([1, 0, 0, 0], p=torch.tensor([0.0])))
    fails(call([0, 0, 0, 0], p=torch.tensor([0.0])))
    skips(call([1, 1, 1, 1], k=ints([0])), "k")
