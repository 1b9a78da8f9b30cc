"""Words the message for wrong elements: how many there are, and where the worst one is."""

from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.outputs import Output


def unravel_index(flat: int, shape: torch.Size) -> tuple[int, ...]:
    """Return the index of the element at a flat position. Old releases of torch lack `torch.unravel_index`."""
    index = []
    for size in reversed(shape):
        flat, coordinate = divmod(flat, size)
        index.append(coordinate)
    return tuple(reversed(index))


def worst_index(scores: Tensor) -> tuple[int, ...]:
    """Return the index of the highest score, or of the first True in a mask."""
    flat = scores.flatten()
    return unravel_index(int((flat.byte() if flat.dtype == torch.bool else flat).argmax()), scores.shape)


def format_value(value: Any) -> str:
    """Format a number or a tensor of one element, with enough digits to tell any two fp32 values apart."""
    value = value.item() if isinstance(value, Tensor) else value
    return f"{value:.9g}" if isinstance(value, float | complex) else str(value)


def describe_mismatch(
    output: Output,
    wrong: Tensor,
    index: tuple[int, ...],
    got: Tensor,
    expected: Tensor,
    allowed: Tensor | None = None,
    *,
    state: str = "off",
) -> str:
    """Return a message such as "2 of 6 elements are off, worst at [0, 1]: got 3, expected 2, allowed error 0.1".

    Args:
        output: Gives the full tensor's indices, if it is a slice.
        wrong: Marks the elements to count.
        index: The element to show.
        got: The device's values.
        expected: The expected values.
        allowed: The allowed errors. None under an exact rule, where the element shown is the first, not the worst.
        state: What the counted elements are.
    """
    count, total = int(wrong.sum()), wrong.numel()
    values = f"got {format_value(got[index])}, expected {format_value(expected[index])}"
    if allowed is not None and bool(expected[index].isfinite()):
        values += f", allowed error {float(allowed[index]):.2g}"
    position = output.index_map.index(index) if output.index_map else list(index)
    if total == 1:
        return f"at {position}: {values}" if output.index_map and position else values
    which = "at" if count == 1 else "first at" if allowed is None else "worst at"
    elements = "checked elements" if output.index_map else "elements"
    return f"{count:,} of {total:,} {elements} {'is' if count == 1 else 'are'} {state}, {which} {position}: {values}"
