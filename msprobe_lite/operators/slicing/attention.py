"""Torch's attention: by batch and head."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from msprobe_lite.operators.slicing.layouts import WHOLE, Blocks, Derived, Plan, numbered, require
from msprobe_lite.operators.slicing.registry import Given, rule

_BACKENDS = "flash_attention flash_attention_for_cpu efficient_attention cudnn_attention fused_attention_overrideable"
_OPAQUE = ("philox_seed", "philox_offset", "cum_seq_q", "cum_seq_k")


class Heads(NamedTuple):
    """One way to cut the heads of queries and of keys, and whose gradients it gives."""

    query: Blocks
    key: Blocks
    derived: dict[str, Derived]
    gives_query: bool = True
    gives_keys: bool = True


def head_cuts(query_heads: int, key_heads: int, device: torch.device, *, backward: bool) -> Iterator[Heads]:
    require(query_heads % key_heads == 0)
    head, group = Blocks("head", 1), query_heads // key_heads
    if group == 1:
        yield Heads(head, head, {})
        return
    # A query's head goes with a copy of its key's. Only the keys' gradients need a whole group.
    own_key = Derived(lambda piece: piece.index("head", device) // group, ("head",), key_heads)
    yield Heads(head, Blocks("key head", 1), {"key head": own_key}, gives_keys=False)
    if backward:
        yield Heads(Blocks("head", group), head, {}, gives_query=False)


@rule("scaled_dot_product_attention _scaled_dot_product_attention_math")
@rule(" ".join(f"_scaled_dot_product_{name} _scaled_dot_product_{name}_backward" for name in _BACKENDS.split()))
def attention(given: Given) -> Iterator[Plan]:
    query, key, value = given["query"], given["key"], given["value"]
    backward = given.signature.family.endswith("_backward")
    require(query.dim() >= 3 and query.shape[:-3] == key.shape[:-3] and key.shape[:-2] == value.shape[:-2])
    require(key.dim() == query.dim())
    batch, queries, keys = numbered(query.shape[:-3], name="batch"), query.shape[-2], key.shape[-2]
    for heads in head_cuts(query.shape[-3], key.shape[-3], query.device, backward=backward):
        of_query, of_key = (*batch, heads.query, queries), (*batch, heads.key, keys)
        inputs = (
            dict.fromkeys(("query", "out", "grad_out", "grad_out_", "logsumexp"), of_query)
            | dict.fromkeys(("key", "value"), of_key)
            | dict.fromkeys(("attn_bias", "attn_mask"), (..., *of_query, keys))
            | dict.fromkeys(_OPAQUE, WHOLE)
        )
        if backward:
            layouts = [(*of_query, query.shape[-1]), (*of_key, key.shape[-1]), (*of_key, value.shape[-1])]
            gives = [heads.gives_query, heads.gives_keys, heads.gives_keys, heads.gives_query]
            wanted = given["grad_input_mask"] or [True, True, True, False]
            choices = zip([*layouts, (*of_query, keys)], gives, wanted, strict=True)
            outputs = [layout if is_given and is_wanted else None for layout, is_given, is_wanted in choices]
        else:
            fused = given.signature.returns > 1 and not given.signature.family.endswith("_math")
            has_statistic = fused and given["compute_log_sumexp"] is not False
            outputs = [(*of_query, value.shape[-1]), of_query if has_statistic else None]
        if any(outputs):
            yield Plan(inputs, outputs, derived=heads.derived)
