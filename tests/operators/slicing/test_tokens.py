"""A slice of some rows or columns of attention equals that part of the whole call."""

import random

import pytest
import torch
from helpers import slices
from helpers.samples import SPECS, bound_sample, sliceable_calls

from msprobe_lite.bench_functions.attention import scaled_dot_product_attention
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.samples import Sample
from msprobe_lite.operators.slicing.rules import tokens
from msprobe_lite.operators.slicing.slicer import slicers_for

BY_TOKEN = [name for name, spec in SPECS.items() if spec.attention]


@pytest.fixture(autouse=True)
def short_sequences_are_sliced(monkeypatch):
    def slicers_by_token(op, arguments, position=0):
        return slicers_for(lookup(op).attention.slicing_by_token(1), op, arguments, position)

    monkeypatch.setattr(tokens, "_SHORT_WEIGHTS", 0)
    monkeypatch.setattr(tokens, "CHOSEN_TOKENS", 1)
    monkeypatch.setattr(slices, "slicers_of", slicers_by_token)
    random.seed(0)


def assert_every_slicer_matches(op, arguments):
    """Return the names of the slicers' axes."""
    position = slices.random_position(op, arguments)
    slicers = slices.slicers_of(op, arguments, position)
    produced = [slices.assert_slice_matches(op, arguments, position, number)[0] for number in range(len(slicers))]
    screened = {f"output {number}" for number in range(lookup(op).screened_outputs or 3)}
    assert set().union(*produced) >= slices.outputs_to_produce(op, arguments, position) & screened
    # Sparse attention finds its token on the device, so that axis is a derived one.
    return {axis for slicer in slicers for axis in (*slicer.axes, *slicer._plan.derived)}


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_TOKEN)
def test_the_samples_sliced_by_token_agree_with_the_whole_call(name):
    calls = (call for seed in range(6) for call in sliceable_calls(name, seed))
    axes = {axis.removesuffix(" in its range") for call in calls for axis in assert_every_slicer_matches(*call)}
    assert axes >= ({"token", "key token"} if SPECS[name].is_backward else {"token"})


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (9, 13), (13, 9)])
@pytest.mark.parametrize("backend", ["flash_attention", "flash_attention_for_cpu"])
def test_the_last_columns_need_only_the_last_queries_however_the_causal_mask_is_aligned(backend, queries, keys):
    query, grad = torch.randn(2, 1, 4, queries, 8, dtype=torch.float64)
    key, value = torch.randn(2, 1, 2, keys, 8, dtype=torch.float64)
    from_end = backend == "flash_attention"
    saved = scaled_dot_product_attention(query, key, value, is_causal=True, causal_from_end=from_end)
    rest = (None, None, queries, keys, 0.0, True, None, None) if from_end else (0.0, True)
    sample = Sample(grad, query, key, value, *(each.value for each in saved), *rest)
    op, arguments = bound_sample(f"aten::_scaled_dot_product_{backend}_backward", sample)
    assert_every_slicer_matches(op, arguments)
    columns = slices.slicers_of(op, arguments)[1].slice_arguments(arguments, {})
    assert columns["query"].shape[2] < queries


def test_torchs_own_kernel_gets_a_mask_for_the_chosen_rows_of_a_causal_call():
    query, key, value = torch.randn(3, 2, 2, 9, 8, dtype=torch.float64)
    op, arguments = bound_sample("aten::scaled_dot_product_attention", Sample(query, key, value, None, 0.0, True))
    (slicer,) = slices.slicers_of(op, arguments)
    rows = torch.tensor([0, 5])
    torch.testing.assert_close(op(**slicer.slice_arguments(arguments, {"token": rows})), op(**arguments)[:, :, rows])
