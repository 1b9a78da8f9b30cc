"""Slices the copies into and out of FSDP's flat buffers, by a window of one parameter."""

from collections.abc import Iterator

from torch import Tensor

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.late.rule import LONG_INPUT, FinishedCall, LateRule, LateSlice


def _gathers_long_buffer(args: BoundArguments) -> bool:
    return bool(args["all_gather_input_numel"] > LONG_INPUT)


def _splits_long_buffer(args: BoundArguments) -> bool:
    source = args.first("all_gather_output", "self")
    return bool(args["out"] and source.numel() > LONG_INPUT)


def _joins_long_buffer(args: BoundArguments) -> bool:
    return bool(args["dim"] == 0 and sum(tensor.numel() for tensor in args["tensors"]) > LONG_INPUT)


def _chosen_positions(call: FinishedCall, tensors: list[Tensor]) -> set[int]:
    """Return the last position that has elements, and any other."""
    filled = [position for position, tensor in enumerate(tensors) if tensor.numel()]
    return {filled[-1], call.rng.choice(filled)}


def _copy_in_slices(call: FinishedCall) -> Iterator[LateSlice]:
    args, (_, buffer) = call.args, call.outputs
    shards, sizes = args["all_gather_inputs"], args["inp_split_sizes"]
    for position in _chosen_positions(call, shards):
        window = call.window_of(sizes[position])
        start = args["rank"] * args["all_gather_input_numel"] + sum(sizes[:position])
        copied = buffer[start : start + sizes[position]][window]
        # Older releases make the buffer themselves.
        whole = {"world_size": 1} if args["all_gather_output"] is None else {"all_gather_output": copied}
        lengths = {"inp_split_sizes": [len(copied)], "all_gather_input_numel": len(copied), "rank": 0}
        yield LateSlice({"all_gather_inputs": [shards[position].reshape(-1)[window]]} | lengths | whole, [copied, None])


def _split_slices(call: FinishedCall) -> Iterator[LateSlice]:
    args = call.args
    source, sizes = (
        args.name_of("all_gather_output", "self"),
        args.name_of("all_gather_input_split_sizes", "split_sizes"),
    )
    parts, dim = args[source].split(args[sizes], args["dim"]), args["dim"]
    for position in _chosen_positions(call, args["out"]):
        window = call.window_of(args[sizes][position])
        start, length = window.start, window.stop - window.start
        part, copied = (each.narrow(dim, start, length) for each in (parts[position], args["out"][position]))
        row = (slice(first := call.start_of(len(part), 1), first + 1),) if dim % part.dim() else ()
        yield LateSlice({source: part[row], sizes: [length], "out": [copied[row]]}, [None])


def _chunk_cat_slices(call: FinishedCall) -> Iterator[LateSlice]:
    """Yield a window of one rank's chunk of a gradient, as a call with one chunk. The padding is left out."""
    args, buffer = call.args, call.args["out"] if call.outputs[0] is None else call.outputs[0]
    tensors, chunks = args["tensors"], args["num_chunks"]
    widths = [-(-len(tensor) // chunks) * tensor.shape[1:].numel() for tensor in tensors]
    for position in _chosen_positions(call, tensors):
        rank = call.start_of(-(-tensors[position].numel() // widths[position]), 1)
        rows = -(-len(tensors[position]) // chunks)
        chunk = tensors[position][rank * rows : (rank + 1) * rows].reshape(-1)
        window = call.window_of(len(chunk))
        copied = buffer.view(chunks, -1)[rank : rank + 1, sum(widths[:position]) :][:, window]
        out = {} if args["out"] is None else {"out": copied}
        yield LateSlice(
            {"tensors": [chunk[window]], "num_chunks": 1} | out, [None if call.outputs[0] is None else copied]
        )


copy_in = LateRule(_gathers_long_buffer, _copy_in_slices, overwrites=frozenset({"all_gather_output"}))
split = LateRule(_splits_long_buffer, _split_slices)
chunk_cat = LateRule(_joins_long_buffer, _chunk_cat_slices)
