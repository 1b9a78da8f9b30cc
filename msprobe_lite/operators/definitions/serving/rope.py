"""Defines the rotary embeddings of inference."""

import torch
from torch import Tensor

from msprobe_lite.bench_functions.serving import rope
from msprobe_lite.operators.define import define
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.slicing.rules import along_dim
from msprobe_lite.operators.slicing.serving import rope as rope_slicing

_HEAD, _POSITIONS = 128, 24


def _cos_sin_cache(make: SampleMaker, width: int) -> Tensor:
    angles = torch.arange(_POSITIONS).double()[:, None] * 0.9 ** torch.arange(width // 2)
    return torch.cat([angles.cos(), angles.sin()], -1).to(make.dtype)


def _tokens(make: SampleMaker, *sections: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the positions, and a query and a key with their heads in one dimension."""
    (tokens,) = make.sizes(1)
    positions = make.integers(_POSITIONS, (*sections, tokens), start=1)
    return positions, make.contiguous(tokens, 2 * _HEAD), make.contiguous(tokens, _HEAD)


def _mrope_samples(make: SampleMaker) -> Samples:
    yield Sample(*_tokens(make), _cos_sin_cache(make, 64), _HEAD, mrope_section=[0, 0, 0], rotary_mode="interleaved")
    for sections, mode in (([16, 24, 24], "default"), ([24, 20, 20], "interleave")):
        yield Sample(*_tokens(make, 3), _cos_sin_cache(make, _HEAD), _HEAD, mrope_section=sections, cache_mode=mode)


def _rotary_embedding_samples(make: SampleMaker) -> Samples:
    for width, is_neox_style in ((_HEAD, True), (64, False)):
        yield Sample(*_tokens(make), _cos_sin_cache(make, width), _HEAD, width, is_neox_style)


def _in_place_samples(make: SampleMaker) -> Samples:
    for is_neox_style in (True, False):
        yield Sample(*_tokens(make), _HEAD, _cos_sin_cache(make, _HEAD), is_neox_style)


def _fused_projection_samples(make: SampleMaker) -> Samples:
    for width, biases in ((_HEAD, 0), (64, 2)):
        positions, *_ = _tokens(make)
        inputs = make.contiguous(len(positions), 4 * _HEAD), _cos_sin_cache(make, width), positions
        parameters = [make.contiguous(_HEAD) for _ in range(2 + biases)]
        yield Sample(*inputs, *parameters[:2], 2 * _HEAD, _HEAD, _HEAD, 1e-6, *parameters[2:])


def tables(make: SampleMaker, *shape: int) -> tuple[Tensor, Tensor]:
    """Return the cosines and the sines of random angles, laid out for a rotation by halves."""
    angles = 3 * make.contiguous(*shape[:-1], shape[-1] // 2).tile(2)
    return angles.cos(), angles.sin()


def _with_tables_samples(make: SampleMaker) -> Samples:
    batch, tokens = make.sizes(2, 2, 3)
    query, key = (make.contiguous(batch, tokens, heads, _HEAD) for heads in (2, 1))
    yield Sample(query, key, *tables(make, batch, tokens, 1, _HEAD))


def _interleave_samples(make: SampleMaker) -> Samples:
    batch, heads = make.sizes(2)
    for tokens in (1, 3):
        yield Sample(make.contiguous(batch, heads, tokens, 64), *tables(make, batch, 1, tokens, 64))


define(
    "npu::npu_mrope",
    reference=Reference(rope.mrope),
    slicing=rope_slicing.query_and_key,
    sample_inputs=_mrope_samples,
    confirmed="op-plugin's `test_npu_mrope.py`",
)
define(
    "vllm::npu_rotary_embedding",
    schema="(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, SymInt head_size, SymInt rotary_dim, "
    "bool is_neox_style, Tensor? offsets=None) -> (Tensor, Tensor)",
    reference=Reference(rope.rotary_embedding, writes={"query", "key"}),
    slicing=rope_slicing.query_and_key,
    sample_inputs=_rotary_embedding_samples,
    confirmed="vllm-ascend's `test_rope.py`",
)
define(
    "atb::_npu_rotary_embedding",
    schema="(Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size, Tensor cos_sin_cache, "
    "bool is_neox_style) -> ()",
    reference=Reference(rope.rotary_embedding_, writes={"query", "key"}),
    slicing=rope_slicing.query_and_key,
    sample_inputs=_in_place_samples,
    confirmed="op-plugin's `test_atb_rope.py`",
)
define(
    "vllm::qkv_rmsnorm_rope",
    schema="(Tensor input, Tensor cos_sin_cache, Tensor positions, Tensor q_weight, Tensor k_weight, "
    "SymInt q_hidden_size, SymInt kv_hidden_size, SymInt head_dim, float eps, Tensor? q_bias=None, "
    "Tensor? k_bias=None) -> (Tensor, Tensor, Tensor)",
    reference=Reference(rope.qkv_rmsnorm_rope),
    slicing=rope_slicing.fused_projection,
    sample_inputs=_fused_projection_samples,
    confirmed="vllm-ascend's `test_split_qkv_rmsnorm_rope.py`",
)
define(
    "npu::npu_apply_rotary_pos_emb",
    reference=Reference(rope.apply_rotary_pos_emb, writes={"query", "key"}),
    slicing=rope_slicing.with_tables,
    sample_inputs=_with_tables_samples,
    confirmed="op-plugin's `test_npu_apply_rotary_pos_emb.py`",
)
define(
    "npu::npu_interleave_rope",
    reference=Reference(rope.interleave_rope),
    slicing=along_dim.by_row,
    sample_inputs=_interleave_samples,
)
