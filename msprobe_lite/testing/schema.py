"""Binds an operator's arguments by name.

This repeats `operators.schema` on purpose: the simulator shares no code with the checker.
"""

from typing import Any

Overload = Any  # torch._ops.OpOverload, whose attributes are untyped


def bind_arguments(op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments by their names in the schema, with the defaults that the dispatcher leaves out."""
    schema = op._schema.arguments
    given = {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}
