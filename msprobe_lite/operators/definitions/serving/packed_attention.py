"""Defines the attention operators of ATB, which sglang uses, and vllm-ascend too on a 310P."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.serving import packed_attention
from msprobe_lite.operators.attention.paging import BlockReads
from msprobe_lite.operators.attention.traits import Attention
from msprobe_lite.operators.define import define
from msprobe_lite.operators.definitions.attention import FORWARD
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.slicing.serving import packed_attention as packed_slicing
from msprobe_lite.operators.spec import OpFlag

_HEADS, _KEY_HEADS, _WIDTH, _BLOCK = 4, 2, 32, 16
_SETTINGS = {"scale_value": 0.2, "num_heads": _HEADS, "num_kv_heads": _KEY_HEADS}


def _lengths(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _mask(make: SampleMaker, hidden: Tensor) -> Tensor:
    """Return a mask as the kernels take it: with 1 where it hides in bf16, and otherwise with -10,000."""
    return hidden.to(make.dtype) * (1 if make.dtype == torch.bfloat16 else -10_000)


def _triangle(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).triu(1)


def _query_and_out(make: SampleMaker, tokens: int) -> dict[str, Tensor]:
    return {name: make.contiguous(tokens, _HEADS, _WIDTH) for name in ("query", "out")}


def _paged(make: SampleMaker, *, is_tiled: bool = False) -> dict[str, Any]:
    """Return the caches, the table and the lengths of three sequences."""
    shape = (7, _KEY_HEADS * _WIDTH // 16, _BLOCK, 16) if is_tiled else (7, _BLOCK, _KEY_HEADS, _WIDTH)
    return {
        **{name: make.contiguous(*shape) for name in ("key_cache", "value_cache")},
        "block_table": make.permutation(7, torch.int32)[:6].view(3, 2),
        "context_lens": _lengths([make.choice(5, 16), 17, make.choice(20, 32)]),
        **_SETTINGS,
    }


def _decode_samples(make: SampleMaker) -> Samples:
    for is_tiled in (False, True):
        yield Sample(**_query_and_out(make, 3), **_paged(make, is_tiled=is_tiled))


def _latent_decode_samples(make: SampleMaker) -> Samples:
    arguments = _paged(make) | {"key_cache": make.contiguous(7, _BLOCK, 1, 576), "num_kv_heads": 1, "scale_value": 0.05}
    del arguments["value_cache"]
    query, out = (make.contiguous(3, _HEADS, width) for width in (576, 512))
    yield Sample(query=query, out=out, mla_vheadsize=512, **arguments)


def _prefill_samples(make: SampleMaker, *, triangle: int = 0, is_tiled: bool = False) -> Samples:
    arguments, counts = _paged(make, is_tiled=is_tiled), [make.choice(1, 5), 3, 2]
    if triangle:
        mask = _mask(make, _triangle(triangle))
    else:
        pairs = zip(counts, arguments["context_lens"].tolist(), strict=True)
        hidden = torch.cat([_triangle(2 * _BLOCK)[keys - count : keys] for count, keys in pairs])
        mask = hidden.to(make.dtype) * -10_000
    yield Sample(**_query_and_out(make, sum(counts)), **arguments, mask=mask, seq_len=_lengths(counts))


def _self_attention_samples(make: SampleMaker, *, triangle: int = 0, is_tiled: bool = False) -> Samples:
    counts = make.sizes(3)
    arguments = {name: make.contiguous(sum(counts), _KEY_HEADS, _WIDTH) for name in ("key", "value")}
    if triangle:
        mask = _mask(make, _triangle(triangle))
        arguments["mask"] = mask.view(1, triangle, -1, 16).transpose(1, 2).contiguous() if is_tiled else mask
    yield Sample(**_query_and_out(make, sum(counts)), **arguments, seq_len=_lengths(counts), **_SETTINGS)


def _ring_samples(make: SampleMaker, *, has_out: bool = False) -> Samples:
    for is_first in (True, False):
        queries = make.sizes(2)
        keys, tokens = queries if is_first else make.sizes(2), sum(queries)
        inputs = [make.contiguous(tokens, 2, width) for width in (128, 64)]
        inputs += [make.contiguous(sum(keys), 2, width) for width in (128, 64, 128)]
        state = [make.contiguous(tokens, 2, 128), make.contiguous(2, tokens).to(make.statistic_dtype)]
        options: dict[str, Any] = {"mask_type": "mask_type_triu", "calc_type": "calc_type_first_ring"}
        if not is_first:
            options = {"mask_type": "no_mask", "calc_type": "calc_type_default"}
            options |= {"pre_out": state[0], "prev_lse": state[1]}
        options |= {"output": state[0], "softmax_lse": state[1]} if has_out else {}
        lengths = _lengths(queries if is_first else [queries, keys])
        yield Sample(*inputs, _mask(make, _triangle(512)), lengths, 2, 2, qk_scale=0.07, **options)


def _fields(mask: str = "triangle", *, caches: tuple[str, ...] = ()) -> dict[str, Any]:
    rule = packed_slicing.by_sequence_and_head(mask)
    paging = BlockReads(
        caches=caches, block_size=packed_slicing.block_size, lengths="context_lens", query_lengths="seq_len"
    )
    return FORWARD | {
        "flags": OpFlag.ATTENTION | OpFlag.UNWRITTEN_GAPS,
        "slicing": rule,
        "attention": Attention(slicing=rule, weight_count=packed_slicing.weight_count),
        "paging": paging if caches else None,
    }


def _writing_out(function: Any, **keywords: bool) -> Reference:
    return Reference(partial(function, **keywords) if keywords else function, writes={"out"})


_CACHES = ("key_cache", "value_cache")
_PAGED_INPUTS = "Tensor query, Tensor key_cache, Tensor value_cache"
_PAGED_SETTINGS = "int num_kv_heads, int num_heads, float scale_value"
_SPLITFUSE = f"{_PAGED_INPUTS}, Tensor block_table, Tensor context_lens, Tensor mask, Tensor seq_len, {_PAGED_SETTINGS}"
_INPUTS = "Tensor query, Tensor key, Tensor value"
_SELF_SETTINGS = "Tensor seq_len, float scale_value, int num_heads, int num_kv_heads"
_RING = (
    "Tensor q_nope, Tensor q_rope, Tensor k_nope, Tensor k_rope, Tensor value, Tensor mask, Tensor seqlen, "
    "int head_num, int kv_head_num, *, Tensor? pre_out=None, Tensor? prev_lse=None, float qk_scale=1, "
    "str? kernel_type=None, str? mask_type=None, str? input_layout=None, str? calc_type=None"
)

define(
    "atb::_npu_paged_attention",
    schema=f"({_PAGED_INPUTS}, {_PAGED_SETTINGS}, Tensor block_table, Tensor context_lens, Tensor(a!) out, *, "
    "Tensor? workspace=None) -> ()",
    **_fields(caches=_CACHES),
    reference=_writing_out(packed_attention.paged_attention),
    sample_inputs=_decode_samples,
    confirmed="op-plugin's `test_atb_paged_attention.py`",
)
define(
    "atb::_npu_paged_attention_mla",
    schema=f"(Tensor query, Tensor key_cache, {_PAGED_SETTINGS}, Tensor block_table, Tensor context_lens, "
    "int mla_vheadsize, Tensor(a!) out) -> ()",
    **_fields(caches=("key_cache",)),
    reference=_writing_out(packed_attention.paged_attention_mla),
    sample_inputs=_latent_decode_samples,
    confirmed="op-plugin's `test_atb_paged_attention_mla.py`",
)
define(
    "atb::_npu_flash_attention_qlens",
    schema=f"({_PAGED_INPUTS}, Tensor block_table, Tensor mask, Tensor seq_len, Tensor context_lens, "
    f"{_PAGED_SETTINGS}, Tensor(a!) out) -> ()",
    **_fields(caches=_CACHES),
    reference=_writing_out(packed_attention.paged_prefill),
    sample_inputs=partial(_prefill_samples, triangle=128),
    confirmed="op-plugin's `test_atb_flash_attention_qlens.py`",
)
define(
    "atb::_npu_paged_attention_splitfuse",
    schema=f"({_SPLITFUSE}, Tensor(a!) out) -> ()",
    **_fields("by token", caches=_CACHES),
    reference=_writing_out(packed_attention.paged_prefill, has_row_per_token=True),
    sample_inputs=_prefill_samples,
    confirmed="op-plugin's `test_atb_paged_attention_splitfuse.py`",
)
define(
    "atb::_npu_paged_attention_splitfuse_v2",
    schema=f"({_SPLITFUSE}, *, int? mask_type=5, Tensor(a!) out) -> ()",
    **_fields(caches=_CACHES),
    reference=_writing_out(packed_attention.paged_prefill),
    sample_inputs=partial(_prefill_samples, triangle=2048, is_tiled=True),
    confirmed="op-plugin's `test_atb_paged_attention_splitfuse_v2.py`",
)
define(
    "atb::_npu_flash_attention",
    schema=f"({_INPUTS}, Tensor mask, {_SELF_SETTINGS}, Tensor(a!) out) -> ()",
    **_fields("by position"),
    reference=_writing_out(packed_attention.self_attention),
    sample_inputs=partial(_self_attention_samples, triangle=16),
    confirmed="op-plugin's `test_atb_flash_attention.py`",
)
define(
    "atb::_npu_flash_attention_v3",
    schema=f"({_INPUTS}, Tensor mask, {_SELF_SETTINGS}, *, int? mask_type=3, Tensor(a!) out) -> ()",
    **_fields(),
    reference=_writing_out(packed_attention.self_attention, is_triangle=True),
    sample_inputs=partial(_self_attention_samples, triangle=2048, is_tiled=True),
    confirmed="op-plugin's `test_atb_flash_attention_v3.py`",
)
define(
    "atb::_npu_flash_attention_unpad",
    schema=f"({_INPUTS}, {_SELF_SETTINGS}, Tensor(a!) out) -> ()",
    **_fields(),
    reference=_writing_out(packed_attention.self_attention),
    sample_inputs=_self_attention_samples,
    confirmed="op-plugin's `test_atb_flash_attention_unpad.py`",
)
define(
    "atb::_npu_flash_attention_unpad_v2",
    schema=f"({_INPUTS}, {_SELF_SETTINGS}, *, int? kernel_type=0, Tensor(a!) out) -> ()",
    **_fields(),
    reference=_writing_out(packed_attention.self_attention),
    sample_inputs=_self_attention_samples,
    confirmed="op-plugin's `test_atb_flash_attention_unpad.py`",
)
define(
    "atb::npu_ring_mla",
    schema=f"({_RING}) -> (Tensor, Tensor)",
    **_fields(),
    reference=Reference(packed_attention.ring_mla, writes={"output", "softmax_lse"}),
    sample_inputs=_ring_samples,
    confirmed="op-plugin's `test_atb_ring_mla.py`",
)
define(
    "atb::npu_ring_mla.out",
    schema=f"({_RING}, Tensor(a!) output, Tensor(b!) softmax_lse) -> (Tensor(a!), Tensor(b!))",
    sample_inputs=partial(_ring_samples, has_out=True),
)
