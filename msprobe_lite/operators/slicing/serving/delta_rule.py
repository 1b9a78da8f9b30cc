"""Slices the gated delta rule by head and by column of the values, and its convolution by channel.

The lengths of the sequences are on the device, so a slice has all the tokens.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.bench_functions.serving.delta_rule import chunk_count
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import (
    WHOLE,
    Blocks,
    Computed,
    DerivedAxis,
    Layout,
    SliceContext,
    SlicePlan,
    require,
)
from msprobe_lite.operators.slicing.rules.kv_cache import writers_of


def _named_states(args: BoundArguments, plan: SlicePlan, state: str, indices: str, rest: Layout) -> None:
    """Add to the plan only those states that `indices` names, of which each has the layout `rest`.

    State 0 keeps its place, because padding may name it many times. A state that is named again gets zeros there.
    """
    count, shape = len(args[state]), args[indices].shape

    def named(context: SliceContext) -> Tensor:
        return functional.pad(context.arguments[indices].flatten().long().clamp(0, count - 1), (1, 0))

    def first_places(context: SliceContext) -> Tensor:
        return writers_of(context.indices["state"], context.indices["state"])[0]

    def states(context: SliceContext, whole: Tensor) -> Tensor:
        places = first_places(context)
        is_repeat = places != torch.arange(len(places), device=places.device)
        return context.gather(whole, ("state", *rest)).masked_fill(is_repeat.view(-1, *[1] * len(rest)), 0)

    def renumbered(context: SliceContext, whole: Tensor) -> Tensor:
        places = first_places(context)[1:].view(shape).to(whole.dtype)
        return torch.where(whole < 0, whole, places).masked_fill(whole >= count, len(context.indices["state"]))

    plan.derived["state"] = DerivedAxis(named, (shape.numel() + 1,), count)
    plan.inputs |= {state: Computed(states, ("state", *rest)), indices: Computed(renumbered, tuple(shape))}


def _by_head(args: BoundArguments) -> tuple[SlicePlan, Layout]:
    """Return the plan for tensors of [tokens, heads, width], and the layout of one state."""
    (tokens, key_heads, width), heads = args["key"].shape, args["value"].shape[1]
    require(heads % key_heads == 0)
    group = Blocks("head", heads // key_heads)
    inputs = dict.fromkeys(args.operands(), WHOLE) | dict.fromkeys(("query", "key"), (None, "head"))
    inputs |= dict.fromkeys(("beta", "g", "gk"), (None, group)) | {"value": (None, group, "column")}
    return SlicePlan(inputs, [(tokens, group, "column")], reusable=True), (group, "column", width)


def recurrent(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the steps of decoding. Of the states, a slice holds only those that the call names."""
    require(args["ssm_state_indices"] is not None)
    plan, state = _by_head(args)
    _named_states(args, plan, "state", "ssm_state_indices", state)
    yield plan


def whole_sequences(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the run over whole sequences."""
    require(args["initial_state"] is not None)
    plan, state = _by_head(args)
    plan.inputs["initial_state"] = (len(args["initial_state"]), *state)
    plan.outputs = [*plan.outputs, plan.inputs["initial_state"]]
    yield plan


def by_chunk(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the two kernels that compute the chunks' states and their outputs. Tensors are [batch, heads, ...]."""
    (batch, key_heads, tokens, width), heads = args["k"].shape, args.first("u", "v").shape[1]
    require(heads % key_heads == 0)
    inputs: dict[str, Layout] = {}
    for name, tensor in args.operands().items():
        require(tensor.dim() > 2)
        has_columns = name in ("u", "v", "h", "initial_state")
        inputs[name] = (len(tensor), Blocks("head", tensor.shape[1] // key_heads), *tensor.shape[2:-1])
        inputs[name] += ("column",) * has_columns
    if args["u"] is None:
        yield SlicePlan(inputs, [inputs["v"]])
        return
    group, ends = Blocks("head", heads // key_heads), args["cu_seqlens"]
    states = (batch, group, chunk_count(tokens, ends, args["chunk_size"]), width, "column")
    final = (len(ends) - 1 if ends else batch, group, width, "column") if args["output_final_state"] else None
    yield SlicePlan(inputs, [states, inputs["u"], final])


def convolution(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the convolution. Of the cache, a slice holds only the lines that the call names."""
    state, indices = args.name_of("conv_state", "conv_states"), args.name_of("cache_indices_opt", "cache_indices")
    require(args[indices] is not None and args["pad_slot_id"] <= 0)
    layout = (*args["x"].shape[:-1], "channel")
    inputs = dict.fromkeys(args.operands(), WHOLE) | {"x": layout, "output": layout}
    inputs |= dict.fromkeys(("weight", "bias", "bias_opt"), (..., "channel"))
    plan = SlicePlan(inputs, [layout], reusable=True)
    _named_states(args, plan, state, indices, (args[state].shape[1], "channel"))
    yield plan
