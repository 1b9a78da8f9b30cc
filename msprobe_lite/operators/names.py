"""Takes operators' names apart.

A call names its operator as torch prints it, `aten.add_.Tensor`. A definition names it as a schema does, `aten::add_`.
"""


def namespace(op: str) -> str:
    """Return `aten` for `aten.add_.Tensor`."""
    return op.partition(".")[0]


def bare_name(op: str) -> str:
    """Return `add_` for `aten.add_.Tensor`."""
    return op.partition(".")[2].partition(".")[0]


def qualified_name(op: str) -> str:
    """Return `aten::add_` for `aten.add_.Tensor`."""
    return f"{namespace(op)}::{bare_name(op)}"


def overload_name(op: str) -> str:
    """Return `aten::add_.Tensor` for `aten.add_.Tensor`."""
    return op.replace(".", "::", 1)


def dotted_name(name: str) -> str:
    """Return `aten.mm.dtype` for `aten::mm.dtype`, and `aten.mm.default` for `aten::mm`."""
    return name.replace("::", ".") + ("" if "." in name else ".default")


def family_name(op: str) -> str:
    """Return the name that an operator shares with its in-place and foreach forms: `aten::add` for `_foreach_add_`."""
    name = bare_name(op).removeprefix("_foreach_")
    return f"{namespace(op)}::{name if name.endswith('__') else name.removesuffix('_')}"


def is_foreach(op: str) -> bool:
    """Return whether it is the form of an aten operator that takes lists of tensors."""
    return op.startswith("aten._foreach_")
