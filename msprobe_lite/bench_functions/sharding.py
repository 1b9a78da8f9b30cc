"""The copies with which FSDP2 packs and unpacks the buffers of its collectives."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from msprobe_lite.bench_functions.registry import bench, only_defaults


@bench("fsdp::all_gather_copy_in", writes="all_gather_output")
def all_gather_copy_in(
    all_gather_inputs: list[Tensor],
    all_gather_output: Tensor,
    inp_split_sizes: list[int],
    all_gather_input_numel: int,
    rank: int,
) -> tuple[Tensor, Tensor]:
    """This rank's shards, end to end, into its part of the buffer."""
    own = all_gather_output.narrow(0, rank * all_gather_input_numel, all_gather_input_numel)
    for place, shard in zip(own.split(inp_split_sizes), all_gather_inputs, strict=True):
        place.copy_(shard)
    return own, all_gather_output


@bench("fsdp::split_with_sizes_copy", writes="out")
def split_with_sizes_copy(
    all_gather_output: Tensor, all_gather_input_split_sizes: list[int], out: list[Tensor], dim: int = 0
) -> None:
    """The gathered buffer, into a tensor for each parameter."""
    for place, part in zip(out, all_gather_output.split(all_gather_input_split_sizes, dim), strict=True):
        place.copy_(part)


@bench("fsdp::chunk_cat", writes="out")
def chunk_cat(tensors: list[Tensor], dim: int, num_chunks: int, out: Tensor) -> None:
    """A row for each rank, with its rows of every gradient; zeros fill a gradient that does not divide evenly."""
    only_defaults(dim=(dim, 0))
    padded = (pad(tensor.reshape(len(tensor), -1), (0, 0, 0, -len(tensor) % num_chunks)) for tensor in tensors)
    out.copy_(torch.cat([tensor.reshape(num_chunks, -1) for tensor in padded], 1))
