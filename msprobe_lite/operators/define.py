"""Collects the definitions of operators, and rejects a misspelled or repeated one at import."""

from collections.abc import Set
from functools import cache
from pathlib import Path
from typing import Any

from msprobe_lite.operators.schema import DEFINED_WRITES
from msprobe_lite.operators.spec import OpSpec

# The `OpSpec` fields of each definition, by the name that it was given.
DEFINITIONS: dict[str, dict[str, Any]] = {}
# The schemas of the defined operators that neither torch nor torch_npu has.
EXTRA_SCHEMAS: dict[str, str] = {}


def define(name: str, *, schema: str = "", like: str = "", writes: Set[str] = frozenset(), **fields: Any) -> None:
    """Declare what is known about an operator.

    The definition also covers the operator's in-place and foreach forms, which only need to add what differs. Those
    forms do not inherit `reference` and `sample_inputs`, and a foreach form inherits no slicing rule or `operands`.

    Args:
        name: `namespace::name`, or `namespace::name.overload` to add to the definition for one overload.
        schema: What follows the name in the operator's schema. Give it if known_names.txt lacks the operator.
        like: An earlier definition of the same operator in another namespace. Its fields apply unless they are given
            here, except `confirmed`.
        writes: The arguments that it writes although its schema does not say so. Those in the `writes` of its
            reference count already.
        **fields: Fields of `OpSpec`.

    Raises:
        ValueError: There is no such operator, it is already defined, or `like` names no definition.
        TypeError: `OpSpec` has no such field.

    Example:
        define(
            "npu::npu_swiglu",
            flags=OpFlag.ELEMENTWISE,
            reference=Reference(activations.swiglu),
            slicing=along_dim.keep_other_dims,
            sample_inputs=_glu_samples,
        )
    """
    operator, _, overload = name.partition(".")
    overloads = known_overloads().get(operator)
    if not schema and (overloads is None or (overload and overload not in overloads.split())):
        raise ValueError(f"there is no operator {name}; check its spelling, or give its schema=")
    if name in DEFINITIONS:
        raise ValueError(f"{name} is defined twice")
    if unknown := fields.keys() - OpSpec.__dataclass_fields__.keys():
        raise TypeError(f"the definition of {name} has unknown fields: {', '.join(sorted(unknown))}")
    if like:
        if like not in DEFINITIONS:
            raise ValueError(f"{name} is defined like {like}, which must be defined first")
        fields = DEFINITIONS[like] | {"confirmed": ""} | fields
    DEFINITIONS[name] = fields
    # The reference of one overload says nothing about the others, and torch's own schemas are trusted.
    if "reference" in fields and not overload and not name.startswith("aten::"):
        writes = {*writes, *fields["reference"].writes}
    if writes:
        DEFINED_WRITES[operator] = frozenset(writes)
    if schema:
        EXTRA_SCHEMAS[name] = name + schema


def define_each(*names: str, **fields: Any) -> None:
    """Give several operators the same definition."""
    for name in names:
        define(name, **fields)


@cache
def known_overloads() -> dict[str, str]:
    """Return the overloads, separated by spaces, of each operator in a supported release of torch or torch_npu.

    The list is a file, and not read from the installed torch, so that a definition is valid on every release or none.
    """
    lines = (Path(__file__).parent / "definitions" / "known_names.txt").read_text(encoding="utf-8").splitlines()
    return {name: overloads for name, _, overloads in (line.partition(" ") for line in lines[1:])}
