"""The references of vLLM's kernels, against element-wise addresses and torch's own attention.

benchmarks/vllm_kernels.py runs them against the real kernels.
"""

import math
import random

import pytest
import torch
from helpers.samples import run_reference, sample_calls
from helpers.slices import slicers_of
from torch.nn import functional

from msprobe_lite.bench_functions.results import NotModelled
from msprobe_lite.bench_functions.vllm import vllm_attention, vllm_layers
from msprobe_lite.capture.kernel import kernel_of
from msprobe_lite.capture.snapshot.call import CallSnapshot, SliceBudget
from msprobe_lite.compare.checking import check
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import Status

SLOTS, WIDTH = 32, 32
# The position inside a block of a slot's feature: in the keys, and in the values.
ADDRESSES = {
    "vec": (lambda slot, d: d * SLOTS + slot, lambda slot, d: slot * WIDTH + d),
    "amx": (
        lambda slot, d: slot // 16 * 16 * WIDTH + d // 2 * 32 + slot % 16 * 2 + d % 2,
        lambda slot, d: d // 16 * 16 * SLOTS + slot // 2 * 32 + d % 16 * 2 + slot % 2,
    ),
}


def filled_caches(key, value, slots, isa):
    caches = torch.full((4, 2, 2 * SLOTS, WIDTH), math.nan, dtype=torch.float64).chunk(2, 2)
    vllm_attention.reshape_and_cache(key, value, *caches, slots, isa)
    return caches


@pytest.mark.parametrize("isa", ADDRESSES)
def test_a_token_is_written_to_the_addresses_of_its_layout_and_padding_nowhere(isa):
    tokens = torch.randn(2, 2, 2, WIDTH, dtype=torch.float64)
    caches = filled_caches(*tokens, torch.tensor([2 * SLOTS + 19, -1]), isa)
    for cache, written, address in zip(caches, tokens, ADDRESSES[isa], strict=True):
        assert torch.equal(cache[2].flatten(1)[:, [address(19, d) for d in range(WIDTH)]], written[0])
        assert cache.isfinite().sum() == written[0].numel()


@pytest.mark.parametrize("isa", ADDRESSES)
@pytest.mark.parametrize("window", [-1, 8])
def test_attention_equals_torchs_on_the_tokens_that_were_written(isa, window):
    key, value = torch.randn(2, 40, 2, WIDTH, dtype=torch.float64)
    query, table, positions = torch.randn(5, 4, WIDTH, dtype=torch.float64), torch.tensor([[3, 1]]), torch.arange(40)
    slots = torch.empty(40, dtype=torch.int64)
    vllm_attention.compute_slot_mapping(torch.tensor([0, 40]), positions, table, slots, SLOTS)
    batch = (output := torch.empty_like(query), torch.tensor([0, 5]), torch.tensor([40]), 0.3, True, None, window)
    rest = (table, 0.0, torch.ones(68, dtype=torch.int8), None, None)
    vllm_attention.attention_with_kv_cache(query, *filled_caches(key, value, slots, isa), *batch, *rest, variant=isa)
    behind = positions[-5:, None] - positions
    heads = [each.repeat_interleave(4 // each.shape[1], 1).transpose(0, 1) for each in (query, key, value)]
    mask = (behind >= 0) & (behind < (window if window > 0 else 40))
    torch.testing.assert_close(output, functional.scaled_dot_product_attention(*heads, mask, scale=0.3).transpose(0, 1))


def test_a_slice_of_attention_holds_only_the_blocks_that_its_request_uses():
    op, arguments = sample_calls("_C::cpu_attention_with_kv_cache")[0]
    slicers = [slicers_of(op, arguments, position)[0] for position in range(3)]
    assert [len(each.slice_arguments(arguments, {})["key_cache"]) for each in slicers] == [1, 3, 2]


def verdict(name, change, budget=None):
    op, arguments = sample_calls(name, dtype=torch.float32)[0]
    given = {
        key: value.clone() if key in ("block_table", "seq_lens", "slot_mapping") else value
        for key, value in arguments.items()
    }
    change(given)
    snapshot = CallSnapshot(Call(str(op)), given, kernel=kernel_of(op), slicing=budget)
    return check(snapshot.finish(run_reference(op, arguments)))


@pytest.mark.parametrize("is_sliced", [False, True])
@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("cpu_attention_with_kv_cache", lambda given: given["block_table"][1, 2].fill_(99), "outside the cache"),
        ("cpu_attention_with_kv_cache", lambda given: given["seq_lens"][1].fill_(500), "does not fit the block table"),
        ("cpu_attn_reshape_and_cache", lambda given: given["slot_mapping"][:2].fill_(40), "one slot twice"),
    ],
)
def test_a_bad_address_is_an_error(name, change, words, is_sliced):
    budget = SliceBudget(threshold=1, slice_bytes=1 << 16, max_bytes=1 << 24, rng=random.Random(0))
    result = verdict(f"_C::{name}", change, budget if is_sliced else None)
    assert result.status is Status.ERROR and words in result.message


@pytest.mark.parametrize(
    ("name", "token", "status"),
    [
        ("greedy_argmax", 2, Status.PASS),
        ("greedy_argmax", 1, Status.ERROR),
        ("fused_gumbel_argmax", 1, Status.PASS),
        ("fused_gumbel_argmax", 3, Status.ERROR),
        ("fused_gumbel_argmax", 4, Status.ERROR),
        ("fused_gumbel_argmax", 5, Status.ERROR),
    ],
)
def test_a_chosen_token_must_be_possible(name, token, status):
    arguments = {"logits": torch.tensor([[1.0, -9.0, 1.0, -40.0, -math.inf]])}
    arguments |= {"seeds": torch.tensor([1])} if "gumbel" in name else {}
    assert check(CallSnapshot(Call(f"_C.{name}.default"), arguments).finish(torch.tensor([token]))).status is status


def test_the_rotation_is_a_complex_product_that_its_inverse_undoes():
    angles, query = torch.randn(9, 4, dtype=torch.float64), torch.randn(2, 3, 12, dtype=torch.float64)
    table, positions, rotated = torch.cat([angles.cos(), angles.sin()], 1), torch.tensor([7, 2]), query.clone()
    vllm_layers.rotary_embedding(positions, rotated, None, 12, table, False, rope_dim_offset=4)
    pairs = torch.view_as_complex(query[..., 4:].unflatten(-1, (4, 2))) * (1j * angles[positions, None]).exp()
    torch.testing.assert_close(rotated, torch.cat([query[..., :4], torch.view_as_real(pairs).flatten(-2)], -1))
    vllm_layers.rotary_embedding(positions, rotated, None, 12, table, False, rope_dim_offset=4, inverse=True)
    torch.testing.assert_close(rotated, query)


@pytest.mark.parametrize("change", [{"isa": "neon"}, {"kv_cache_dtype": "fp8"}])
def test_another_cache_format_is_not_guessed(change):
    op, arguments = sample_calls("_C::cpu_attn_reshape_and_cache")[0]
    with pytest.raises(NotModelled):
        run_reference(op, arguments | change)
