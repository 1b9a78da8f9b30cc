"""Slices vLLM's CPU attention. Its lengths are on the host, so a slice holds only the blocks that its request uses."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from msprobe_lite.bench_functions.vllm.vllm_attention import PLAN_HEADER_BYTES
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import (
    Blocks,
    Computed,
    DerivedAxis,
    PerPosition,
    SliceContext,
    SlicePlan,
    fixed_range,
    require,
)
from msprobe_lite.operators.slicing.rules.kv_cache import used_blocks


def _requests_with_queries(args: BoundArguments) -> list[int]:
    return list(args["query_start_loc"][: len(args["seq_lens"]) + 1].diff().nonzero().flatten().tolist())


def _one_request(args: BoundArguments) -> Iterator[SlicePlan]:
    """Keep some queries and heads of one request. Each query becomes a request that ends with the last key it sees."""
    request, cache = _requests_with_queries(args)[args.position], args["key_cache"]
    start, end = args["query_start_loc"][request : request + 2].tolist()
    length, flags = int(args["seq_lens"][request]), args["dynamic_causal"]
    count, is_causal = math.ceil(length / cache.shape[2]), args["causal"] if flags is None else bool(flags[request])
    require(0 <= start < end <= len(args["query"]) and 0 < count <= args["block_table"].shape[1])
    # Otherwise the result depends on where a query lies, which a request of one query cannot say.
    require(is_causal or end - start == 1 or (args["alibi_slopes"] is None and args["sliding_window_size"] <= 0))

    def tokens(context: SliceContext) -> Tensor:
        return context.index("token", context.arguments["query"].device)

    def starts(context: SliceContext, whole: Tensor) -> Tensor:
        return torch.arange(context.size("token") + 1, dtype=whole.dtype, device=whole.device)

    def lengths(context: SliceContext, whole: Tensor) -> Tensor:
        return tokens(context).sub(end - start - 1).mul(is_causal).add(length).to(whole.dtype)

    def table(context: SliceContext, whole: Tensor) -> Tensor:
        return row.function(context, whole).repeat(context.size("token"), 1)

    blocks, row = used_blocks("block_table", request, count, len(cache))
    heads = Blocks("head", args["query"].shape[1] // cache.shape[1])
    inputs = {
        **dict.fromkeys(("query", "output"), ("row", heads)),
        **dict.fromkeys(("key_cache", "value_cache"), ("block", "head")),
        **dict.fromkeys(("alibi_slopes", "s_aux"), (heads,)),
        "query_start_loc": Computed(starts, ("token",)),
        "seq_lens": Computed(lengths, ("token",)),
        "block_table": Computed(table, ("token", count)),
        "scheduler_metadata": Computed(lambda _, plan: plan[:PLAN_HEADER_BYTES].clone(), (PLAN_HEADER_BYTES,)),
        "dynamic_causal": Computed(lambda context, whole: whole[request].repeat(context.size("token")), ("token",)),
    }
    derived = {
        "row": DerivedAxis(lambda context: start + tokens(context), ("token",), len(args["query"])),
        "block": blocks,
    }
    yield SlicePlan(inputs, [], axes={"token": end - start}, derived=derived)


attention_with_kv_cache = PerPosition(_one_request, lambda args: len(_requests_with_queries(args)))


def slot_mapping(args: BoundArguments) -> Iterator[SlicePlan]:
    """Keep the rows of the block table that the batch uses."""
    table = args["block_table"]
    used = fixed_range(0, len(args["query_start_loc"]) - 1, len(table), table.device)
    yield SlicePlan(dict.fromkeys(args.operands(), ()) | {"block_table": ("request",)}, [], derived={"request": used})
