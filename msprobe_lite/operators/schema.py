"""Reads an operator's schema, and binds a call's arguments by it."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch

from msprobe_lite.operators.names import namespace

Overload = Any  # torch._ops.OpOverload, whose attributes are untyped
# A call's arguments, by their names in the schema.
Arguments = dict[str, Any]

# Workspaces that a backward call is given, and may overwrite.
SCRATCH_ARGUMENTS = ("reserve", "reserveSpace", "workspace")
# The arguments that each operator writes according to its definition, by `namespace::name`. `define` fills it.
DEFINED_WRITES: dict[str, frozenset[str]] = {}


def resolve_overload(op: str) -> Overload | None:
    """Return the operator with that name, as in `Call.op`, or None if this process does not have it."""
    try:
        space, name, overload = op.split(".")
        found = getattr(getattr(getattr(torch.ops, space), name), overload)
    except (AttributeError, ValueError, RuntimeError):
        return None
    return found if isinstance(found, torch._ops.OpOverload) else None


@lru_cache(maxsize=4096)
def find_overload(op: str) -> Overload | None:
    """Return the operator with that name if it is in aten. The checking host replays no others."""
    return resolve_overload(op) if namespace(op) == "aten" else None


@cache
def written_arguments(op: Overload) -> frozenset[str]:
    """Return the names of the arguments that the operator writes, according to its schema or its definition."""
    defined = DEFINED_WRITES.get(op._schema.name, ())
    return frozenset(
        each.name
        for each in op._schema.arguments
        if each.name in defined or (each.alias_info and each.alias_info.is_write)
    )


def with_defaults(op: Overload, arguments: Arguments) -> Arguments:
    """Return the arguments together with the schema's defaults for those that were left out."""
    return _defaults(op) | arguments


@cache
def _defaults(op: Overload) -> Arguments:
    return {argument.name: argument.default_value for argument in op._schema.arguments if _has_default(argument)}


def _has_default(argument: Any) -> bool:
    # A schema gives the default of an enum as a bare int, which the operator would not take back.
    return bool(argument.has_default_value()) and argument.name not in ("dtype", "layout", "memory_format")


def call_by_name(op: Overload, arguments: Arguments) -> Any:
    """Run the operator with arguments that are given by name."""
    args, kwargs = to_args_kwargs(op, arguments)
    return op(*args, **kwargs)


@cache
def argument_names(op: Overload) -> tuple[str, ...]:
    """Return the names of the operator's arguments, in order."""
    return tuple(argument.name for argument in op._schema.arguments)


def bind_to_names(names: Sequence[str], args: Sequence[Any], kwargs: Arguments) -> Arguments:
    """Return a call's arguments by name, given the names of its parameters. Defaults are not added."""
    return dict(zip(names, args, strict=False)) | kwargs


def bind_arguments(op: Overload, args: Sequence[Any], kwargs: Arguments) -> Arguments:
    """Return an operator call's arguments by their names in the schema."""
    return bind_to_names(argument_names(op), args, kwargs)


def to_args_kwargs(op: Overload, arguments: Arguments) -> tuple[tuple[Any, ...], Arguments]:
    """Split named arguments into positional ones and keywords.

    They are positional up to the first one that is left out, because an old torch cannot take `self` as a keyword.
    """
    positional = []
    for argument in op._schema.arguments:
        if argument.kwarg_only or argument.name not in arguments:
            break
        positional.append(argument.name)
    keywords = {name: value for name, value in arguments.items() if name not in positional}
    return tuple(arguments[name] for name in positional), keywords
