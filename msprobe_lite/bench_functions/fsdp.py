"""Packs and unpacks the buffers of FSDP2's collectives."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from msprobe_lite.bench_functions.results import PartialOutput, require_defaults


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
) -> tuple[Tensor, Tensor | PartialOutput]:
    """Copy this rank's shards, one after another, into its part of the buffer."""
    buffer, start = all_gather_output, rank * all_gather_input_numel
    if buffer is None:  # torch 2.8 and older allocate it here, and leave the other ranks' parts uninitialised
        buffer = all_gather_inputs[0].new_zeros(world_size * all_gather_input_numel, dtype=dtype)
    local = buffer.narrow(0, start, all_gather_input_numel)
    for destination, shard in zip(local.split(inp_split_sizes), all_gather_inputs, strict=True):
        destination.copy_(shard)
    if all_gather_output is not None:
        return local, buffer
    ignored = torch.ones_like(buffer, dtype=torch.bool)
    ignored[start : start + all_gather_input_numel] = False
    return local, PartialOutput(buffer, ignored=ignored)


def split_with_sizes_copy(
    all_gather_output: Tensor, all_gather_input_split_sizes: list[int], out: list[Tensor], dim: int = 0
) -> None:
    """Split the gathered buffer into one tensor for each parameter."""
    for destination, part in zip(out, all_gather_output.split(all_gather_input_split_sizes, dim), strict=True):
        destination.copy_(part)


def chunk_cat(tensors: list[Tensor], dim: int, num_chunks: int, out: Tensor) -> None:
    """Build one row for each rank from its chunk of every gradient. Zeros pad a gradient that does not divide."""
    require_defaults(dim=(dim, 0))
    padded = (pad(tensor.reshape(len(tensor), -1), (0, 0, 0, -len(tensor) % num_chunks)) for tensor in tensors)
    out.copy_(torch.cat([tensor.reshape(num_chunks, -1) for tensor in padded], 1))
