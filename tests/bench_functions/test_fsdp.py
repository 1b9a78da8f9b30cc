"""The references for FSDP2's own copy operators."""

import pytest
import torch
import torch.distributed.fsdp
from helpers.calls import call_of, tampered

from msprobe_lite.capture.snapshot.host_copy import snapshot_of
from msprobe_lite.compare.checking import check
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import Status

pytestmark = pytest.mark.all_torch_versions

if not hasattr(torch.distributed.fsdp, "fully_shard"):
    pytest.skip("FSDP2 is public from torch 2.6 on", allow_module_level=True)


def copy_in(ops, x):
    """Call the operator with the arguments of this torch. Up to torch 2.8 it allocates the buffer itself."""
    given = {"all_gather_inputs": [x[0], x[1, :2]], "inp_split_sizes": [6, 2], "all_gather_input_numel": 8, "rank": 1}
    given |= {"all_gather_output": torch.zeros(16), "world_size": 2, "dtype": x.dtype, "device": x.device}
    if "group_name" in str(ops.all_gather_copy_in.default._schema):
        pytest.skip("in torch 2.8 it needs a process group")
    ops.all_gather_copy_in(*(given[each.name] for each in ops.all_gather_copy_in.default._schema.arguments))


@pytest.mark.parametrize(
    ("copy", "written"),
    [
        (copy_in, "all_gather_output" if torch.__version__ >= "2.9" else 0),
        (lambda ops, x: ops.split_with_sizes_copy(x, [4, 2], 1, out=[torch.zeros(3, 4), torch.zeros(3, 2)]), "out[1]"),
        (lambda ops, x: ops.chunk_cat([x.bfloat16(), x[0].bfloat16()], 0, 2, out=torch.ones(2, 15)), "out"),
    ],
)
def test_fsdps_own_copies_are_checked_exactly(copy, written):
    call = call_of(copy, torch.ops.fsdp, torch.randn(3, 6))
    assert check(call).status is Status.PASS
    assert check(tampered(call, lambda values: values.nextafter(values + 1), written)).status is Status.ERROR


@pytest.mark.parametrize(("position", "status"), [(0, Status.PASS), (9, Status.ERROR)])
def test_only_this_ranks_part_of_an_older_torchs_buffer_is_checked(position, status):
    shards, buffer = [torch.randn(6), torch.randn(2)], torch.full((16,), torch.nan)
    buffer[8:] = torch.cat(shards)
    own, buffer[position] = buffer[8:].clone(), 7
    arguments = {"all_gather_inputs": list(map(snapshot_of, shards)), "inp_split_sizes": [6, 2], "rank": 1}
    arguments |= {"all_gather_input_numel": 8, "world_size": 2, "dtype": torch.float32, "device": torch.device("cpu")}
    call = Call("fsdp.all_gather_copy_in.default", arguments=arguments, result=[snapshot_of(own), snapshot_of(buffer)])
    assert check(call).status is status
