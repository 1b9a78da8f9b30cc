"""Slices operators that read or write by index. The slice of a lookup holds only the rows that its indices name."""

from collections.abc import Iterator
from functools import partial, reduce

import torch
from torch import Tensor

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import (
    WHOLE,
    Computed,
    DerivedAxis,
    Layout,
    SliceContext,
    SlicePlan,
    axis_per_dim,
    last_axis,
    require,
    sliced_length,
    with_entry,
)

_NO_PADDING = -1
# The `mode` in which an embedding bag takes the maximum.
_MAX_MODE = 2
# Most rows of a table's gradient are zero, and a row costs little beside the tokens, so a slice takes this many.
_TABLE_ROWS = 1024


def _indexed_entries(name: str, tokens: Layout, length: int) -> dict[str, DerivedAxis]:
    """Return the axis "entry": the rows of the table that the chosen tokens of the argument `name` select."""

    def entries(context: SliceContext) -> Tensor:
        return context.gather(context.arguments[name], tokens).flatten().long().clamp(0, length - 1)

    return {"entry": DerivedAxis(entries, tokens, length)}


def _renumbered_index(tokens: Layout) -> Computed:
    """Replace the index by 0, 1, 2 and so on, because the sliced table has one row for each token."""

    def numbers(context: SliceContext, index: Tensor) -> Tensor:
        return torch.arange(context.size("entry"), dtype=index.dtype, device=index.device).view(context.sizes(tokens))

    return Computed(numbers, tokens, traceable=True)


def embedding(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by token and column."""
    weight, shape = args["weight"], args["indices"].shape
    require(weight.dim() == 2)
    tokens = axis_per_dim(shape)
    yield SlicePlan(
        {"weight": ("entry", "column"), "indices": _renumbered_index(tokens)},
        [(*tokens, "column")],
        {"padding_idx": _NO_PADDING},
        axes=dict(zip(tokens, shape, strict=True)),
        derived=_indexed_entries("indices", tokens, len(weight)),
        prefer_whole="column",
    )


def index_select(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice every dimension of the output."""
    source, index = args["self"], args["index"]
    require(source.dim() and index.dim() == 1 and isinstance(args["dim"], int))
    output, dim = axis_per_dim(source.shape), args["dim"] % source.dim()
    tokens = (output[dim],)
    yield SlicePlan(
        {"self": with_entry(output, dim, "entry"), "index": _renumbered_index(tokens)},
        [output],
        axes={output[dim]: len(index)},
        derived=_indexed_entries("index", tokens, source.shape[dim]),
        prefer_whole=output[-1],
    )


def embedding_backward(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by row and column of the table. Every token is kept, since any of them may add to a chosen row."""
    tokens, rows, padding = tuple(args["indices"].shape), args["num_weights"], args["padding_idx"]
    layout = (*tokens, "column")
    require(args["grad_output"].shape[:-1] == tokens)
    if args["scale_grad_by_freq"]:
        yield SlicePlan({"grad_output": layout, "indices": WHOLE}, [(rows, "column")])
        return

    def sliced_rows(context: SliceContext) -> tuple[Tensor, Tensor]:
        """Return a row of the slice for each token, and whether it is the row that the token selects."""
        selected = context.arguments["indices"]
        places, is_chosen = _places_in_slice(context, "row", selected)
        return places, is_chosen & (selected != padding)

    def gradients(context: SliceContext, grad: Tensor) -> Tensor:
        """Zero the gradients of the tokens whose rows are not in the slice."""
        return context.gather(grad, layout).masked_fill(~sliced_rows(context)[1].unsqueeze(-1), 0)

    inputs = {
        "grad_output": Computed(gradients, layout, traceable=True, relation="slice"),
        "indices": Computed(lambda context, index: sliced_rows(context)[0].to(index.dtype), tokens, traceable=True),
    }
    overrides = {"num_weights": sliced_length("row"), "padding_idx": _NO_PADDING}
    axes = {"row": rows, "column": args["grad_output"].shape[-1]}
    yield SlicePlan(inputs, [("row", "column")], overrides, axes=axes, counts={"row": _TABLE_ROWS})


def _places_in_slice(context: SliceContext, axis: str, index: Tensor) -> tuple[Tensor, Tensor]:
    """Return for each index a place among those that the slice takes of an axis, and whether it has that index."""
    chosen, order = context.index(axis, index.device).sort()
    nearest = torch.searchsorted(chosen, index.long().contiguous()).clamp(max=len(chosen) - 1)
    return order[nearest], chosen[nearest] == index


def embedding_bag(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by column. The table has a row for padding, and then one for each index, in the order of their values."""
    weight, count, padding = args["weight"], args["indices"].numel(), args["padding_idx"]
    require(weight.dim() == 2 and args["indices"].dim() == 1 and count)

    def entries(context: SliceContext) -> Tensor:
        rows = context.arguments["indices"].long().clamp(0, len(weight) - 1).sort().values
        return torch.cat([rows[:1], rows])

    def renumbered(context: SliceContext, rows: Tensor) -> Tensor:
        """Return the first row of the slice that holds each row of the table, or 0 if none does."""
        held = context.indices["entry"][1:]
        places = torch.searchsorted(held, rows.long().contiguous()).clamp(max=count - 1)
        return (places + 1).masked_fill((held[places] != rows) | (rows == padding), 0).to(rows.dtype)

    output = (len(args["offsets"]) - args["include_last_offset"], "column")
    largest = Computed(lambda context, rows: renumbered(context, context.gather(rows, output)), output)
    inputs = {"weight": ("entry", "column"), "indices": Computed(renumbered, (count,), traceable=True)}
    yield SlicePlan(
        inputs | dict.fromkeys(("offsets", "per_sample_weights"), WHOLE),
        [output, None, None, largest if args["mode"] == _MAX_MODE else None],
        {"padding_idx": 0},
        derived={"entry": DerivedAxis(entries, (count + 1,), len(weight))},
    )


def embedding_bag_backward(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the table's dense gradient by column."""
    require(not args["sparse"] and args["grad"].dim() == 2)
    by_column = ("grad", "maximum_indices") if args["mode"] == _MAX_MODE else ("grad",)
    inputs = dict.fromkeys(args.operands(), WHOLE) | dict.fromkeys(by_column, (None, "column"))
    yield SlicePlan(inputs, [(args["num_weights"], "column")])


def _shared_axes(args: BoundArguments, shape: torch.Size) -> Layout:
    """Return a layout that slices the dimensions, other than `dim`, in which all operands have the same length."""
    shapes = [operand.shape for operand in args.operands().values()]
    require(isinstance(args["dim"], int) and {len(each) for each in shapes} == {len(shape)})
    uneven = [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    return axis_per_dim(shape, [*uneven, args["dim"]])


def gather(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the index along `dim`, and both operands along the other dimensions that they share."""
    shared = _shared_axes(args, args["index"].shape)
    output = with_entry(shared, args["dim"], "pick")
    yield SlicePlan({"self": shared, "index": output}, [output], prefer_whole=output[-1])


def scatter(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the dimensions other than `dim` that all operands share."""
    layout = _shared_axes(args, args["self"].shape)
    yield SlicePlan(dict.fromkeys(args.operands(), layout), [layout], prefer_whole=last_axis(layout))


def index_update(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice `index_add` and its like by every dimension except the indexed one."""
    target, source = args["self"], args["source"]
    require(isinstance(args["dim"], int) and (source is None or source.dim() == target.dim()))
    layout = axis_per_dim(target.shape, [args["dim"]])
    yield SlicePlan({"self": layout, "source": layout, "index": WHOLE}, [layout], prefer_whole=last_axis(layout))


def _by_mask(args: BoundArguments, mask: Tensor) -> SlicePlan:
    """Slice the dimensions after a mask's. If one value is written, slice the mask's too."""
    shape, values = args["self"].shape, args["values"]
    if values is not None and values.numel() == 1:
        layout = axis_per_dim(shape)
        return SlicePlan({"self": layout, "indices": layout[: mask.dim()]}, [layout], prefer_whole=last_axis(layout))
    layout = axis_per_dim(shape, range(mask.dim()))
    rest = layout[mask.dim() :]
    inputs = {"self": layout, "indices": WHOLE, "values": (..., *rest)}
    return SlicePlan(inputs, [(mask.numel(), *rest) if values is None else layout])


def _accumulated_elements(args: BoundArguments) -> SlicePlan:
    """Slice every dimension of a tensor to whose single elements values are added. The other values become zeros."""
    shape, layout = args["self"].shape, axis_per_dim(args["self"].shape)
    selected = tuple(torch.broadcast_shapes(*(index.shape for index in args["indices"])))

    def placed(context: SliceContext, index: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        return _places_in_slice(context, layout[dim], index % shape[dim])

    def places(context: SliceContext, index: Tensor, dim: int) -> Tensor:
        return placed(context, index, dim)[0].to(index.dtype)

    def kept_values(context: SliceContext, values: Tensor) -> Tensor:
        inside = [placed(context, index, dim)[1] for dim, index in enumerate(context.arguments["indices"])]
        is_kept = reduce(torch.logical_and, inside)
        return torch.where(is_kept, values, values.new_zeros(()))

    indices = [Computed(partial(places, dim=dim), selected) for dim in range(len(shape))]
    inputs = {"self": layout, "indices": indices, "values": Computed(kept_values, selected)}
    return SlicePlan(inputs, [layout], prefer_whole=layout[-1])


def advanced_indexing(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice `index` and `index_put` by the dimensions after the indexed ones."""
    shape, entries = args["self"].shape, args["indices"]
    indices = [index for index in entries if index is not None]
    if len(entries) == len(indices) == 1 and indices[0].dtype == torch.bool:
        yield _by_mask(args, indices[0])
        return
    require(indices and all(index.dtype in (torch.int32, torch.int64) for index in indices))
    if args["accumulate"] and len(indices) == len(shape):
        yield _accumulated_elements(args)
        return
    layout = axis_per_dim(shape, range(len(entries)))
    rest = layout[len(entries) :]
    skipped = tuple(size for size, index in zip(shape, entries, strict=False) if index is None)
    # torch may order the leading dimensions differently. That does not matter, because none of them is sliced.
    selected = (*skipped, *max((index.shape for index in indices), key=len), *rest)
    inputs = {"self": layout, "indices": WHOLE, "values": (..., *rest)}
    yield SlicePlan(inputs, [selected if args["values"] is None else layout])
