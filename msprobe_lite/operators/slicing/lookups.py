"""Operators that read or write by index. A read takes along only the rows that it names."""

from collections.abc import Iterator

import torch
from torch import Tensor

from msprobe_lite.operators.slicing.layouts import (
    WHOLE,
    Derived,
    Layout,
    Made,
    Piece,
    Plan,
    counted,
    last_of,
    numbered,
    require,
)
from msprobe_lite.operators.slicing.registry import Given, rule

_NO_PADDING = -1


def _entries(name: str, tokens: Layout, length: int) -> dict[str, Derived]:
    def named(piece: Piece) -> Tensor:
        return piece.take(piece.arguments[name], tokens).flatten().long().clamp(0, length - 1)

    return {"entry": Derived(named, tokens, length)}


def _in_order(tokens: Layout) -> Made:
    def numbers(piece: Piece, index: Tensor) -> Tensor:
        return torch.arange(piece.size("entry"), dtype=index.dtype, device=index.device).view(piece.sizes(tokens))

    return Made(numbers, tokens, traceable=True)


@rule("embedding")
def embedding(given: Given) -> Iterator[Plan]:
    weight, shape = given["weight"], given["indices"].shape
    require(weight.dim() == 2)
    tokens = numbered(shape)
    yield Plan(
        {"weight": ("entry", "column"), "indices": _in_order(tokens)},
        [(*tokens, "column")],
        {"padding_idx": _NO_PADDING},
        axes=dict(zip(tokens, shape, strict=True)),
        derived=_entries("indices", tokens, len(weight)),
        row="column",
    )


@rule("index_select")
def index_select(given: Given) -> Iterator[Plan]:
    source, index = given["self"], given["index"]
    require(source.dim() and index.dim() == 1 and isinstance(given["dim"], int))
    output, dim = numbered(source.shape), given["dim"] % source.dim()
    tokens = (output[dim],)
    yield Plan(
        {"self": (*output[:dim], "entry", *output[dim + 1 :]), "index": _in_order(tokens)},
        [output],
        axes={output[dim]: len(index)},
        derived=_entries("index", tokens, source.shape[dim]),
        row=output[-1],
    )


@rule("embedding_dense_backward")
def embedding_backward(given: Given) -> Iterator[Plan]:
    tokens, rows, padding = tuple(given["indices"].shape), given["num_weights"], given["padding_idx"]
    layout = (*tokens, "column")
    require(given["grad_output"].shape[:-1] == tokens)
    if given["scale_grad_by_freq"]:
        yield Plan({"grad_output": layout, "indices": WHOLE}, [(rows, "column")])
        return

    def places(piece: Piece) -> tuple[Tensor, Tensor]:
        """For each token, a row of the piece, and whether that is the row that it names."""
        named = piece.arguments["indices"].long().contiguous()
        chosen, order = piece.index("row", named.device).sort()
        nearest = torch.searchsorted(chosen, named).clamp(max=len(chosen) - 1)
        return order[nearest], (chosen[nearest] == named) & (named != padding)

    def gradients(piece: Piece, grad: Tensor) -> Tensor:
        """The other tokens add zeros."""
        return piece.take(grad, layout).masked_fill(~places(piece)[1].unsqueeze(-1), 0)

    inputs = {
        "grad_output": Made(gradients, layout, traceable=True, relation="slice"),
        "indices": Made(lambda piece, index: places(piece)[0].to(index.dtype), tokens, traceable=True),
    }
    plain = {"num_weights": counted("row"), "padding_idx": _NO_PADDING}
    yield Plan(inputs, [("row", "column")], plain, axes={"row": rows, "column": given["grad_output"].shape[-1]})


def _shared_axes(given: Given, shape: torch.Size) -> Layout:
    """An index may be shorter than its tensor in any dimension. Such a dimension stays whole."""
    shapes = [operand.shape for operand in given.operands().values()]
    require(isinstance(given["dim"], int) and {len(each) for each in shapes} == {len(shape)})
    uneven = [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    return numbered(shape, [*uneven, given["dim"]])


@rule("gather")
def gather(given: Given) -> Iterator[Plan]:
    shared, dim = _shared_axes(given, given["index"].shape), given["dim"]
    output = list(shared)
    output[dim] = "pick"
    yield Plan({"self": shared, "index": tuple(output)}, [tuple(output)], row=output[-1])


@rule("scatter scatter_add scatter_reduce")
def scatter(given: Given) -> Iterator[Plan]:
    layout = _shared_axes(given, given["self"].shape)
    yield Plan(dict.fromkeys(given.operands(), layout), [layout], row=last_of(layout))


@rule("index_add index_copy index_fill index_reduce")
def along_an_index(given: Given) -> Iterator[Plan]:
    target, source = given["self"], given["source"]
    require(isinstance(given["dim"], int) and (source is None or source.dim() == target.dim()))
    layout = numbered(target.shape, [given["dim"]])
    yield Plan({"self": layout, "source": layout, "index": WHOLE}, [layout], row=last_of(layout))


@rule("index _unsafe_index index_put _unsafe_index_put _index_put_impl")
def advanced(given: Given) -> Iterator[Plan]:
    """By the dimensions after the indexed ones."""
    shape, entries = given["self"].shape, given["indices"]
    indices = [index for index in entries if index is not None]
    require(indices and all(index.dtype in (torch.int32, torch.int64) for index in indices))
    layout = numbered(shape, range(len(entries)))
    rest = layout[len(entries) :]
    skipped = tuple(size for size, index in zip(shape, entries, strict=False) if index is None)
    # Their order may differ from this, but none of them is cut.
    picked = (*skipped, *max((index.shape for index in indices), key=len), *rest)
    inputs = {"self": layout, "indices": WHOLE, "values": (..., *rest)}
    yield Plan(inputs, [picked if given["values"] is None else layout])
