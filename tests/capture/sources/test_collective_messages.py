"""Messages of two ranks that take turns in this process, through torch_npu's call for a batch."""

import sys
from types import SimpleNamespace

import pytest
import torch
from helpers.calls import capturing
from torch import distributed
from torch.distributed.distributed_c10d import _world

from msprobe_lite.compare.checking import check_collective
from msprobe_lite.records.result import Status


class ProcessGroupHCCL:
    def batch_isend_irecv(self, kinds, tensors, peers):
        return torch.ops.npu_custom_dist.wrap_batch_isend_irecv_inner(tensors, kinds, peers)


class Group:
    backend = ProcessGroupHCCL()

    def _get_backend(self, _device):
        return self.backend


@pytest.fixture
def run_rank(monkeypatch):
    """Return a function that runs a batch as one rank of a group of the ranks 4 and 6, and returns its records."""
    c10d = SimpleNamespace(ProcessGroupHCCL=ProcessGroupHCCL)
    monkeypatch.setitem(_world.pg_names, group := Group(), "pipeline")
    monkeypatch.setitem(_world.pg_group_ranks, group, {4: 0, 6: 1})
    library, incoming = torch.library.Library("npu_custom_dist", "FRAGMENT"), []
    library.define("wrap_batch_isend_irecv_inner(Tensor[] tensors, str[] op_type, int[] remote_rank_list) -> ()")
    library.impl("wrap_batch_isend_irecv_inner", lambda tensors, *_: tensors[1].copy_(incoming.pop()) and None, "CPU")

    def run(rank, sent, received):
        monkeypatch.setattr(distributed, "get_rank", lambda: rank)
        incoming.append(torch.tensor([received]))
        monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(_C=SimpleNamespace(_distributed_c10d=c10d)))
        with capturing() as calls:
            del sys.modules["torch_npu"]  # or calls on the CPU would be passed over
            tensors = [torch.tensor([sent]), torch.empty(1)]
            group.backend.batch_isend_irecv(["isend", "irecv"], tensors, [int(rank == 4)] * 2)
            tensors[1].sum()
        assert not calls.tally.capture_faults
        return {call.collective.members: call for call in calls if call.collective}

    yield run
    library._destroy()


def test_each_message_of_a_batch_is_paired_and_one_that_is_all_wrong_is_an_error(run_rank):
    first, second = run_rank(4, sent=1.0, received=2.0), run_rank(6, sent=2.0, received=7.0)
    assert [each.status for each in check_collective([second[6, 4], first[6, 4]])] == [Status.PASS] * 2
    send, receive = check_collective([first[4, 6], second[4, 6]])
    assert (send.status, receive.status) == (Status.PASS, Status.ERROR)
    assert "of what rank 4 sent: got 7, expected 1" in receive.message
    assert first[4, 6].collective.key == second[4, 6].collective.key != first[6, 4].collective.key
