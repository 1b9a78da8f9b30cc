"""The parts of an operator's name."""

from functools import cache


def namespace(op: str) -> str:
    return op.partition(".")[0]


def bare_name(op: str) -> str:
    """`aten.add_.Tensor` is `add_`."""
    return op.partition(".")[2].partition(".")[0]


def is_foreach(op: str) -> bool:
    return op.startswith("aten._foreach_")


@cache
def family(op: str) -> str:
    """The name that an operator shares with its in-place and foreach forms: `aten._foreach_add_.List` is `add`.

    Outside aten it keeps the namespace, as in `npu::npu_linear`.
    """
    name = bare_name(op).removeprefix("_foreach_")
    if not name.endswith("__"):
        name = name.removesuffix("_")
    return name if namespace(op) == "aten" else f"{namespace(op)}::{name}"


def families(names: str) -> frozenset[str]:
    return frozenset(names.split())
