"""Defines the reads and writes of a KV cache."""

from functools import partial
from typing import Any

import torch

from msprobe_lite.bench_functions import kv_cache
from msprobe_lite.operators.attention.paging import BlockReads, SlotWrites
from msprobe_lite.operators.define import define
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.rules import kv_cache as kv_cache_slicing
from msprobe_lite.operators.spec import OpKind

_CACHES = ("key_cache", "value_cache")


def _scatter_nd_update_samples(make: SampleMaker) -> Samples:
    tokens, heads, blocks = make.sizes(3, 3, 5)
    slots, updates = make.permutation(blocks * 4)[:tokens], make.tensor(tokens, heads, 6)
    yield Sample(make.tensor(blocks * 4, heads, 6), slots[:, None], updates)
    yield Sample(make.tensor(blocks, 4, heads, 6), torch.stack([slots // 4, slots % 4], 1), updates)


def _scatter_update_samples(make: SampleMaker) -> Samples:
    batch, heads = make.sizes(2)
    yield Sample(make.tensor(batch, heads, 8, 6), make.integers(7, (batch,)), make.tensor(batch, heads, 2, 6), -2)


def _paged_write_samples(make: SampleMaker, *, has_mode: bool = True) -> Samples:
    tokens, heads, blocks = make.sizes(3, 3, 5)
    for tiled in (False, True):
        slots = make.permutation(blocks * 4, torch.int32)[:tokens]
        slots[0] = -1  # a padding token
        shapes = [(tokens, heads, 6)] * 2 + [(blocks, heads * 2, 4, 3) if tiled else (blocks, 4, heads, 6)] * 2
        mode = {"cache_mode": "Norm"} if has_mode and not tiled else {}
        yield Sample(*(make.tensor(*shape) for shape in shapes), slots, **mode)


def _single_cache_samples(make: SampleMaker) -> Samples:
    (key, _, cache, _, slots) = next(_paged_write_samples(make)).args
    yield Sample(key, slots, key_cache=cache)


def _paged_gather_samples(make: SampleMaker) -> Samples:
    for is_cumulative in (False, True):
        caches = [make.contiguous(6, 16, 1, width) for width in (32, 16)]
        lengths = torch.tensor([make.choice(3, 16), 0, make.choice(17, 20)], dtype=torch.int32)
        targets = [make.contiguous(int(lengths.sum()), 1, width) for width in (32, 16)]
        table = torch.stack([make.permutation(6, torch.int32)[:3] for _ in lengths])
        options: dict[str, Any] = {"seq_offset": 16 * make.integers(2, (3,), torch.int32)}
        if is_cumulative:
            lengths, options = torch.cat([lengths[1:2], lengths.cumsum(0).int()]), {"is_seq_lens_cumsum": True}
        yield Sample(*caches, table, lengths, *targets, **options)


def _block_size_by_mode(arguments: Arguments) -> int:
    return int(arguments["key_cache"].shape[2 if arguments.get("cache_mode", "PA_NZ") == "PA_NZ" else 1])


def _block_size_by_shape(arguments: Arguments) -> int:
    return int(arguments["key_cache"].shape[2 if kv_cache.is_tiled(arguments["key_cache"], arguments["key"]) else 1])


def _paged_write(writes: SlotWrites) -> dict[str, Any]:
    return {"kind": OpKind.EXACT, "paging": writes, "slicing": partial(kv_cache_slicing.paged_write, writes=writes)}


def _is_uncompressed(arguments: Arguments) -> bool:
    return arguments.get("compress_lens") is None


define(
    "npu::npu_scatter_nd_update",
    kind=OpKind.EXACT,
    reference=Reference(kv_cache.scatter_nd_update),
    slicing=kv_cache_slicing.scatter_nd_update,
    sample_inputs=_scatter_nd_update_samples,
)
define(
    "npu::npu_scatter_nd_update_",
    reference=Reference(kv_cache.scatter_nd_update_, writes={"input", "self"}),
    sample_inputs=_scatter_nd_update_samples,
)
define(
    "_C_ascend::npu_scatter_nd_update_v2",
    like="npu::npu_scatter_nd_update",
    schema="(Tensor(a!) var, Tensor indices, Tensor update) -> ()",
    reference=Reference(kv_cache.scatter_nd_update_v2, writes={"var"}),
)
define(
    "npu::scatter_update",
    kind=OpKind.EXACT,
    reference=Reference(kv_cache.scatter_update),
    slicing=kv_cache_slicing.scatter_update,
    sample_inputs=_scatter_update_samples,
)
define(
    "npu::scatter_update_",
    reference=Reference(kv_cache.scatter_update_, writes={"input", "self"}),
    sample_inputs=_scatter_update_samples,
)
_BY_MODE = SlotWrites(slots="slot_mapping", caches=_CACHES, block_size=_block_size_by_mode, applies=_is_uncompressed)
define(
    "npu::npu_scatter_pa_kv_cache",
    **_paged_write(_BY_MODE),
    reference=Reference(kv_cache.scatter_pa_kv_cache, writes=set(_CACHES)),
    sample_inputs=_paged_write_samples,
    confirmed="op-plugin's `test_scatter_pa_kv_cache.py`",
)
define(
    "npu::npu_scatter_pa_kv_cache_functional",
    **_paged_write(_BY_MODE),
    reference=Reference(kv_cache.scatter_pa_kv_cache_functional),
    sample_inputs=_paged_write_samples,
)
define(
    "npu::npu_scatter_pa_cache",
    **_paged_write(SlotWrites(slots="slot_mapping", caches=("key_cache",), applies=_is_uncompressed)),
    reference=Reference(kv_cache.scatter_pa_cache, writes={"key_cache"}),
    sample_inputs=_single_cache_samples,
)
define(
    "atb::_npu_reshape_and_cache",
    schema="(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_indices) -> ()",
    **_paged_write(SlotWrites(slots="slot_indices", caches=_CACHES, block_size=_block_size_by_shape)),
    reference=Reference(kv_cache.reshape_and_cache, writes=set(_CACHES)),
    sample_inputs=partial(_paged_write_samples, has_mode=False),
    confirmed="op-plugin's `test_atb_reshape_and_cache.py`",
)
define(
    "npu::npu_gather_pa_kv_cache",
    kind=OpKind.EXACT,
    reference=Reference(kv_cache.gather_pa_kv_cache, writes={"key", "value"}),
    paging=BlockReads(
        caches=_CACHES,
        block_size=_block_size_by_shape,
        table="block_tables",
        lengths="seq_lens",
        cumulative_if="is_seq_lens_cumsum",
        starts="seq_offset",
    ),
    slicing=kv_cache_slicing.paged_gather,
    sample_inputs=_paged_gather_samples,
    confirmed="op-plugin's `test_npu_gather_pa_kv_cache.py`",
)
