"""Compares the references for torch's fused attention with its plain attention and autograd."""

import pytest
import torch
from helpers.references import (
    randn,
    reference,
)
from torch.nn import functional
from torch.testing import assert_close


@pytest.mark.parametrize("backend", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_with_grouped_heads(backend, is_causal):
    query, key, value, grad = randn(2, 4, 5, 8), randn(2, 2, 5, 8), randn(2, 2, 5, 8), randn(2, 4, 5, 8)
    expected = functional.scaled_dot_product_attention(query, key, value, is_causal=is_causal, enable_gqa=True)
    op, arguments = f"aten._scaled_dot_product_{backend}_attention", {"query": query, "key": key, "value": value}
    out, statistic = reference(op, **arguments, is_causal=is_causal)
    assert_close(out.value, expected)
    padded = functional.pad(statistic.value, (0, 27))
    grads = reference(
        f"{op}_backward", **arguments, grad_out=grad, out=out.value, logsumexp=padded, is_causal=is_causal
    )
    assert_close(tuple(grads), torch.autograd.grad(expected, (query, key, value), grad))
