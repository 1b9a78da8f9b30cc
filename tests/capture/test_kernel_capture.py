"""What the record of a sampled call holds."""

import pytest
import torch
from helpers.calls import capturing
from torch import nn

from msprobe_lite.capture.snapshot import whole
from msprobe_lite.compare.checking import check
from msprobe_lite.records.result import Status

pytestmark = pytest.mark.all_torch_versions


def test_an_in_place_call_keeps_its_input_as_it_was_before():
    x = torch.ones(3)
    with capturing() as calls:
        x.mul_(2)
    (call,) = calls
    assert call.arguments["self"].tensor().tolist() == [1, 1, 1]
    assert call.result.tensor().tolist() == [2, 2, 2]
    assert call.mutated == {"self": call.result}


def test_out_foreach_and_multiple_outputs():
    x, out, pair = torch.randn(3, 4), torch.empty(0), [torch.ones(2), torch.ones(3)]
    with capturing() as calls:
        torch.add(x, 1, out=out)
        torch._foreach_mul_(pair, 3.0)
        x.max(1)
    assert calls.one("add").mutated["out"].shape == (3, 4)
    assert list(calls.one("_foreach_mul_").mutated) == ["self[0]", "self[1]"]
    assert [result.dtype for result in calls.one("max").result] == [torch.float32, torch.int64]
    assert calls.not_passing() == []


def test_a_write_that_the_schema_hides_is_recorded():
    norm, x = nn.BatchNorm1d(3), torch.randn(8, 3)
    with capturing() as calls:
        norm(x)
    assert set(calls.one("native_batch_norm").mutated) == {"running_mean", "running_var"}


def test_what_cannot_be_captured_is_a_skip_with_the_reason(monkeypatch):
    sparse, large = torch.eye(3).to_sparse(), torch.ones(1000)
    monkeypatch.setattr(whole, "MAX_CALL_BYTES", 5000)
    with capturing() as calls:
        sparse * 2
        large + 1
    results = [check(call) for call in calls]
    assert [result.status for result in results] == [Status.SKIP, Status.SKIP]
    assert "sparse_coo" in results[0].message
    assert "exceed the limit" in results[1].message


def test_a_tensor_whose_memory_was_freed_is_not_read():
    shard = torch.ones(1 << 20)
    shard.untyped_storage().resize_(0)
    with capturing() as calls:
        assert not torch.zeros_like(shard).any()
    assert "has been freed" in calls.one("zeros_like").skip_reason


def test_what_is_too_large_and_cannot_be_sliced_is_counted_by_name():
    x = torch.ones(200_000)
    with capturing(sample_all=False, step_bytes=8_000_000) as calls:
        for _ in range(3):
            x.sum()
    assert "cannot be sliced" in check(calls.one("sum")).message
    assert (calls.tally.too_large, calls.tally.dropped) == ({"Aten.sum": 3}, 0)
