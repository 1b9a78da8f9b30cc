"""The copies with which FSDP2 packs and unpacks the buffers of its collectives."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from msprobe_lite.bench_functions.registry import Partly, bench, only_defaults


@bench("fsdp::all_gather_copy_in", writes="all_gather_output")
def all_gather_copy_in(
    all_gather_inputs: list[Tensor],
    inp_split_sizes: list[int],
    all_gather_input_numel: int,
    rank: int,
    all_gather_output: Tensor | None = None,
    world_size: int = 1,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    group_name: str = "",
    allocate_memory_from_process_group: bool = False,
) -> tuple[Tensor, Tensor | Partly]:
    """This rank's shards, end to end, into its part of the buffer."""
    buffer, start = all_gather_output, rank * all_gather_input_numel
    if buffer is None:  # torch 2.8 and older allocate it here, and leave the other ranks' parts uninitialised
        buffer = all_gather_inputs[0].new_zeros(world_size * all_gather_input_numel, dtype=dtype)
    own = buffer.narrow(0, start, all_gather_input_numel)
    for place, shard in zip(own.split(inp_split_sizes), all_gather_inputs, strict=True):
        place.copy_(shard)
    if all_gather_output is not None:
        return own, buffer
    free = torch.ones_like(buffer, dtype=torch.bool)
    free[start : start + all_gather_input_numel] = False
    return own, Partly(buffer, free=free)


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
