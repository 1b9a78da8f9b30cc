"""An operator's arguments, by their names in its schema."""

from typing import Any

Overload = Any  # torch._ops.OpOverload, whose attributes are untyped


def by_name(op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """With the defaults, which the dispatcher leaves out."""
    schema = op._schema.arguments
    given = {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}
