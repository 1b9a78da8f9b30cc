"""Defines the indexer and the sparse attention of DeepSeek V3.2."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.serving import sparse_attention
from msprobe_lite.operators.attention.paging import BlockReads
from msprobe_lite.operators.attention.traits import Attention
from msprobe_lite.operators.define import define
from msprobe_lite.operators.definitions.attention import FORWARD
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.slicing.serving import sparse_attention as sparse_slicing
from msprobe_lite.operators.spec import Amplifier, OpFlag

_CHOSEN = 8


def _layouts(make: SampleMaker, suffix: str) -> list[tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]]:
    """Return the queries' leading dimensions, the keys', and the arguments that describe them, for each layout."""

    def described(query: str, key: str, queries: list[int], keys: list[int]) -> dict[str, Any]:
        lengths = {"actual_seq_lengths_query": queries, f"actual_seq_lengths_{suffix}": keys}
        tensors = {name: torch.tensor(values, dtype=torch.int32) for name, values in lengths.items()}
        return tensors | {"layout_query": query, f"layout_{suffix}": key}

    table = {"block_table": make.permutation(5, torch.int32)[:4].view(2, 2)}
    return [
        ((4,), (5, 16), described("TND", "PA_BSND", [3, 4], [make.choice(20, 32), 12]) | table),
        ((2, 2), (2, 20), {}),
        ((3,), (30,), described("TND", "TND", [1, 3], [12, 30])),
    ]


def _indexer_samples(make: SampleMaker) -> Samples:
    for queries, keys, options in _layouts(make, "key"):
        inputs = make.contiguous(*queries, 8, 128), make.contiguous(*keys, 1, 128), make.contiguous(*queries, 8)
        yield Sample(*inputs, **options, sparse_count=_CHOSEN, return_value="block_table" not in options)


def _int8(make: SampleMaker, *shape: int) -> Tensor:
    return make.integers(128, shape, torch.int8, start=-127)


def _quant_indexer_samples(make: SampleMaker) -> Samples:
    queries, keys, options = _layouts(make, "key")[0]
    scales = ((make.positive(*shape) / 64).half().contiguous() for shape in ((*queries, 8), (*keys, 1)))
    inputs = _int8(make, *queries, 8, 128), _int8(make, *keys, 1, 128), make.contiguous(*queries, 8).half()
    yield Sample(*inputs, *scales, query_quant_mode=0, key_quant_mode=0, **options, sparse_count=_CHOSEN)


def _chosen(make: SampleMaker, queries: tuple[int, ...]) -> Tensor:
    """Return the keys of each query. The last place is unused."""
    rows = torch.stack([make.permutation(10, torch.int32)[:_CHOSEN] for _ in range(torch.Size(queries).numel())])
    return rows.index_fill(1, torch.tensor([_CHOSEN - 1]), -1).view(*queries, 1, _CHOSEN)


def _attention_samples(make: SampleMaker) -> Samples:
    for queries, keys, options in _layouts(make, "kv"):
        latent = make.contiguous(*keys, 1, 512)
        options |= {"query_rope": make.contiguous(*queries, 2, 64), "key_rope": make.contiguous(*keys, 1, 64)}
        options |= {"attention_mode": 2, "return_softmax_lse": "block_table" not in options}
        yield Sample(make.contiguous(*queries, 2, 512), latent, latent, _chosen(make, queries), 0.04, **options)


def _quant_attention_samples(make: SampleMaker) -> Samples:
    queries, keys, options = _layouts(make, "kv")[0]
    rope = make.contiguous(*keys, 1, 64).to(torch.float16 if make.dtype == torch.float16 else torch.bfloat16)
    parts = _int8(make, *keys, 1, 512), rope, (make.positive(*keys, 1, 4) / 64).float().contiguous()
    packed = torch.cat([each.view(torch.int8) for each in parts], -1)
    options |= {"key_quant_mode": 2, "value_quant_mode": 2, "attention_mode": 2}
    yield Sample(make.contiguous(*queries, 2, 576), packed, packed, _chosen(make, queries), 0.04, **options)


def _by_query(suffix: str) -> dict[str, Any]:
    return {
        "slicing": sparse_slicing.by_query,
        "attention": Attention(slicing=sparse_slicing.by_query, weight_count=sparse_slicing.weight_count),
        "paging": BlockReads(
            caches=("key",),
            applies=lambda arguments: arguments.get("block_table") is not None,
            lengths=f"actual_seq_lengths_{suffix}",
            query_ends="actual_seq_lengths_query",
        ),
    }


_INDEXER: dict[str, Any] = {"flags": OpFlag.UNWRITTEN_GAPS, "amplifies": Amplifier.CHOICE, **_by_query("key")}
_ATTENTION: dict[str, Any] = FORWARD | {"flags": OpFlag.ATTENTION | OpFlag.UNWRITTEN_GAPS, **_by_query("kv")}
_WINDOW = "int sparse_mode=3, int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807"
_INDEXER_LENGTHS = (
    "Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, Tensor? block_table=None"
)
_INDEXER_LAYOUTS = "str layout_query='BSND', str layout_key='BSND', int sparse_count=2048"
_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor sparse_indices, float scale_value"
_LENGTHS = "Tensor? block_table=None, Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None"
_LAYOUTS = f"int sparse_block_size=1, str layout_query='BSND', str layout_kv='BSND', {_WINDOW}, int attention_mode=2"

define(
    "npu::npu_lightning_indexer",
    **_INDEXER,
    reference=Reference(sparse_attention.lightning_indexer),
    sample_inputs=_indexer_samples,
    confirmed="op-plugin's `test_npu_lightning_indexer.py`",
)
define(
    "_C_ascend::npu_lightning_indexer",
    like="npu::npu_lightning_indexer",
    schema=f"(Tensor query, Tensor key, Tensor weights, *, {_INDEXER_LENGTHS}, {_INDEXER_LAYOUTS}, {_WINDOW}, "
    "bool return_value=False) -> (Tensor, Tensor)",
)
define(
    "npu::npu_quant_lightning_indexer",
    **_INDEXER,
    reference=Reference(sparse_attention.quant_lightning_indexer),
    sample_inputs=_quant_indexer_samples,
    confirmed="op-plugin's `test_npu_quant_lightning_indexer.py`",
)
define(
    "_C_ascend::npu_lightning_indexer_quant",
    like="npu::npu_quant_lightning_indexer",
    schema="(Tensor query, Tensor key, Tensor weights, Tensor query_dequant_scale, Tensor key_dequant_scale, *, "
    f"{_INDEXER_LENGTHS}, int query_quant_mode=0, int key_quant_mode=0, {_INDEXER_LAYOUTS}, int sparse_mode=3) "
    "-> Tensor",
)
define(
    "npu::npu_sparse_flash_attention",
    **_ATTENTION,
    reference=Reference(sparse_attention.sparse_flash_attention),
    sample_inputs=_attention_samples,
    confirmed="op-plugin's `test_npu_sparse_flash_attention.py`",
)
define(
    "_C_ascend::npu_sparse_flash_attention",
    like="npu::npu_sparse_flash_attention",
    schema=f"({_INPUTS}, *, {_LENGTHS}, Tensor? query_rope=None, Tensor? key_rope=None, {_LAYOUTS}, "
    "bool return_softmax_lse=False) -> (Tensor, Tensor, Tensor)",
    reference=Reference(partial(sparse_attention.sparse_flash_attention, attention_mode=2)),
)
_QUANT_ATTENTION = partial(Reference, variants=sparse_attention.packed_rope_variants)
define(
    "npu::npu_kv_quant_sparse_flash_attention",
    **_ATTENTION,
    reference=_QUANT_ATTENTION(sparse_attention.kv_quant_sparse_flash_attention),
    sample_inputs=_quant_attention_samples,
    confirmed="op-plugin's `test_npu_kv_quant_sparse_flash_attention.py`",
)
define(
    "_C_ascend::npu_kv_quant_sparse_flash_attention",
    like="npu::npu_kv_quant_sparse_flash_attention",
    schema=f"({_INPUTS}, *, int key_quant_mode=1, int value_quant_mode=1, Tensor? key_dequant_scale=None, "
    f"Tensor? value_dequant_scale=None, {_LENGTHS}, {_LAYOUTS}, int quant_scale_repo_mode=1, int tile_size=128, "
    "int rope_head_dim=64, bool return_softmax_lse=False) -> (Tensor, Tensor, Tensor)",
    reference=_QUANT_ATTENTION(partial(sparse_attention.kv_quant_sparse_flash_attention, attention_mode=2)),
)
