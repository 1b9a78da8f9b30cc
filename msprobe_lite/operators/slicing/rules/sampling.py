"""Slices the operators that prepare logits for sampling."""

from collections.abc import Iterator

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import SlicePlan


def by_request(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by row of the logits. Every other operand has one value for each row."""
    yield SlicePlan(dict.fromkeys(args.operands(), ("row",)), [("row", args["logits"].shape[1])])
