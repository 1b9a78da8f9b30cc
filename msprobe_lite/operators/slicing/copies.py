"""Operators that join, pad and repeat: by the dimensions that they leave alone."""

from collections.abc import Iterator
from itertools import takewhile

from msprobe_lite.operators.slicing.layouts import WHOLE, Blocks, Plan, last_of, numbered, require, sized
from msprobe_lite.operators.slicing.registry import Given, rule
from msprobe_lite.operators.slicing.rows import listed, with_length


@rule("cat concat concatenate")
def cat(given: Given) -> Iterator[Plan]:
    # An empty vector may stand among tensors of any shape.
    parts = [part for part in given["tensors"] if part.shape != (0,)]
    (dim,) = listed(given["dim"])
    layout = with_length(numbered(parts[0].shape), dim, sum(part.shape[dim] for part in parts))
    inputs = [WHOLE if part.shape == (0,) else layout for part in given["tensors"]]
    yield Plan({"tensors": inputs}, [layout], row=layout[-1])


@rule("stack")
def stack(given: Given) -> Iterator[Plan]:
    layout = numbered(given["tensors"][0].shape)
    dim = given["dim"] % (len(layout) + 1)
    yield Plan({"tensors": layout}, [(*layout[:dim], len(given["tensors"]), *layout[dim:])], row=last_of(layout))


@rule("constant_pad_nd")
def pad(given: Given) -> Iterator[Plan]:
    shape, widths = given["self"].shape, given["pad"]
    layout = numbered(shape)
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=False), 1):
        if before or after:
            layout = with_length(layout, -back, shape[-back] + before + after)
    yield Plan({"self": layout}, [layout], row=last_of(layout))


@rule("slice_backward")
def slice_backward(given: Given) -> Iterator[Plan]:
    sizes, dim = given["input_sizes"], given["dim"]
    layout, shape = numbered(sizes, [dim]), given["grad_output"].shape
    require(with_length(tuple(shape), dim, sizes[dim]) == tuple(sizes))
    yield Plan({"grad_output": layout}, [layout], {"input_sizes": sized(layout)}, row=layout[-1])


@rule("select_backward select_scatter")
def select_backward(given: Given) -> Iterator[Plan]:
    sizes = tuple(given["input_sizes"] or given["self"].shape)
    name, dim = given.name_of("grad_output", "src"), given["dim"] % len(sizes)
    require(given[name].shape == sizes[:dim] + sizes[dim + 1 :])
    layout = numbered(sizes, [dim])
    plain = {"input_sizes": sized(layout)} if given["input_sizes"] else {}
    yield Plan({"self": layout, name: layout[:dim] + layout[dim + 1 :]}, [layout], plain, row=layout[-1])


@rule("tril triu")
def triangle(given: Given) -> Iterator[Plan]:
    layout = numbered(given["self"].shape, [-2, -1])
    yield Plan({"self": layout}, [layout])


@rule("repeat")
def repeat(given: Given) -> Iterator[Plan]:
    shape, repeats = given["self"].shape, given["repeats"]
    added = len(repeats) - len(shape)
    require(added >= 0)
    entries = zip(numbered(shape), shape, repeats[added:], strict=True)
    layout = tuple(axis if times == 1 else size * times for axis, size, times in entries)
    yield Plan({"self": layout}, [(*repeats[:added], *layout)], row=last_of(layout))


@rule("repeat_interleave")
def repeat_interleave(given: Given) -> Iterator[Plan]:
    require(isinstance(given["repeats"], int) and given["repeats"] > 0 and given["dim"] is not None)
    layout = numbered(given["self"].shape)
    output = list(layout)
    output[given["dim"]] = Blocks(layout[given["dim"]], given["repeats"])
    yield Plan({"self": layout}, [tuple(output)], {"output_size": None}, row=layout[-1])


@rule("reshape")
def reshape(given: Given) -> Iterator[Plan]:
    """By the leading dimensions that both shapes have."""
    source, shape = given["self"], given["shape"]
    kept = sum(1 for _ in takewhile(lambda sizes: sizes[0] == sizes[1], zip(source.shape, shape, strict=False)))
    require(kept)
    layout = numbered(shape[:kept])
    output = (*layout, source.shape[kept:].numel())
    yield Plan({"self": layout}, [output], {"shape": sized((*layout, *shape[kept:]))})
