"""Compares the references for the indexer and for sparse attention with dense kernels that work in 16 bits."""

import pytest
import torch
from helpers.references import expect, fails, ints, passes
from helpers.serving import assert_judges, samples_in, whole_and_sliced

from msprobe_lite.records.result import Status

INDEXER, ATTENTION = "npu::npu_lightning_indexer", "npu::npu_sparse_flash_attention"


def visible_keys(query, key, arguments):
    """Yield for each query the keys that it sees."""
    ends = arguments.get("actual_seq_lengths_query")
    lengths = arguments.get("actual_seq_lengths_key", arguments.get("actual_seq_lengths_kv"))
    if ends is None:
        counts, sequences = [query.shape[1]] * len(query), key
    elif "block_table" in arguments:
        pairs = zip(arguments["block_table"], lengths, strict=True)
        sequences = [key[blocks].flatten(0, 1)[:length] for blocks, length in pairs]
    else:
        sequences = key.tensor_split(lengths[:-1].tolist())
    counts = counts if ends is None else ends.diff(prepend=ints([0])).tolist()
    for count, keys in zip(counts, sequences, strict=True):
        yield from (keys[: len(keys) - later, 0] for later in reversed(range(count)))


def indexer(query, key, weights, sparse_count, return_value=False, **others):
    queries = query.flatten(0, -3).float()
    indices = torch.full((len(queries), 1, sparse_count), -1, dtype=torch.int32)
    values = torch.full(indices.shape, -torch.inf, dtype=weights.dtype)
    for token, keys in enumerate(visible_keys(query, key, others)):
        scores = (queries[token] @ keys.float().T).relu().bfloat16().float()
        best = (weights.flatten(0, -2)[token].float() @ scores).bfloat16().topk(min(sparse_count, len(keys)))
        values[token, 0, : len(best.values)], indices[token, 0, : len(best.values)] = best
    shape = (*query.shape[:-2], 1, sparse_count)
    return indices.view(shape), values.view(shape) if return_value else values[:0]


def quant_indexer(query, key, query_dequant_scale, key_dequant_scale, **others):
    query, key = query * query_dequant_scale[..., None].float(), key * key_dequant_scale[..., None].float()
    return indexer(query, key, **others)[0]


def attention(query, key, query_rope, key_rope, sparse_indices, scale_value, return_softmax_lse=False, **others):
    queries, results = torch.cat([query, query_rope], -1).flatten(0, -3).float(), []
    for token, keys in enumerate(visible_keys(query, torch.cat([key, key_rope], -1).float(), others)):
        chosen = torch.isin(torch.arange(len(keys)), sparse_indices.flatten(0, -2)[token])
        scores = (scale_value * queries[token] @ keys.T).masked_fill(~chosen, -torch.inf)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        output = weights.to(query.dtype).float() @ keys[:, :512] / weights.sum(-1, keepdim=True)
        results.append((output, scores.amax(-1), weights.sum(-1)))
    results += [[each * torch.nan for each in results[0]]] * (len(queries) - len(results))
    output, *statistics = (torch.stack(each) for each in zip(*results, strict=True))
    shape = (*query.shape[:-3], 1, *query.shape[-3:-1])
    statistics = [each.view(shape) if return_softmax_lse else each[:0] for each in statistics]
    return output.view(query.shape).to(query.dtype), *statistics


def quant_attention(query, key, **others):
    scales = key[..., 640:].view(torch.float32)[..., None]
    latent = (key[..., :512].unflatten(-1, (4, 128)) * scales).flatten(-2).to(query.dtype)
    return attention(query[..., :512], latent, query[..., 512:], key[..., 512:640].view(query.dtype), **others)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kernel", "misread", "dtype"),
    [
        (INDEXER, indexer, "weights", torch.bfloat16),
        ("npu::npu_quant_lightning_indexer", quant_indexer, "query_dequant_scale", torch.float16),
        (ATTENTION, attention, "sparse_indices", torch.bfloat16),
        ("npu::npu_kv_quant_sparse_flash_attention", quant_attention, "block_table", torch.bfloat16),
        ("npu::npu_kv_quant_sparse_flash_attention", quant_attention, "query", torch.float16),
    ],
)
def test_a_correct_kernel_passes_and_a_faulty_one_fails(name, kernel, misread, dtype):
    assert_judges(name, kernel, misread, dtype)


def many_keys(lengths):
    """Return a call in which two sequences have one query each, and choose 256 keys."""
    shapes = {"query": (2, 64, 128), "key": (32, 128, 1, 128), "weights": (2, 64)}
    arguments = samples_in(INDEXER)[0] | {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    arguments |= {"block_table": torch.randperm(32).int().view(2, 16), "sparse_count": 256}
    return arguments | {"actual_seq_lengths_query": ints([1, 2]), "actual_seq_lengths_key": ints(lengths)}


def changed(change):
    def kernel(**arguments):
        indices, values = indexer(**arguments)
        change(indices[:, 0])
        return indices, values

    return kernel


def test_near_ties_and_another_order_are_no_error():
    for kernel in (indexer, changed(lambda rows: rows.copy_(rows.flip(-1)))):
        for call in whole_and_sliced(INDEXER, kernel, many_keys([2000, 100]), 1 << 22):
            passes(call)


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows[:, 0].fill_(-1),
        lambda rows: rows[:, 255].copy_(rows[:, 254]),
        lambda rows: rows[:, 255].fill_(2000),
        lambda rows: rows.add_(1),
    ],
    ids=["the best is missing", "one is chosen twice", "one is beyond the sequence", "all are off by one"],
)
def test_a_wrong_choice_is_an_error(change):
    for call in whole_and_sliced(INDEXER, changed(change), many_keys([2000, 1900]), 1 << 22):
        fails(call)


def test_padded_queries_raise_no_alarm_and_take_no_slice():
    arguments = samples_in(ATTENTION)[0] | {"actual_seq_lengths_query": ints([1, 2])}
    for call in whole_and_sliced(ATTENTION, attention, arguments):
        passes(call)
    assert all(each.indices["token"].tensor().item() < 2 for each in call.slices)
    for call in whole_and_sliced(ATTENTION, attention, arguments | {"actual_seq_lengths_kv": ints([33, 12])}):
        expect(Status.ERROR, call, words="sequence 0 has 33 tokens")
