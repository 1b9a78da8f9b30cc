"""Presents a call's arguments to a slicing rule: by name, with defaults, and with the facts of its schema."""

from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from msprobe_lite.operators.schema import Arguments, Overload, with_defaults, written_arguments


class SchemaInfo(NamedTuple):
    """The facts of an operator's schema that slicing needs."""

    defaults: Arguments
    # The names of the arguments that the operator writes, `outs` included.
    written: frozenset[str]
    # The names of its `out=` arguments.
    outs: frozenset[str]
    # The number of results that it declares.
    returns: int
    # Whether some result is a new tensor, and not one of the arguments.
    returns_new: bool
    # Whether every result is a single tensor.
    returns_tensors: bool


@cache
def schema_info(op: Overload) -> SchemaInfo:
    """Read the operator's schema, once for each operator."""
    schema, written = op._schema, written_arguments(op)
    # torch_npu writes `Tensor[] out` without declaring it.
    outs = {each.name for each in schema.arguments if each.kwarg_only and (each.name in written or each.name == "out")}
    declares_new = any(not (each.alias_info and each.alias_info.is_write) for each in schema.returns)
    return SchemaInfo(
        defaults=with_defaults(op, {}),
        written=written | outs,
        outs=frozenset(outs),
        returns=len(schema.returns),
        returns_new=declares_new and "out" not in outs,
        returns_tensors=all(str(each.type) == "Tensor" for each in schema.returns),
    )


class BoundArguments(dict[str, Any]):
    """A call's arguments by name, with the schema's defaults.

    A name that the schema does not have gives None, so one rule can serve operators whose schemas differ.

    Attributes:
        schema: The facts of the operator's schema.
        position: The list position or sequence to slice, for a `PerPosition` rule.
    """

    def __init__(self, schema: SchemaInfo, arguments: Arguments, position: int = 0) -> None:
        super().__init__(schema.defaults | arguments)
        self.schema, self.position = schema, position

    def __missing__(self, name: str) -> None:
        return None

    def name_of(self, *names: str) -> str:
        """Return the first of the names whose argument is not None, or else the first name."""
        return next((name for name in names if self[name] is not None), names[0])

    def first(self, *names: str) -> Any:
        """Return the first of these arguments that is not None, or else None."""
        return self[self.name_of(*names)]

    def operands(self) -> dict[str, Tensor]:
        """Return the tensor arguments by name, except `out=` tensors and tensors in lists."""
        outs = self.schema.outs
        return {name: value for name, value in self.items() if isinstance(value, Tensor) and name not in outs}
