"""Computes the gated delta rule, which is linear attention, and the short convolution in front of it."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.bench_functions.results import (
    NotModelled,
    PartialOutput,
    Rounding,
    Unspecified,
    mark_unspecified,
    no_rounding,
    require_defaults,
)

_CHUNK = 64
# Speculative decoding keeps a longer window of tokens only for convolutions of this width.
_SPECULATIVE_WIDTH = 4


def _for_each_value_head(tensor: Tensor, heads: int, dim: int) -> Tensor:
    return tensor.repeat_interleave(heads // tensor.shape[dim], dim)


def _partial(value: Tensor, written: Tensor) -> PartialOutput:
    """Return an output of which only some positions of the leading dimensions are written."""
    return PartialOutput(value, ignored=~written.view(*written.shape, *[1] * (value.dim() - written.dim())))


def _shared_states(state: Tensor, slots_by_sequence: list[set[int]], name: str) -> set[int]:
    """Return the slots that several sequences write, as padding does, and mark them as unspecified."""
    counts = Counter(slot for slots in slots_by_sequence for slot in slots if slot >= 0)
    if max(counts, default=0) >= len(state):
        raise NotModelled(f"the result is not specified for `{name}` out of range")
    if shared := {slot for slot, count in counts.items() if count > 1}:
        ignored = state.new_zeros(len(state), *[1] * (state.dim() - 1), dtype=torch.bool)
        ignored[list(shared)] = True
        mark_unspecified(state, ignored)
    return shared


def token_spans(lengths: list[int], *, has_start: bool) -> list[range]:
    """Return the tokens of each sequence. With `has_start`, the first entry is where the first sequence starts."""
    return [range(*pair) for pair in pairwise(accumulate(lengths if has_start else [0, *lengths]))]


def recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    actual_seq_lengths: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    *,
    has_start: bool = False,
) -> PartialOutput:
    """Advance each sequence from the state of its last accepted token, and store the state after every token."""
    if beta is None or scale is None or actual_seq_lengths is None or ssm_state_indices is None:
        raise NotModelled("the reference needs `beta`, `scale`, `actual_seq_lengths` and `ssm_state_indices`")
    query, key = (_for_each_value_head(each, value.shape[1], 1) for each in (query, key))
    decay = (key.new_zeros(key.shape) + (0 if g is None else g[..., None]) + (0 if gk is None else gk)).exp()
    spans, slots = token_spans(actual_seq_lengths.tolist(), has_start=has_start), ssm_state_indices.flatten().tolist()
    if spans[-1].stop > min(len(value), len(slots)):
        raise NotModelled("the result is not specified for `actual_seq_lengths` that exceed the tokens")
    owned = [set(slots[span.start : span.stop]) for span in spans]
    shared = _shared_states(state, owned, "ssm_state_indices")
    accepted = [1] * len(spans) if num_accepted_tokens is None else num_accepted_tokens.tolist()
    output, written = torch.zeros_like(value), value.new_zeros(len(value), dtype=torch.bool)
    for span, own, count in zip(spans, owned, accepted, strict=False):
        if min(own, default=-1) < 0:
            continue
        if not 0 < count <= len(span):
            raise NotModelled("the result is not specified for `num_accepted_tokens` outside the sequence")
        current = state[slots[span[count - 1]]]
        written[span.start : span.stop] = slots[span[count - 1]] not in shared
        for token in span:
            current = current * decay[token, :, None]
            correction = beta[token, :, None, None] * (value[token, ..., None] - current @ key[token, ..., None])
            state[slots[token]] = current = current + correction * key[token, :, None]
            output[token] = scale * (current @ query[token, ..., None])[..., 0]
    return _partial(output, written)


def _decay_within(total: Tensor) -> Tensor:
    """Return how much of token j is left at token i of one chunk, given the running sum of the gates."""
    return (total[..., :, None] - total[..., None, :]).clamp(max=0).exp().tril()


def _next_state(state: Tensor, key: Tensor, new_values: Tensor, total: Tensor) -> Tensor:
    """Return the state, as [heads, key width, value width], after one chunk."""
    last = total[..., -1:]
    return state * last.exp()[..., None] + (key * (last - total).exp()[..., None]).mT @ new_values


def _chunk_output(query: Tensor, key: Tensor, new_values: Tensor, state: Tensor, total: Tensor) -> Tensor:
    return (query * total.exp()[..., None]) @ state + (query @ key.mT * _decay_within(total)) @ new_values


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _chunks(span: range, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, span.stop)) for start in span[::size])


def chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor | None = None,
    initial_state: Tensor | None = None,
    actual_seq_lengths: Tensor | None = None,
    scale: float | None = None,
    g: Tensor | None = None,
    *,
    rounding: Rounding = no_rounding,
) -> tuple[PartialOutput, PartialOutput]:
    """Run whole sequences from their initial states, and return every token's output and the final states."""
    if beta is None or initial_state is None or actual_seq_lengths is None:
        raise NotModelled("the reference needs `beta`, `initial_state` and `actual_seq_lengths`")
    output, final = torch.zeros_like(value), initial_state.clone()
    query, key = (_for_each_value_head(each, value.shape[1], 1).transpose(0, 1) for each in (query, key))
    value, rate, gates = value.transpose(0, 1), beta.T[..., None], (torch.zeros_like(beta) if g is None else g).T
    spans = token_spans(actual_seq_lengths.tolist(), has_start=False)
    for sequence, span in enumerate(spans):
        state = initial_state[sequence].mT
        for chunk in _chunks(span, _CHUNK):
            keys, total = key[:, chunk], gates[:, chunk].cumsum(-1)
            # Each token's correction depends on those before it, which makes a triangular system.
            system = rate[:, chunk] * (keys @ keys.mT) * _decay_within(total)
            inverse = rounding(
                torch.linalg.solve_triangular(system, _identity(system), upper=False, unitriangular=True)
            )
            w, u = (rounding(inverse @ (rate[:, chunk] * x)) for x in (keys * total.exp()[..., None], value[:, chunk]))
            state = rounding(state)
            new_values = rounding(u - w @ state)
            output[chunk] = _chunk_output(query[:, chunk], keys, new_values, state, total).transpose(0, 1)
            state = _next_state(state, keys, new_values, total)
        final[sequence] = state.mT
    written = torch.arange(len(output), device=output.device) < spans[-1].stop
    return _partial(output * (1 if scale is None else scale), written), _partial(final, actual_seq_lengths > 0)


def _sequences(k: Tensor, cu_seqlens: list[int] | None) -> list[tuple[int, range]]:
    """Return each sequence's row in the batch, and its tokens."""
    if cu_seqlens:
        return [(0, range(*pair)) for pair in pairwise(cu_seqlens)]
    return [(row, range(k.shape[2])) for row in range(len(k))]


def chunk_count(tokens: int, cu_seqlens: list[int] | None, chunk_size: int | None) -> int:
    """Return how many chunks one row of the batch has."""
    return sum(-((start - end) // (chunk_size or _CHUNK)) for start, end in pairwise(cu_seqlens or [0, tokens]))


def _written_tokens(v: Tensor, cu_seqlens: list[int] | None) -> Tensor:
    first, *_, end = cu_seqlens or (0, v.shape[2])
    tokens = torch.arange(v.shape[2], device=v.device).expand(v.shape[:3])
    return (tokens >= first) & (tokens < end)


def _require_all_chunks(count: int, chunk_indices: list[int] | None) -> None:
    if chunk_indices and len(chunk_indices) != 2 * count:
        raise NotModelled("the reference models `chunk_indices` only as all the chunks of `cu_seqlens`")


def chunk_states(
    k: Tensor,
    w: Tensor,
    u: Tensor,
    g: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    chunk_size: int | None = None,
    save_new_value: bool | None = True,
    cu_seqlens: list[int] | None = None,
    chunk_indices: list[int] | None = None,
    use_exp2: bool | None = False,
    transpose_state_layout: bool | None = False,
    *,
    rounding: Rounding = no_rounding,
) -> tuple[Tensor, PartialOutput, PartialOutput | Unspecified]:
    """Compute the state before each chunk, the corrected values and the final states. `g` is summed within chunks."""
    require_defaults(
        save_new_value=(save_new_value, True),
        use_exp2=(use_exp2, False),
        transpose_state_layout=(transpose_state_layout, False),
    )
    _require_all_chunks(count := chunk_count(k.shape[2], cu_seqlens, chunk_size), chunk_indices)
    k, w = (_for_each_value_head(each, u.shape[1], 1) for each in (k, w))
    g, sequences, shape = (
        u.new_zeros(u.shape[:3]) if g is None else g,
        _sequences(k, cu_seqlens),
        (k.shape[3], u.shape[3]),
    )
    states, new_values, finals = [], torch.zeros_like(u), []
    for sequence, (row, span) in enumerate(sequences):
        state = u.new_zeros(u.shape[1], *shape) if initial_state is None else initial_state[sequence]
        for chunk in _chunks(span, chunk_size or _CHUNK):
            states.append(state := rounding(state))
            new_values[row, :, chunk] = u[row, :, chunk] - w[row, :, chunk] @ state
            state = _next_state(state, k[row, :, chunk], rounding(new_values[row, :, chunk]), g[row, :, chunk])
        finals.append(state)
    has_tokens = torch.tensor([bool(span) for _, span in sequences], device=u.device)
    return (
        torch.unflatten(torch.stack(states), 0, (len(u), count)).transpose(1, 2),
        _partial(new_values, _written_tokens(u, cu_seqlens)),
        _partial(torch.stack(finals), has_tokens) if output_final_state else Unspecified(),
    )


def chunk_outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    h: Tensor,
    scale: float,
    g: Tensor | None = None,
    cu_seqlens: list[int] | None = None,
    chunk_indices: list[int] | None = None,
    chunk_size: int | None = None,
    transpose_state_layout: bool | None = False,
) -> PartialOutput:
    """Compute each token's output from the state before its chunk and the corrected values within it."""
    require_defaults(transpose_state_layout=(transpose_state_layout, False))
    _require_all_chunks(chunk_count(k.shape[2], cu_seqlens, chunk_size), chunk_indices)
    q, k = (_for_each_value_head(each, v.shape[1], 1) for each in (q, k))
    g, output = v.new_zeros(v.shape[:3]) if g is None else g, torch.zeros_like(v)
    states = iter(h.reshape(*v.shape[:2], -1, k.shape[3], v.shape[3]).transpose(1, 2).flatten(0, 1))
    for row, span in _sequences(k, cu_seqlens):
        for chunk in _chunks(span, chunk_size or _CHUNK):
            part = (row, slice(None), chunk)
            output[part] = scale * _chunk_output(q[part], k[part], v[part], next(states), g[part])
    return _partial(output, _written_tokens(v, cu_seqlens))


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    conv_states: Tensor,
    bias: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    activation_mode: int = 0,
    pad_slot_id: int = -1,
    run_mode: int = 0,
    output: Tensor | None = None,
) -> PartialOutput:
    """Convolve each channel with its cached tokens in front, apply SiLU if asked, and cache the last tokens."""
    tokens, width, is_update = x.flatten(0, -2), len(weight), run_mode == 1
    if x.dim() == 2 and query_start_loc is not None:
        spans = [range(*pair) for pair in pairwise(query_start_loc.tolist())]
    else:
        spans = token_spans([len(tokens) // len(x)] * len(x), has_start=False)
    lines = list(range(len(spans))) if cache_indices is None else first_column(cache_indices).tolist()
    lines = [line if span and line != pad_slot_id else -1 for line, span in zip(lines, spans, strict=False)]
    shared = _shared_states(conv_states, [{line} for line in lines], "cache_indices")
    is_speculative = is_update and num_accepted_tokens is not None and width == _SPECULATIVE_WIDTH
    result, written = torch.zeros_like(tokens), tokens.new_zeros(len(tokens), dtype=torch.bool)
    for sequence, (line, span) in enumerate(zip(lines, spans, strict=False)):
        if line < 0:
            continue
        state, rows, first = conv_states[line], slice(span.start, span.stop), 0
        if is_speculative and num_accepted_tokens is not None:
            first = max(0, min(int(num_accepted_tokens[sequence]) - 1, len(state) - width + 1))
        history = state[first : first + width - 1]
        continues = is_update or (has_initial_state is not None and has_initial_state[sequence])
        window = torch.cat([history if continues else torch.zeros_like(history), tokens[rows]])
        result[rows], written[rows] = (window.unfold(0, width, 1) * weight.T).sum(-1), line not in shared
        kept = window[1:] if is_speculative and len(window) - 1 <= len(state) else window[1 - width :]
        state[: len(kept)] = kept
    result = result if bias is None else result + bias
    result = (functional.silu(result) if activation_mode else result).view(x.shape)
    if output is not None:
        output.copy_(result)
    return _partial(result, written.view(x.shape[:-1]))


def first_column(cache_indices: Tensor) -> Tensor:
    """Return each sequence's line of the cache. Speculative decoding passes a table, whose first column counts."""
    return cache_indices[:, 0] if cache_indices.dim() == 2 else cache_indices
