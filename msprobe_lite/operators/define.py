"""Collects the definitions of operators, and rejects a misspelled or repeated one at import."""

from functools import cache
from pathlib import Path
from typing import Any

from msprobe_lite.operators.spec import OpSpec

# The `OpSpec` fields of each definition, by the name that it was given.
DEFINITIONS: dict[str, dict[str, Any]] = {}
# The schemas of the defined operators that neither torch nor torch_npu has.
EXTRA_SCHEMAS: dict[str, str] = {}


def define(name: str, *, schema: str = "", **fields: Any) -> None:
    """Declare what is known about an operator.

    The definition also covers the operator's in-place and foreach forms, which only need to add what differs. Those
    forms do not inherit `reference` and `sample_inputs`, and a foreach form inherits no slicing rule or `operands`.

    Args:
        name: `namespace::name`, or `namespace::name.overload` to add to the definition for one overload.
        schema: What follows the name in the operator's schema. Give it if known_names.txt lacks the operator.
        **fields: Fields of `OpSpec`.

    Raises:
        ValueError: There is no such operator, or it is already defined.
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
    DEFINITIONS[name] = fields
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
