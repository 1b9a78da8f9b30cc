"""Tests the verdicts on the lengths, block tables and slots of paged operators, whole and in slices."""

import pytest
import torch
from helpers.references import expect, fails, ints, passes
from helpers.samples import overloads, run_reference
from helpers.serving import captured, samples_in, whole_and_sliced

from msprobe_lite.capture.snapshot import layouts
from msprobe_lite.operators.registry import defined_specs
from msprobe_lite.records.call import TensorSnapshot
from msprobe_lite.records.result import Status
from msprobe_lite.records.tree import leaves

WRITE, READ = "atb::_npu_reshape_and_cache", "npu::npu_fused_infer_attention_score"
PAGED = {name: spec.paging for name, spec in defined_specs().items() if spec.paging and spec.sample_inputs}


def write(key, value, key_cache, value_cache, slot_indices, wraps=False):
    """Write in reverse order, so that another token wins a slot than in the reference."""
    for token, slot in reversed(list(enumerate(slot_indices.tolist()))):
        if (0 <= slot < key_cache.shape[:2].numel()) or wraps:
            key_cache.flatten(0, 1)[slot], value_cache.flatten(0, 1)[slot] = key[token], value[token]


def write_arguments(slots, blocks=6):
    arguments = {name: torch.randn(len(slots), 2, 8) for name in ("key", "value")}
    arguments |= {name: torch.randn(blocks, 4, 2, 8) for name in ("key_cache", "value_cache")}
    return arguments | {"slot_indices": ints(slots)}


def attend(query, key, value, block_table, actual_seq_lengths, actual_seq_lengths_kv, **_):
    """Give each sequence's last query its attention. All other rows get NaN."""
    output = torch.full_like(query, torch.nan)
    for end, blocks, length in zip(actual_seq_lengths, block_table, actual_seq_lengths_kv, strict=False):
        if length > 0 and blocks[0] >= 0 and end <= len(query):
            keys, values = (each[blocks.clamp(0, len(key) - 1)].flatten(0, 1)[:length] for each in (key, value))
            output[end - 1] = (query[end - 1] @ keys.T / 4).softmax(-1) @ values
    return output, torch.empty(0)


def read_arguments(table=((1, 2, 9), (1, 3, 4)), lengths=(7, 9), ends=(1, 2), tokens=2, blocks=6):
    return {
        "query": torch.randn(tokens, 2, 16),
        **{name: torch.randn(blocks, 4, 16) for name in ("key", "value")},
        "block_table": ints(table),
        "actual_seq_lengths": list(ends),
        "actual_seq_lengths_kv": list(lengths),
        "num_heads": 2,
        "num_key_value_heads": 1,
        "scale": 0.25,
        "input_layout": "TND",
        "block_size": 4,
    }


@pytest.mark.parametrize("slots", [[5, -1, 9, -1], [5, 0, 0, 0], [0, 1, 2, 23], [-1, -1]], ids=str)
def test_padded_slots_are_no_error(slots):
    for call in whole_and_sliced(WRITE, write, write_arguments(slots)):
        passes(call)


def test_a_kernel_that_writes_padding_to_the_last_slot_is_an_error():
    for call in whole_and_sliced(WRITE, lambda **each: write(**each, wraps=True), write_arguments([5, -1])):
        fails(call)


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ([5, 9, 6, 9], "the caller's `slot_indices` names one slot twice: entries 1 and 3 are both 9"),
        ([5, 24], "`slot_indices` names a slot outside the cache: entry 1 is 24, and `key_cache` has 24 slots"),
    ],
)
def test_invalid_slots_are_an_error(slots, message):
    for call in whole_and_sliced(WRITE, write, write_arguments(slots)):
        assert expect(Status.ERROR, call, words=message).outputs[0].rule == "addresses"


@pytest.mark.parametrize(
    "changes",
    [
        {},  # a shared prefix, and a stale entry after the last block
        {"table": [[1, 2, 0], [9, 9, 9]], "lengths": [7, 0]},
        {"table": [[1, 2, 0], [-1, -1, -1]], "lengths": [7, 1]},
        {"table": [[0, 0, 2], [0, 0, 0]], "lengths": [9, 1]},
        {"table": [[1, 2, 0]], "lengths": [7, 0]},
        {"tokens": 5},
    ],
    ids=str,
)
def test_padded_rows_are_no_error(changes):
    for call in whole_and_sliced(READ, attend, read_arguments(**changes)):
        passes(call)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"table": [[1, 2, 0], [1, 6, 4]]}, "outside the cache: entry [1, 1] is 6, and `key` has 6 blocks"),
        ({"table": [[1, -1, 0], [1, 3, 4]]}, "outside the cache: entry [0, 1] is -1"),
        ({"table": [[1, 2, 0], [3, 4, 3]]}, "the same block twice: entries [1, 0] and [1, 2] are both 3"),
        ({"lengths": [7, 13]}, "`actual_seq_lengths_kv` does not fit the block table: sequence 1 has 13 tokens"),
        ({"lengths": [7, -2]}, "sequence 1 has -2 tokens"),
        ({"ends": [1, 3]}, "`actual_seq_lengths` does not fit the query: it covers 3 tokens, and `query` has 2"),
        ({"ends": [2, 1]}, "sequence 1 would have -1 queries"),
    ],
    ids=str,
)
def test_invalid_tables_and_lengths_are_an_error(changes, message):
    for call in whole_and_sliced(READ, attend, read_arguments(**changes)):
        expect(Status.ERROR, call, words=message)


def test_the_slices_show_an_invalid_block_of_a_table_that_is_too_large_to_copy(monkeypatch):
    monkeypatch.setattr(layouts, "_MAX_COPIED_BYTES", 0)
    call = captured(READ, attend, read_arguments(table=[[1, 2, 0], [1, 6, 4]]), 1 << 20)
    assert expect(Status.ERROR, call).message == "the caller's `block_table` names a block outside the cache"


def test_large_caches_are_never_copied_whole():
    calls = [
        captured(WRITE, write, write_arguments([5, 70_000, -1], blocks=20_000)),
        captured(READ, attend, read_arguments(blocks=20_000)),
    ]
    for call in calls:
        copies = [value for each in call.slices for _, value in leaves(each.arguments)]
        assert 0 < sum(each.nbytes for each in copies if isinstance(each, TensorSnapshot)) < 20_000
        passes(call)


@pytest.mark.parametrize("name", PAGED)
def test_every_paged_operator_reports_an_address_outside_its_cache(name):
    paging, op = PAGED[name], overloads(name.replace("::", "."))[0]
    argument = getattr(paging, "slots", None) or paging.table
    arguments = next(each for each in samples_in(name, torch.float32) if each.get(argument) is not None)
    result = run_reference(op, arguments)
    arguments[argument] = arguments[argument] + 10_000
    expect(Status.ERROR, captured(name, lambda **_: result, arguments), words=f"`{argument}` names a")


@pytest.mark.parametrize("slots", [[5, -1, 2, -1], [0, 5, 0, 0]], ids=str)
def test_a_scatter_into_a_flat_cache_may_be_padded_too(slots):
    def scatter(input, indices, updates):
        for (slot,), row in zip(indices.tolist(), updates, strict=True):
            if slot >= 0:
                input[slot] = row
        return input

    name = "npu::npu_scatter_nd_update_"
    arguments = {"input": torch.randn(8, 4), "indices": ints(slots)[:, None], "updates": torch.randn(4, 4)}
    for call in whole_and_sliced(name, scatter, arguments):
        passes(call)
    for call in whole_and_sliced(name, lambda updates, **others: scatter(updates=-updates, **others), arguments):
        fails(call)
