"""Slices torch's scaled dot-product attention by batch and head, and with `max_elements` also by token."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.attention import TOKEN_POSITIONS, positions_in_sequence
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import WHOLE, Computed, Layout, SliceContext, SlicePlan, axis_per_dim, require
from msprobe_lite.operators.slicing.rules.tokens import KEY_TOKEN, QUERY_TOKEN, Sequence, Slicing, Tokens, slicings

# Random state and sequence offsets, which are passed on unchanged.
_OPAQUE = ("philox_seed", "philox_offset", "cum_seq_q", "cum_seq_k")


def weight_count(args: BoundArguments) -> int:
    """Return how many attention weights a call computes."""
    return int(args["query"].shape[:-1].numel() * args["key"].shape[-2])


def forward(
    args: BoundArguments, *, logsumexp: bool = True, may_pad: bool = False, max_elements: int | None = None
) -> Iterator[SlicePlan]:
    """Slice the output and its log-sum-exp.

    Clear `logsumexp` if the second result is something else. Set `may_pad` if the backend may pad its tokens.
    """
    has_logsumexp = logsumexp and args.schema.returns > 1 and args["compute_log_sumexp"] is not False
    for slicing, inputs in _input_layouts(args, False, may_pad, max_elements):
        outputs = [(*inputs["query"], args["value"].shape[-1]), inputs["logsumexp"] if has_logsumexp else None]
        yield slicing.plan(inputs, outputs, {})


def backward(args: BoundArguments, *, max_elements: int | None = None) -> Iterator[SlicePlan]:
    """Slice the gradients of the query, the key, the value and the bias."""
    wanted = args["grad_input_mask"] or [True, True, True, False]
    is_padded = args["query"].shape[:-1] != args["logsumexp"].shape[: args["query"].dim() - 1]
    for slicing, inputs in _input_layouts(args, True, is_padded, max_elements):
        layouts = [(*inputs[name], args[name].shape[-1]) for name in ("query", "key", "value")]
        layouts.append((*inputs["query"], slicing.keys.entry))
        produced = [slicing.gives_query, slicing.gives_keys, slicing.gives_keys, slicing.gives_query]
        choices = zip(layouts, produced, wanted, strict=True)
        outputs = [layout if is_produced and is_wanted else None for layout, is_produced, is_wanted in choices]
        if any(outputs):
            yield slicing.plan(inputs, outputs, {})


def forward_with_mask(args: BoundArguments, *, max_elements: int | None = None) -> Iterator[SlicePlan]:
    """Slice an operator that has no reference into calls that torch's own kernel can replay."""
    return (_with_mask(args, plan) for plan in forward(args, max_elements=max_elements))


def backward_with_mask(args: BoundArguments, *, max_elements: int | None = None) -> Iterator[SlicePlan]:
    """Slice the gradients into calls that torch's CPU kernel can run too, if it sums them in 16 bits.

    Its error then grows with the sequence, and only that kernel's result for the slice tells how far.
    """
    plans = backward(args, max_elements=max_elements)
    return (_with_mask(args, plan) for plan in plans) if args["query"].element_size() == 2 else plans


def _with_mask(args: BoundArguments, plan: SlicePlan) -> SlicePlan:
    """Return the plan with a mask in place of `is_causal` and of the tokens' positions."""
    positions, dtype, device = plan.overrides.pop(TOKEN_POSITIONS, None), args["query"].dtype, args["query"].device
    if positions is None or not args["is_causal"]:
        return plan
    require(args["attn_mask"] is None)

    def causal_mask(context: SliceContext) -> Tensor:
        shape = [context.size(plan.inputs[name][-1]) for name in ("query", "key")]
        mask = torch.zeros(shape, dtype=dtype, device=device)
        row, column, _ = positions_in_sequence(mask, positions(context))
        return mask.masked_fill_(column > row, -math.inf)

    plan.overrides |= {"is_causal": False, "attn_mask": causal_mask}
    return plan


def _input_layouts(
    args: BoundArguments, backward: bool, is_padded: bool, max_elements: int | None
) -> Iterator[tuple[Slicing, dict[str, Any]]]:
    """Yield each way to slice the call, with the layouts of the arguments up to their token dimension."""
    query, key, value = args["query"], args["key"], args["value"]
    require(query.dim() >= 3 and query.shape[:-3] == key.shape[:-3] and key.shape[:-2] == value.shape[:-2])
    require(key.dim() == query.dim())
    batch = axis_per_dim(query.shape[:-3], name="batch")
    sequence = Sequence(
        query.shape[-3],
        key.shape[-3],
        Tokens.whole(QUERY_TOKEN, query.shape[-2], query.device),
        Tokens.whole(KEY_TOKEN, key.shape[-2], query.device),
        width=query.shape[-1] + 2 * value.shape[-1],
        # This holds whether the backend aligns the causal mask with the first key or with the last.
        lookahead=max(0, key.shape[-2] - query.shape[-2]) if args["is_causal"] else None,
    )
    for slicing in slicings(sequence, backward=backward, max_elements=max_elements):
        queries = (*batch, slicing.query_head, slicing.queries.entry)
        keys = (*batch, slicing.key_head, slicing.keys.entry)
        inputs: dict[str, Any] = (
            dict.fromkeys(("query", "out", "grad_out", "grad_out_"), queries)
            | {"logsumexp": _padded_statistic(queries, slicing.queries) if is_padded else queries}
            | dict.fromkeys(("key", "value"), keys)
            | dict.fromkeys(("attn_bias", "attn_mask"), (..., *queries, slicing.keys.entry))
            | dict.fromkeys(_OPAQUE, WHOLE)
        )
        yield slicing, inputs


def _padded_statistic(layout: Layout, queries: Tokens) -> Layout | Computed:
    """Slice a log-sum-exp, whose token dimension a backend may pad."""
    if queries.entry == queries.total:
        return layout
    dim = len(layout) - 1

    def slice_statistic(context: SliceContext, statistic: Tensor) -> Tensor:
        require(statistic.dim() > dim and statistic.shape[dim] >= queries.total)
        return context.gather(statistic.narrow(dim, 0, queries.total), layout)

    return Computed(slice_statistic, layout, traceable=True, relation="slice")
