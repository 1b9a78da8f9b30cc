"""Compares the references for writes into a KV cache with loops over the tokens."""

import pytest
import torch
from helpers.calls import tampered
from helpers.references import (
    call_with_kernel,
    call_with_result,
    fails,
    in_fp32_and_bf16,
    ints,
    passes,
    skips,
)


@in_fp32_and_bf16
@pytest.mark.parametrize("suffix", ["", "_"])
def test_scatters(suffix, dtype):
    def by_index(cache, indices, updates):
        cache = cache if suffix else cache.clone()
        for (row, head), update in zip(indices.tolist(), updates, strict=True):
            cache[row, head] = update
        return cache

    def by_position(cache, starts, updates, _axis):
        cache = cache if suffix else cache.clone()
        for row, start in enumerate(starts.tolist()):
            cache[row, :, start : start + 2] = updates[row]
        return cache

    def random(*shape):
        return torch.randn(shape, dtype=dtype)

    op, arguments = f"npu.npu_scatter_nd_update{suffix}.default", {"input": random(2, 3, 4)}
    call = call_with_kernel(op, by_index, **arguments, indices=ints([[1, 2], [0, 1]]), updates=random(2, 4))
    passes(call)
    fails(tampered(call, lambda values: values.roll(1, 1)))
    for indices in ([[1, 2], [1, 2]], [[1, 2], [-2, 0]]):
        skips(call_with_kernel(op, by_index, **arguments, indices=ints(indices), updates=random(2, 4)), "indices")
    arguments = {"input": random(2, 3, 6, 4), "indices": ints([4, 1]), "updates": random(2, 3, 2, 4), "axis": -2}
    call = call_with_kernel(f"npu.scatter_update{suffix}.default", by_position, **arguments)
    passes(call)
    fails(tampered(call, lambda values: values.roll(1, 2)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("op", ["npu.npu_scatter_pa_kv_cache", "atb._npu_reshape_and_cache"])
def test_paged_cache_writes(op, tiled, dtype):
    def call(writes_padding):
        def kernel(key, value, key_cache, value_cache, slots, _mode=None):
            for tokens, cache in ((key, key_cache), (value, value_cache)):
                for token, slot in zip(tokens, slots.tolist(), strict=True):
                    block, place = divmod(slot, 5)
                    if (slot >= 0 or writes_padding) and tiled:
                        cache[block, :, place] = token.view(-1, 4)
                    elif slot >= 0 or writes_padding:
                        cache[block, place] = token

        cache = (3, 4, 5, 4) if tiled else (3, 5, 2, 8)
        shapes = {"key": (3, 2, 8), "value": (3, 2, 8), "key_cache": cache, "value_cache": cache}
        arguments = {name: torch.randint(-99, 99, shape).to(dtype) for name, shape in shapes.items()}
        arguments["slot_indices" if op.startswith("atb") else "slot_mapping"] = ints([7, -1, 0])
        mode = {} if tiled or op.startswith("atb") else {"cache_mode": "Norm"}
        return call_with_kernel(f"{op}.default", kernel, **arguments, **mode)

    assert len(passes(call(writes_padding=False)).outputs) == 2
    fails(call(writes_padding=True))


def test_a_step_of_nothing_but_padding_leaves_the_caches_alone():
    arguments = {name: torch.randn(2, 1, 8) for name in ("key", "value")}
    arguments |= {name: torch.randn(3, 4, 1, 8) for name in ("key_cache", "value_cache")}
    caches = arguments["key_cache"].clone(), arguments["value_cache"].clone()
    op = "npu.npu_scatter_pa_kv_cache_functional"
    passes(call_with_result(op, caches, **arguments, slot_mapping=ints([-1, -1]), cache_mode=None))
