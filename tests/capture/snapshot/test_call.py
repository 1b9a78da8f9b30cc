"""`CallSnapshot` copies a call whole or in slices, with or without an operator."""

import random

import pytest
import torch

from msprobe_lite.capture.kernel import kernel_of
from msprobe_lite.capture.snapshot.call import CallSnapshot, SliceBudget, attach_copies
from msprobe_lite.capture.snapshot.host_copy import HostCopy
from msprobe_lite.capture.snapshot.rng import RngHistory
from msprobe_lite.capture.snapshot.whole import CallTooLarge
from msprobe_lite.records.call import Call

aten = torch.ops.aten


def budget(threshold, **options):
    return SliceBudget(threshold=threshold, slice_bytes=4096, max_bytes=1 << 20, rng=random.Random(0), **options)


def snapshot_of_call(op, *args, **options):
    kernel = kernel_of(op)
    return CallSnapshot(Call(kernel.name), kernel.named_arguments(args, {}), kernel=kernel, **options)


def test_a_call_without_an_operator_is_copied_whole_with_its_writes():
    x, y = torch.ones(100, 100), torch.zeros(3)
    snapshot = CallSnapshot(Call("watch.f.default"), {"x": x, "y": y}, slicing=budget(1))
    call = snapshot.finish([x.mul_(2) + 1])
    assert not snapshot.is_sliced and list(call.mutated) == ["x"]
    copies = (call.arguments["x"], call.mutated["x"], call.result[0])
    assert [copy.values.unique().tolist() for copy in copies] == [[1], [2], [3]]


@pytest.mark.parametrize(("threshold", "is_sliced"), [(1 << 20, False), (1 << 14, True), (1 << 10, True)])
def test_a_call_is_sliced_if_its_inputs_or_its_outputs_exceed_the_threshold(threshold, is_sliced):
    column, row = torch.randn(256, 2), torch.randn(2, 256)
    snapshot = snapshot_of_call(aten.mm.default, column, row, slicing=budget(threshold))
    call = snapshot.finish(column @ row)
    assert (snapshot.is_sliced, bool(call.slices), snapshot.is_small) == (is_sliced, is_sliced, not is_sliced)
    assert call.result.shape == (256, 256)
    for each in call.slices:
        torch.testing.assert_close(each.arguments["self"].values @ each.arguments["mat2"].values, each.result.values)


@pytest.mark.parametrize(("threshold", "is_sliced"), [(1 << 14, False), (1 << 10, True)])
def test_a_call_that_is_expected_to_be_small_is_sliced_only_for_its_inputs(threshold, is_sliced):
    slicing = budget(threshold, expect_small=True)
    assert (
        snapshot_of_call(aten.mm.default, torch.ones(256, 2), torch.ones(2, 256), slicing=slicing).is_sliced
        is is_sliced
    )


@pytest.mark.parametrize("per_slicer", [False, True])
def test_the_threshold_applies_to_each_position_of_a_list_or_to_their_sum(per_slicer):
    tensors = [torch.ones(1024) for _ in range(4)]
    slicing = budget(20_000, per_slicer=per_slicer)
    assert snapshot_of_call(aten._foreach_neg.default, tensors, slicing=slicing).is_sliced is not per_slicer


def test_a_whole_copy_over_the_limit_is_refused():
    with pytest.raises(CallTooLarge, match="exceed the limit"):
        snapshot_of_call(aten.neg.default, torch.ones(100), max_bytes=399)


@pytest.mark.parametrize("slicing", [None, budget(1024)], ids=["whole", "sliced"])
def test_a_random_call_gets_the_previous_draw_unless_the_generator_was_seeded(slicing):
    history, like, draws, calls = RngHistory(), torch.empty(4096), [], []
    for seeds in (True, False, True):
        if seeds:
            torch.manual_seed(0)
        snapshot = snapshot_of_call(aten.rand_like.default, like, slicing=slicing, rng_history=history)
        draws.append(torch.rand_like(like))
        calls.append(snapshot.finish(draws[-1]))
    assert [call.previous_draw is not None for call in calls] == [False, True, False]
    assert torch.equal(calls[1].previous_draw.values, draws[0])
    assert (calls[1].draw_start is not None) == (slicing is not None)


def test_copies_that_a_source_has_made_become_snapshots():
    call = attach_copies(Call("c10d.allreduce_.default"), {"sent": HostCopy(torch.arange(3)), "lengths": [3]}, None)
    assert (call.arguments["sent"].values.tolist(), call.arguments["lengths"], call.result) == ([0, 1, 2], [3], None)
