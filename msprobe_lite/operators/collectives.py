"""Torch's collectives, by what they do and where they keep their tensors."""

from typing import NamedTuple

from msprobe_lite.records.origin import Pattern


class Collective(NamedTuple):
    pattern: Pattern
    input: str
    # Empty if it is the result.
    output: str = ""
    # Whether its arguments are lists of collectives that go together. One of them is checked.
    is_batch: bool = False
    # Of a gather or a scatter, the list that only the root has. It is checked as an all-to-all with empty segments.
    roots_list: str = ""


COLLECTIVES = {
    "c10d::allreduce": Collective("all_reduce", "tensors", "tensors", True),
    "c10d::allreduce_coalesced": Collective("all_reduce", "tensors", "tensors", True),
    "c10d::reduce": Collective("reduce", "tensors", "tensors", True),
    "c10d::broadcast": Collective("broadcast", "tensors", "tensors", True),
    "c10d::allgather": Collective("all_gather", "input_tensors", "output_tensors", True),
    "c10d::_allgather_base": Collective("all_gather", "input_tensor", "output_tensor"),
    "c10d::allgather_into_tensor_coalesced": Collective("all_gather", "inputs", "outputs", True),
    "c10d::reduce_scatter": Collective("reduce_scatter", "input_tensors", "output_tensors", True),
    "c10d::_reduce_scatter_base": Collective("reduce_scatter", "input_tensor", "output_tensor"),
    "c10d::reduce_scatter_tensor_coalesced": Collective("reduce_scatter", "inputs", "outputs", True),
    "c10d::alltoall": Collective("all_to_all", "input_tensors", "output_tensors"),
    "c10d::alltoall_base": Collective("all_to_all", "input", "output"),
    "c10d::gather": Collective("all_to_all", "input_tensors", "output_tensors", roots_list="output_tensors"),
    "c10d::scatter": Collective("all_to_all", "input_tensors", "output_tensors", roots_list="input_tensors"),
    "_c10d_functional::all_reduce": Collective("all_reduce", "input"),
    "_c10d_functional::all_reduce_coalesced": Collective("all_reduce", "inputs", is_batch=True),
    "_c10d_functional::broadcast": Collective("broadcast", "input"),
    "_c10d_functional::all_gather_into_tensor": Collective("all_gather", "input"),
    "_c10d_functional::all_gather_into_tensor_out": Collective("all_gather", "input"),
    "_c10d_functional::all_gather_into_tensor_coalesced": Collective("all_gather", "inputs", is_batch=True),
    "_c10d_functional::reduce_scatter_tensor": Collective("reduce_scatter", "input"),
    "_c10d_functional::reduce_scatter_tensor_out": Collective("reduce_scatter", "input"),
    "_c10d_functional::reduce_scatter_tensor_coalesced": Collective("reduce_scatter", "inputs", is_batch=True),
    "_c10d_functional::all_to_all_single": Collective("all_to_all", "input"),
    # The functional collectives of torch 2.1 and 2.2.
    "c10d_functional::all_reduce": Collective("all_reduce", "self"),
    "c10d_functional::all_reduce_coalesced": Collective("all_reduce", "self", is_batch=True),
    "c10d_functional::all_gather_into_tensor": Collective("all_gather", "shard"),
    "c10d_functional::all_gather_into_tensor_coalesced": Collective("all_gather", "input", is_batch=True),
    "c10d_functional::reduce_scatter_tensor": Collective("reduce_scatter", "input"),
    "c10d_functional::reduce_scatter_tensor_coalesced": Collective("reduce_scatter", "inputs", is_batch=True),
}
# The reduction of a share whose torch does not reveal it.
UNKNOWN_REDUCTION = "unknown"
# Those in which a rank has a segment for each member, in its input and in its output.
SENDS_TO_EACH = ("reduce_scatter", "all_to_all")
HEARS_FROM_EACH = ("all_gather", "all_to_all")
