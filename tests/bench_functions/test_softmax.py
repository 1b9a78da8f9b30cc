"""Compares the references that are built on softmax with torch's own functions and autograd."""

from functools import partial

import pytest
import torch
from helpers.references import (
    Formula,
    call_with_result,
    expect,
    for_each,
    gradient_of,
    skips,
)
from torch.nn import functional

from msprobe_lite.records.result import Status


def masked_softmax(x, mask, scale, fixed=False):
    return functional.softmax(torch.where(mask, -10000, x * scale), -1)


def masked_softmax_backward(grad, y, mask, scale, fixed):
    return torch._softmax_backward_data(grad, y, -1, y.dtype) * scale * ~mask


def gate(x, finished, k, later_first=False):
    experts, rows = x.shape[-1], x[..., 0].numel()
    weights, ids = (x.flip(-1) if later_first else x).softmax(-1).sort(stable=True, dim=-1, descending=True)
    ids = (experts - 1 - ids if later_first else ids)[..., :k]
    ids = ids if finished is None else ids.masked_fill(finished[..., None], experts)
    rows_of_choices = torch.tensor([[j * rows + i for j in range(k)] for i in range(rows)]).view(ids.shape)
    return [weights[..., :k], ids.int(), rows_of_choices.int()]


def soft_loss(x, labels):
    return functional.cross_entropy(x, labels, reduction="none")


def hard_loss(x, target, weight, reduction, ignore_index, smoothing):
    log_prob, classes = x.log_softmax(-1), x.shape[-1]
    weight, kept = x.new_ones(classes) if weight is None else weight, (target != ignore_index).to(x)
    target = target.clamp(min=0)
    labels = (1 - smoothing) * functional.one_hot(target, classes).to(x) + smoothing / classes
    losses = -(labels * weight * log_prob).sum(-1) * kept
    total = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / (weight[target] * kept).sum()}[reduction]
    return [total.view(-1), log_prob, x.new_empty(0), x.new_empty(0)]


def torchs_loss(x, target, weight, **settings):
    return functional.cross_entropy(x, target, weight, **settings).view(-1)


SOFTMAX = Formula("npu::npu_scaled_masked_softmax", masked_softmax)
LOSS = Formula("npu::npu_cross_entropy_loss", hard_loss)
LOSS_BACKWARD = Formula("npu::npu_cross_entropy_loss_backward", gradient_of(torchs_loss))


@for_each(
    SOFTMAX,
    Formula("npu::npu_scaled_masked_softmax_backward", masked_softmax_backward),
    Formula("npu::npu_moe_gating_top_k_softmax", gate),
    Formula("npu::npu_moe_gating_top_k_softmax", partial(gate, later_first=True)),
    Formula("npu::npu_softmax_cross_entropy_with_logits", soft_loss),
    Formula("npu::npu_softmax_cross_entropy_with_logits_backward", gradient_of(soft_loss)),
    LOSS,
    LOSS_BACKWARD,
)
def test_the_reference_agrees_with_an_independent_formula(formula, device):
    formula.assert_agrees(device)


@pytest.mark.parametrize(
    ("formula", "name", "value"),
    [(SOFTMAX, "fixed_triu_mask", True), (LOSS, "return_zloss", True), (LOSS_BACKWARD, "label_smoothing", 0.1)],
)
def test_a_value_that_is_not_modelled_is_a_skip_that_names_it(formula, name, value):
    skips(formula.first_call(**{name: value}), name)


def test_an_inverted_softmax_mask_is_a_warning(device):
    arguments = {"x": torch.randn(6, 6), "mask": torch.ones(6, 6, dtype=torch.bool).tril(), "scale": 0.5}
    call = call_with_result("npu.npu_scaled_masked_softmax", masked_softmax(*arguments.values()), **arguments)
    expect(Status.WARNING, call, device, "`mask` hides each token from itself")


@pytest.mark.parametrize(
    ("logits", "ids", "status", "words"),
    [
        ([3, 1, 1, 0], [0, 2], Status.PASS, ""),
        ([3, 3, 1, 0], [1, 1], Status.ERROR, ""),
        ([3, 1, 1, 0], [0, 3], Status.ERROR, ""),
        ([3, 1, 0, 1], [0, 4], Status.ERROR, ""),
        ([0, -200, -300, -400], [0, 3], Status.PASS, ""),
        ([3, 0.001, 0.002, -1], [0, 1], Status.PASS, "ranked by their weights in bfloat16"),
    ],
)
def test_experts_may_swap_only_if_their_weights_tie(logits, ids, status, words, device):
    x = torch.tensor([logits], dtype=torch.bfloat16)
    weights, _, rows_of_choices = gate(x.float(), None, 2)
    result = [weights.bfloat16(), torch.tensor([ids], dtype=torch.int32), rows_of_choices]
    expect(status, call_with_result("npu.npu_moe_gating_top_k_softmax", result, x=x, k=2), device, words)
