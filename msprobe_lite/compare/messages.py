"""Says how many elements are wrong, and where the worst one is."""

from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.outputs import Output


def index_of(flat: int, shape: torch.Size) -> tuple[int, ...]:
    index = []
    for size in reversed(shape):
        flat, coordinate = divmod(flat, size)
        index.append(coordinate)
    return tuple(reversed(index))


def worst_index(badness: Tensor) -> tuple[int, ...]:
    flat = badness.flatten()
    return index_of(int((flat.byte() if flat.dtype == torch.bool else flat).argmax()), badness.shape)


def show(value: Any) -> str:
    value = value.item() if isinstance(value, Tensor) else value
    return f"{value:.9g}" if isinstance(value, float | complex) else str(value)


def describe(
    output: Output, wrong: Tensor, index: tuple[int, ...], got: Tensor, expected: Tensor, allowed: Tensor | None = None
) -> str:
    count, total = int(wrong.sum()), wrong.numel()
    values = f"got {show(got[index])}, expected {show(expected[index])}"
    if allowed is not None and bool(expected[index].isfinite()):
        values += f", allowed error {float(allowed[index]):.2g}"
    place = output.source.index(index) if output.source else list(index)
    if total == 1:
        return f"at {place}: {values}" if output.source and place else values
    which = "at" if count == 1 else "first at" if allowed is None else "worst at"
    elements = "checked elements" if output.source else "elements"
    return f"{count:,} of {total:,} {elements} {'is' if count == 1 else 'are'} off, {which} {place}: {values}"
