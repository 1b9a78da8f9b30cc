"""Sampling gathers the same elements in any layout, with one small kernel."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.capture.values import sampling
from msprobe_lite.records.module_values import (
    SAMPLE_SIZE,
    sample_positions,
)


@given(st.lists(st.integers(1, 9), max_size=4), st.randoms(use_true_random=False))
def test_the_same_elements_are_sampled_in_any_layout(shape, random):
    order = random.sample(range(len(shape)), len(shape))
    larger = torch.randn([2 * size + 1 for size in shape]).permute(order)
    tensor = larger[tuple(slice(1, None, random.choice([1, 2])) for _ in shape)]
    for each in (tensor, tensor[..., None].expand(*tensor.shape, 3), tensor.bfloat16(), tensor > 0):
        assert torch.equal(
            sampling.ElementSampler().sample(each).elements, each.flatten()[list(sample_positions(each.numel()))]
        )


def test_a_tensor_costs_one_small_kernel():
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.append((op, result := op(*args, **(kwargs or {}))))
            return result

    calls, sampler, large = [], sampling.ElementSampler(), torch.ones(300, 400).T
    sampler.sample(large)
    with Counting():
        sampler.sample(large)
    assert [(str(op), out.numel()) for op, out in calls if not op.is_view] == [
        ("aten.index_select.default", SAMPLE_SIZE)
    ]
