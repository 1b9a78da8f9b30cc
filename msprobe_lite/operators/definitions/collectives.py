"""Defines torch's collectives by what they do and where they keep their tensors, and FSDP's copies around them."""

from msprobe_lite.bench_functions import fsdp
from msprobe_lite.operators.collectives import Collective
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import (
    Sample,
    SampleMaker,
    Samples,
)
from msprobe_lite.operators.slicing.late import buffers
from msprobe_lite.operators.spec import OpFlag, OpKind


def _all_gather_copy_in_samples(make: SampleMaker) -> Samples:
    yield Sample([make.tensor(4), make.tensor(6)], make.tensor(30), [4, 6], 10, 1)


def _split_with_sizes_copy_samples(make: SampleMaker) -> Samples:
    yield Sample(make.contiguous(3, 10), [4, 6], 1, out=[make.contiguous(3, 4), make.contiguous(3, 6)])


def _chunk_cat_samples(make: SampleMaker) -> Samples:
    yield Sample([make.tensor(4, 3), make.tensor(5)], 0, 2, out=make.contiguous(2, 9))


define_each(
    "c10d::allreduce_",
    "c10d::allreduce_coalesced_",
    collective=Collective("all_reduce", "tensors", "tensors", is_coalesced=True),
)
define("c10d::reduce_", collective=Collective("reduce", "tensors", "tensors", is_coalesced=True))
define("c10d::broadcast_", collective=Collective("broadcast", "tensors", "tensors", is_coalesced=True))
define("c10d::allgather_", collective=Collective("all_gather", "input_tensors", "output_tensors", is_coalesced=True))
define("c10d::_allgather_base_", collective=Collective("all_gather", "input_tensor", "output_tensor"))
define(
    "c10d::allgather_into_tensor_coalesced_",
    collective=Collective("all_gather", "inputs", "outputs", is_coalesced=True),
)
define(
    "c10d::reduce_scatter_",
    collective=Collective("reduce_scatter", "input_tensors", "output_tensors", is_coalesced=True),
)
define("c10d::_reduce_scatter_base_", collective=Collective("reduce_scatter", "input_tensor", "output_tensor"))
define(
    "c10d::reduce_scatter_tensor_coalesced_",
    collective=Collective("reduce_scatter", "inputs", "outputs", is_coalesced=True),
)
define("c10d::alltoall_", collective=Collective("all_to_all", "input_tensors", "output_tensors"))
define("c10d::alltoall_base_", collective=Collective("all_to_all", "input", "output"))
define(
    "c10d::gather_",
    collective=Collective("all_to_all", "input_tensors", "output_tensors", root_only_list="output_tensors"),
)
define(
    "c10d::scatter_",
    collective=Collective("all_to_all", "input_tensors", "output_tensors", root_only_list="input_tensors"),
)
_MESSAGES = Collective("all_to_all", "tensors", "tensors", is_point_to_point=True)
define_each("c10d::send", "c10d::recv_", collective=_MESSAGES)
define(
    "npu_custom_dist::wrap_batch_isend_irecv_inner",
    schema="(Tensor[] tensors, str[] op_type, int[] remote_rank_list, Any process_group_hccl) -> Any",
    collective=_MESSAGES,
)
define_each("c10d::barrier", "c10d::monitored_barrier_", "c10d::check_for_nan", kind=OpKind.NO_COMPUTE)

# The functional collectives.
define("_c10d_functional::all_reduce", collective=Collective("all_reduce", "input"))
define("_c10d_functional::all_reduce_coalesced", collective=Collective("all_reduce", "inputs", is_coalesced=True))
define("_c10d_functional::broadcast", collective=Collective("broadcast", "input"))
define_each(
    "_c10d_functional::all_gather_into_tensor",
    "_c10d_functional::all_gather_into_tensor_out",
    collective=Collective("all_gather", "input"),
)
define(
    "_c10d_functional::all_gather_into_tensor_coalesced",
    collective=Collective("all_gather", "inputs", is_coalesced=True),
)
define_each(
    "_c10d_functional::reduce_scatter_tensor",
    "_c10d_functional::reduce_scatter_tensor_out",
    collective=Collective("reduce_scatter", "input"),
)
define(
    "_c10d_functional::reduce_scatter_tensor_coalesced",
    collective=Collective("reduce_scatter", "inputs", is_coalesced=True),
)
define("_c10d_functional::all_to_all_single", collective=Collective("all_to_all", "input"))
define("_c10d_functional::wait_tensor", kind=OpKind.NO_COMPUTE, flags=OpFlag.WAITS)
define("_c10d_functional::_wrap_tensor_autograd", kind=OpKind.NO_COMPUTE)

# The functional collectives of torch 2.1 and 2.2.
define("c10d_functional::all_reduce", collective=Collective("all_reduce", "self"))
define("c10d_functional::all_reduce_coalesced", collective=Collective("all_reduce", "self", is_coalesced=True))
define("c10d_functional::all_gather_into_tensor", collective=Collective("all_gather", "shard"))
define(
    "c10d_functional::all_gather_into_tensor_coalesced", collective=Collective("all_gather", "input", is_coalesced=True)
)
define("c10d_functional::reduce_scatter_tensor", collective=Collective("reduce_scatter", "input"))
define(
    "c10d_functional::reduce_scatter_tensor_coalesced",
    collective=Collective("reduce_scatter", "inputs", is_coalesced=True),
)
define("c10d_functional::wait_tensor", kind=OpKind.NO_COMPUTE, flags=OpFlag.WAITS)

# FSDP. `all_gather_copy_in` writes and returns this rank's part of a buffer. Its second output is the whole buffer.
define(
    "fsdp::all_gather_copy_in",
    kind=OpKind.EXACT,
    reference=Reference(fsdp.all_gather_copy_in, writes={"all_gather_output"}),
    late_slicing=buffers.copy_in,
    screened_outputs=1,
    sample_inputs=_all_gather_copy_in_samples,
)
define(
    "fsdp::split_with_sizes_copy",
    kind=OpKind.EXACT,
    reference=Reference(fsdp.split_with_sizes_copy, writes={"out"}),
    late_slicing=buffers.split,
    sample_inputs=_split_with_sizes_copy_samples,
)
define(
    "fsdp::chunk_cat",
    kind=OpKind.EXACT,
    reference=Reference(fsdp.chunk_cat, writes={"out"}),
    late_slicing=buffers.chunk_cat,
    sample_inputs=_chunk_cat_samples,
)
