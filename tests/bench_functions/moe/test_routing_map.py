"""Compares the references for routing by a map with products of dense matrices, and with autograd."""

import torch
from helpers.references import call_with_result, skips
from helpers.stand_ins import assert_samples_agree


def rows_of(routing_map, drop_and_pad):
    """Return the token and the expert of each of the 16 rows."""
    rows = []
    for expert, marks in enumerate(routing_map.T.tolist()):
        chosen, others = ([token for token, mark in enumerate(marks) if mark == wanted] for wanted in (True, False))
        rows += [(token, expert) for token in ((chosen + others)[:4] if drop_and_pad else chosen)]
    return torch.tensor(rows).unbind(1)


def permute(tokens, routing_map, probs, num_out_tokens, drop_and_pad):
    token, expert = rows_of(routing_map, drop_and_pad)
    indices = token if drop_and_pad else torch.tensor(sorted(range(16), key=lambda row: token[row]))
    return tokens[token], None if probs is None else probs[token, expert], indices.int()


def unpermute(permuted_tokens, routing_map, probs, drop_and_pad, **_):
    token, expert = rows_of(routing_map, drop_and_pad)
    weights = (torch.arange(8)[:, None] == token) * (1.0 if probs is None else probs.float()[token, expert])
    return (weights @ permuted_tokens.float()).to(permuted_tokens.dtype)


def unpermute_and_save(sorted_indices, **given):
    probs, (token, expert) = given["probs"], rows_of(given["routing_map"], given["drop_and_pad"])
    order = token.argsort(stable=True)
    saved = (order.int(), token[order].int()) if given["drop_and_pad"] else (None, None)
    weights = None if probs is None else probs[token, expert][slice(None) if given["drop_and_pad"] else order]
    return unpermute(**given), *saved, weights


def gradients(function, inputs, grads):
    """Return the gradients of those inputs that are not None, computed in fp32."""
    leaves = [None if each is None else each.float().requires_grad_() for each in inputs]
    pairs = zip(function(*leaves), grads, strict=False)
    sum((output * grad).sum() for output, grad in pairs if grad is not None).backward()
    return [None if each is None else each.grad.to(grads[0].dtype) for each in leaves]


def permute_grad(permuted_token_out_grad, probs_grad, routing_map, drop_and_pad, **_):
    def forward(tokens, probs):
        return permute(tokens, routing_map, probs, 16, drop_and_pad)

    inputs = torch.zeros(8, 32), None if probs_grad is None else torch.zeros(8, 4)
    return gradients(forward, inputs, [permuted_token_out_grad, probs_grad])


def unpermute_grad(unpermuted_tokens_grad, routing_map, permuted_tokens, probs, drop_and_pad, **_):
    def forward(rows, weights):
        return [unpermute(rows, routing_map, weights, drop_and_pad)]

    return gradients(forward, (permuted_tokens, probs), [unpermuted_tokens_grad])


def test_both_directions_and_their_gradients():
    for name, kernel in {
        "npu_moe_token_permute_with_routing_map": permute,
        "npu_moe_token_permute_with_routing_map_grad": permute_grad,
        "npu_moe_token_unpermute_with_routing_map": unpermute,
        "_npu_moe_token_unpermute_with_routing_map": unpermute_and_save,
        "npu_moe_token_unpermute_with_routing_map_grad": unpermute_grad,
    }.items():
        assert_samples_agree(f"npu::{name}", kernel, [torch.bfloat16])


def test_tokens_with_different_numbers_of_experts_are_a_gap():
    arguments = {"tokens": torch.ones(2, 4), "routing_map": torch.tensor([[1, 1, 1], [0, 1, 0]]).bool()}
    result = torch.ones(4, 4), None, torch.tensor([0, 1, 3, 2]).int()
    call = call_with_result("npu.npu_moe_token_permute_with_routing_map", result, **arguments, num_out_tokens=4)
    skips(call, "routing_map")
