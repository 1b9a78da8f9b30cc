"""Slices sorts and counts of a long input: a window is checked in full, and one value's count over all."""

from collections.abc import Iterator

import torch
from torch import Tensor

from msprobe_lite.bench_functions import partial_results
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.late.blocks import BlockView, count_where, partial_counts
from msprobe_lite.operators.slicing.late.rule import LONG_INPUT, FinishedCall, LateRule, LateSlice, is_real, row_at


def _has_long_rows(args: BoundArguments) -> bool:
    source = args["self"]
    return is_real(source) and source.dim() > 0 and source.shape[args["dim"]] > LONG_INPUT and args["k"] != 0


def _has_long_input(args: BoundArguments) -> bool:
    return is_real(args["self"]) and args["self"].numel() > LONG_INPUT


def _sort_slices(call: FinishedCall) -> Iterator[LateSlice]:
    """Yield a window of the output with the elements that its indices point at, and the rank of one of its values."""
    args, source = call.args, call.args["self"]
    dims = [args["dim"] % source.dim()]
    position = call.start_of(source.numel() // source.shape[dims[0]], 1)
    row, values, indices = (row_at(tensor, dims, position) for tensor in (source, *call.outputs))
    window = call.window_of(len(values))
    inside = indices[window].clamp(0, len(row) - 1)
    # The elements are put back into their first order, so that a repeated index or an unstable order shows.
    chosen, order = inside.sort()
    places = torch.searchsorted(chosen, inside).masked_fill(inside != indices[window], -1)
    length = {} if args["k"] is None else {"k": len(order)}
    yield LateSlice({"self": row.index_select(0, chosen), "dim": 0} | length, [values[window], places])

    is_descending = bool(args.first("descending", "largest"))
    last = values[window].amin() if is_descending else values[window].amax()
    if args["sorted"] is False:
        last = values.amin() if is_descending else values.amax()

    def comes_earlier(tensor: Tensor) -> Tensor:
        return tensor > last if is_descending else tensor < last

    label = "the number of elements before one value of output 0"
    yield LateSlice(partial_counts(row, comes_earlier), [count_where(values, comes_earlier)], [label])


def _unique_slices(call: FinishedCall) -> Iterator[LateSlice]:
    """Yield a window of the input with the values that occur in it, and the count of one value."""
    args, (values, inverse, *counts) = call.args, call.outputs
    window = call.window_of(args["self"].numel())
    elements = args["self"].reshape(-1)[window]
    is_number = elements == elements  # each NaN is a value of its own
    dtype = torch.uint8 if values.dtype == torch.bool else values.dtype  # `isin` takes no booleans
    occurs = torch.isin(values.to(dtype), elements.to(dtype))
    places = None
    if args["return_inverse"] and len(values):
        pointed = inverse.reshape(-1)[window][is_number]
        inside = pointed.clamp(0, len(values) - 1)
        places = (occurs.cumsum(0)[inside] - 1).masked_fill((inside != pointed) | ~occurs[inside], -1)
    yield LateSlice({"self": elements[is_number]}, [values[occurs], places])
    if args["return_counts"] and len(values):
        position = call.start_of(len(values), 1)
        if (value := values[position]) == value:
            label = f"element {position} of output 2"
            yield LateSlice(partial_counts(args["self"], value.eq), [counts[0][position]], [label])


def _bincount_slices(call: FinishedCall) -> Iterator[LateSlice]:
    """Yield the partial results for three bins: the last, any one, and that of one element."""
    source, weights, (counts,) = call.args["self"], call.args["weights"], call.outputs
    taken = int(source[call.start_of(len(source), 1)])
    for chosen in {len(counts) - 1, call.rng.randrange(len(counts)), taken}:
        if weights is None:
            arguments = partial_counts(source, lambda rows, chosen=chosen: rows == chosen)  # type: ignore[misc]
        else:
            arguments = _partial_weights(source, weights, chosen, counts.dtype)
        yield LateSlice(arguments, [counts[chosen : chosen + 1].sum(0)], [f"element {chosen} of output 0"])


def _partial_weights(source: Tensor, weights: Tensor, chosen: int, dtype: torch.dtype) -> dict[str, object]:
    def totals(rows: Tensor, row_weights: Tensor) -> list[Tensor]:
        terms = row_weights.to(dtype).masked_fill(rows != chosen, 0)
        norms = torch.linalg.vector_norm(terms, dim=1).nan_to_num()
        return [terms.sum(1), norms, -norms]

    blocks = BlockView(source, weights)
    return blocks.as_arguments(blocks.reduce(totals))


sort = LateRule(_has_long_rows, _sort_slices, partial_results.total)
unique = LateRule(_has_long_input, _unique_slices, partial_results.total)
bincount = LateRule(_has_long_input, _bincount_slices, partial_results.total, cpu_drift=lambda arguments: 0.5)
