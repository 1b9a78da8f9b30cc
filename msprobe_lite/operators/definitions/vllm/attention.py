"""Defines the slot mapping, the cache write and the paged attention of vLLM's CPU backend."""

from functools import partial

import torch
from torch import Tensor

from msprobe_lite.bench_functions.vllm import vllm_attention
from msprobe_lite.operators import error_model
from msprobe_lite.operators.attention.paging import BlockReads, SlotWrites
from msprobe_lite.operators.define import define
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.slicing.rules import kv_cache as kv_cache_slicing
from msprobe_lite.operators.slicing.rules.vllm import attention as slicing
from msprobe_lite.operators.spec import Amplifier, OpFlag, OpKind

_BLOCKS, _KV_HEADS, _BLOCK_SIZE, _WIDTH = 12, 2, 32, 32
_CACHES = ("key_cache", "value_cache")
_WRITES = SlotWrites(caches=_CACHES, block_size=2, slots="slot_mapping")
_CACHE_TYPE = 'float k_scale=1., float v_scale=1., str kv_cache_dtype="auto"'


def _caches(make: SampleMaker) -> tuple[Tensor, ...]:
    """Return the keys and the values, which take turns in one tensor."""
    return make.contiguous(_BLOCKS, _KV_HEADS, 2 * _BLOCK_SIZE, _WIDTH).chunk(2, 2)


def _int32(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _slot_mapping_samples(make: SampleMaker) -> Samples:
    positions = torch.tensor([30, 31, 32, 33, 5, 70])
    table = make.permutation(_BLOCKS, torch.int32).view(4, 3)
    yield Sample(_int32(0, 4, 5, 6), positions, table, torch.full((8,), -1), _BLOCK_SIZE)


def _cache_write_samples(make: SampleMaker) -> Samples:
    for isa in ("vec", "amx"):
        slots = make.permutation(_BLOCKS * _BLOCK_SIZE)[:6]
        slots[-1] = -1
        key, value = make.contiguous(6, 2 * _KV_HEADS, _WIDTH).chunk(2, 1)
        yield Sample(key, value, *_caches(make), slots, isa)


def _attention_samples(make: SampleMaker) -> Samples:
    heads = 2 * _KV_HEADS
    # Of the plan, only the code of the instruction set is read.
    plan = torch.ones(2 * vllm_attention.PLAN_HEADER_BYTES, dtype=torch.int8)

    def sample(causal: bool, slopes: Tensor | None, window: int, cap: float, sinks: Tensor | None) -> Sample:
        query, output = make.contiguous(9, heads, _WIDTH), make.contiguous(9, heads, _WIDTH)
        starts, lengths = _int32(0, 5, 6, 9), _int32(5, 70, 40)
        table = make.permutation(_BLOCKS, torch.int32)[:9].view(3, 3)
        options = (causal, slopes, window, table, cap, plan, sinks, None)
        return Sample(query, *_caches(make), output, starts, lengths, _WIDTH**-0.5, *options)

    yield sample(True, None, -1, 0.0, None)
    yield sample(True, make.probabilities(heads).to(make.statistic_dtype), 16, 2.0, None)
    yield sample(False, None, -1, 0.0, make.contiguous(heads).to(make.statistic_dtype))


define(
    "_C::compute_slot_mapping_kernel_impl",
    schema="(Tensor query_start_loc, Tensor positions, Tensor block_table, Tensor(a!) slot_mapping, SymInt block_size) "
    "-> ()",
    kind=OpKind.EXACT,
    reference=Reference(vllm_attention.compute_slot_mapping, writes={"slot_mapping"}),
    slicing=slicing.slot_mapping,
    sample_inputs=_slot_mapping_samples,
)
define(
    "_C::cpu_attn_reshape_and_cache",
    schema="(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping, str isa, "
    f"{_CACHE_TYPE}) -> ()",
    kind=OpKind.EXACT,
    reference=Reference(vllm_attention.reshape_and_cache, writes={*_CACHES}),
    slicing=partial(kv_cache_slicing.paged_write, writes=_WRITES),
    paging=_WRITES,
    sample_inputs=_cache_write_samples,
)
define(
    "_C::cpu_attention_with_kv_cache",
    schema="(Tensor query, Tensor key_cache, Tensor value_cache, Tensor(a!) output, Tensor query_start_loc, "
    "Tensor seq_lens, float scale, bool causal, Tensor? alibi_slopes, SymInt sliding_window_size, Tensor block_table, "
    f"float softcap, Tensor scheduler_metadata, Tensor? s_aux, Tensor? dynamic_causal, {_CACHE_TYPE}) -> ()",
    flags=OpFlag.ATTENTION,
    error=error_model.ATTENTION,
    reference=Reference(
        vllm_attention.attention_with_kv_cache, writes={"output"}, variants=vllm_attention.cache_layouts
    ),
    slicing=slicing.attention_with_kv_cache,
    paging=BlockReads(caches=_CACHES, block_size=2, lengths="seq_lens"),
    amplifies=Amplifier.SOFTMAX,
    sample_inputs=_attention_samples,
)
# It shares the work of attention among threads, so a wrong plan shows in attention's output.
define(
    "_C::get_scheduler_metadata",
    schema="(int num_req, int num_heads_q, int num_heads_kv, int head_dim, Tensor seq_lens, ScalarType dtype, "
    "Tensor query_start_loc, bool casual, int window_size, str isa_hint, bool enable_kv_split, Tensor? dynamic_causal, "
    'str kv_cache_dtype="auto") -> Tensor',
    kind=OpKind.NO_COMPUTE,
)
