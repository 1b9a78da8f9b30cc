"""Compares the references for the gated delta rule with kernels that keep their intermediates in 16 bits."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from helpers.references import expect, fails, ints, passes
from helpers.serving import assert_judges, captured, samples_in, whole_and_sliced
from torch.nn import functional

from msprobe_lite.records.result import Status


def rounded(tensor):
    return tensor.bfloat16().float()


def recurrent(query, key, value, state, beta, g, scale, actual_seq_lengths, ssm_state_indices, skip=0, **others):
    output, token, accepted = torch.full_like(value, torch.nan), 0, others["num_accepted_tokens"]
    for sequence, length in enumerate(actual_seq_lengths.tolist()[skip:]):
        first = token + (0 if accepted is None else accepted[sequence] - 1)
        current = state[ssm_state_indices[first]].float() if length else None
        for step in range(token, token := token + length):
            q, k = (each[step].float().repeat_interleave(2, 0) for each in (query, key))
            rate = beta[step].float()[:, None, None]
            forget = torch.eye(k.shape[-1]) - rate * k[:, :, None] * k[:, None]
            current = g[step].exp()[:, None, None] * current @ forget + rate * value[step, :, :, None] * k[:, None]
            state[ssm_state_indices[step]], output[step] = current, scale * torch.einsum("hvk,hk->hv", current, q)
    return output


def chunks(ends):
    for sequence, (start, end) in enumerate(pairwise(ends)):
        yield from ((sequence, slice(first, min(first + 64, end))) for first in range(start, end, 64))


def states_kernel(k, w, u, g, cu_seqlens, initial_state, **_):
    k, final, states = k[0].float().repeat_interleave(u.shape[1] // k.shape[1], 0), initial_state.clone(), []
    new_values = torch.zeros_like(u)
    for sequence, rows in chunks(cu_seqlens):
        states.append(state := rounded(final[sequence]))
        gates = g[0, :, rows, None]
        new_values[0, :, rows] = values = u[0, :, rows] - w[0, :, rows].float() @ state
        final[sequence] = state * gates[:, -1:].exp() + k[:, rows].mT @ rounded(values * (gates[:, -1:] - gates).exp())
    return torch.stack(states, 1)[None].bfloat16(), new_values, final


def outputs_kernel(q, k, v, h, scale, g, cu_seqlens, **_):
    q, k = (each[0].float().repeat_interleave(v.shape[1] // each.shape[1], 0) for each in (q, k))
    output = torch.zeros_like(v)
    for number, (_, rows) in enumerate(chunks(cu_seqlens)):
        gates = g[0, :, rows, None]
        weights = rounded(((gates - gates.mT).exp() * (q[:, rows] @ k[:, rows].mT)).tril())
        earlier = gates.exp() * (q[:, rows] @ h[0, :, number].float())
        output[0, :, rows] = scale * (earlier + weights @ v[0, :, rows].float())
    return output


def prepared(key, value, beta, g, actual_seq_lengths):
    """Return the arguments of the two kernels, computed through an inverse that is rounded to 16 bits."""
    k, v, rate = key.transpose(0, 1), value.transpose(0, 1), beta.T[..., None].float()
    wide, ends = k.float().repeat_interleave(len(v) // len(k), 0), [0, *actual_seq_lengths.cumsum(0).tolist()]
    w, u, total = torch.zeros_like(wide), torch.zeros_like(v), torch.zeros_like(g.T)
    for _, rows in chunks(ends):
        total[:, rows] = g.T[:, rows].cumsum(-1)
        gates, keys = total[:, rows, None], wide[:, rows]
        lower = (rate[:, rows] * (keys @ keys.mT) * (gates - gates.mT).exp()).tril(-1)
        inverse = rounded((torch.eye(lower.shape[-1]) + lower).inverse())
        w[:, rows] = inverse @ rounded(rate[:, rows] * keys * gates.exp())
        u[:, rows] = inverse @ rounded(rate[:, rows] * v[:, rows])
    return {"k": k[None], "w": w[None].bfloat16(), "u": u[None], "g": total[None], "cu_seqlens": ends}


def whole_sequences(query, initial_state, scale, **others):
    given = prepared(**others)
    states, values, final = states_kernel(**given, initial_state=initial_state.mT)
    output = outputs_kernel(query.transpose(0, 1)[None], v=values, h=states, scale=scale, **given)
    return output[0].transpose(0, 1).contiguous(), final.mT.contiguous()


def convolution(x, weight, conv_states, bias, query_start_loc, cache_indices, has_initial_state, run_mode, **others):
    output, accepted = others.get("output", torch.empty_like(x)).fill_(torch.nan), others["num_accepted_tokens"]
    for sequence, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        if (line := cache_indices[sequence]) >= 0 and end > start:
            first = 0 if accepted is None else accepted[sequence] - 1
            history = conv_states[line, first : first + 3] * bool(run_mode or has_initial_state[sequence])
            window = torch.cat([history, x[start:end]])
            summed = functional.conv1d(window.T.float(), weight.T[:, None].float(), groups=x.shape[1]).T
            output[start:end] = functional.silu(summed + (0 if bias is None else bias))
            kept = window[-3:] if accepted is None else window[1:]
            conv_states[line, : len(kept)] = kept
    return output


def convolution_of_vllm(conv_state, initial_state_mode_opt, **others):
    others = {name.removesuffix("_opt"): value for name, value in others.items()}
    return convolution(conv_states=conv_state, has_initial_state=initial_state_mode_opt, **others)


RECURRENT, WHOLE = "npu::npu_recurrent_gated_delta_rule", "npu::npu_chunk_gated_delta_rule"
STATES = "_C_ascend::chunk_gated_delta_rule_fwd_h"
KERNELS = {
    RECURRENT: (recurrent, "g"),
    "_C_ascend::npu_recurrent_gated_delta_rule": (partial(recurrent, skip=1), "ssm_state_indices"),
    WHOLE: (whole_sequences, "initial_state"),
    STATES: (states_kernel, "initial_state"),
    "_C_ascend::chunk_fwd_o": (outputs_kernel, "h"),
    "npu::causal_conv1d": (convolution, "weight"),
    "_C_ascend::npu_causal_conv1d_custom": (convolution_of_vllm, "cache_indices_opt"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_a_correct_kernel_passes_and_a_faulty_one_fails(name):
    assert_judges(name, *KERNELS[name])


def long_sequence(tokens, decay, rate, likeness):
    """Return the arguments for one sequence. `likeness` is the size of a direction that all its keys share."""
    query, key = (functional.normalize(torch.randn(tokens, 1, 128) + likeness * torch.randn(128), dim=-1) for _ in "qk")
    inputs = {"query": query, "key": key, "value": torch.randn(tokens, 1, 16), "beta": rate * torch.rand(tokens, 1)}
    inputs = {name: each.bfloat16() for name, each in (inputs | {"initial_state": torch.randn(1, 1, 16, 128)}).items()}
    return inputs | {"g": -decay * torch.rand(tokens, 1), "actual_seq_lengths": ints([tokens]), "scale": 0.1}


def state_arguments(arguments):
    given = prepared(*(arguments[name] for name in ("key", "value", "beta", "g", "actual_seq_lengths")))
    return given | {"initial_state": arguments["initial_state"].mT.float(), "output_final_state": True}


@pytest.mark.slow
@pytest.mark.parametrize(("decay", "rate", "likeness"), [(1e-4, 1, 2), (1e-4, 0.01, 0)])
def test_a_state_that_is_rounded_after_every_chunk_raises_no_alarm(decay, rate, likeness):
    arguments = long_sequence(2048, decay, rate, likeness)
    passes(captured(WHOLE, whole_sequences, arguments))
    passes(captured(STATES, states_kernel, state_arguments(arguments)))


def test_a_long_sequence_shows_a_rate_that_is_5_percent_off():
    arguments = long_sequence(1024, 0.1, 1, 0)
    fails(captured(WHOLE, lambda beta, **others: whole_sequences(beta=beta * 0.95, **others), arguments))


def test_padding_may_share_state_0_and_real_sequences_may_share_none():
    arguments = samples_in(RECURRENT)[0]
    for lengths, slots in (([1, 1, 1], [4, 0, 0]), ([1, 0, 0], [4, 4, -1]), ([3], [4, 4, 4])):
        changes = {"actual_seq_lengths": ints(lengths), "ssm_state_indices": ints(slots)}
        for call in whole_and_sliced(RECURRENT, recurrent, arguments | changes):
            passes(call)
    for call in whole_and_sliced(RECURRENT, recurrent, arguments | {"ssm_state_indices": ints([4, 2, 4])}):
        expect(Status.ERROR, call, words="`ssm_state_indices` names one slot twice: entries 0 and 2 are both 4")


def test_padded_sequences_of_the_convolution_raise_no_alarm():
    name = "npu::causal_conv1d"
    for starts, lines in (([0, 1, 2, 3], [2, -1, -1]), ([0, 1, 2, 3], [2, 0, 0]), ([0, 1, 1, 1], [2, 2, 9])):
        arguments = samples_in(name)[1] | {"query_start_loc": ints(starts), "cache_indices": ints(lines)}
        for call in whole_and_sliced(name, convolution, arguments):
            passes(call)
