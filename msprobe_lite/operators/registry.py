"""Finds the spec of an operator."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

from msprobe_lite.operators import definitions  # noqa: F401 (importing it fills DEFINITIONS)
from msprobe_lite.operators.define import DEFINITIONS
from msprobe_lite.operators.error_model import WORKING_ROUNDINGS, ErrorModel
from msprobe_lite.operators.inference import with_inferred_fields
from msprobe_lite.operators.names import dotted_name, family_name, is_foreach, overload_name, qualified_name
from msprobe_lite.operators.reduction_length import MAX_SEQUENTIAL_TERMS
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.schema import Overload, find_overload
from msprobe_lite.operators.slicing.late.rule import PARTIAL_RESULTS
from msprobe_lite.operators.spec import OpKind, OpSpec
from msprobe_lite.records.call import Call

# The `OpSpec` fields that `bench` has set, by the name that it was given.
USER_DEFINITIONS: dict[str, dict[str, Any]] = {}


# The cache is bounded because clients choose the names.
@lru_cache(maxsize=4096)
def lookup(op: Overload | str) -> OpSpec:
    """Return the spec of an operator. One that nobody has defined gets what its schema says, and the defaults.

    Args:
        op: A `torch._ops.OpOverload`, or its name as in `Call.op`. By name, only the schemas of aten are read, since
            the checking host has no others.

    Example:
        >>> lookup(torch.ops.aten._foreach_add_.List).name
        'aten::add'
        >>> lookup("npu.npu_swiglu.default").is_elementwise
        True
    """
    name = str(op)
    spec = _inherited_spec(name)
    for key in (qualified_name(name), overload_name(name)):
        for table in (DEFINITIONS, USER_DEFINITIONS):
            if fields := table.get(key):
                spec = replace(spec, **fields | {"flags": spec.flags | fields.get("flags", spec.flags)})
    return with_inferred_fields(spec, name, find_overload(op) if isinstance(op, str) else op)


def spec_for(call: Call) -> OpSpec:
    """Return the spec by which to check a call: its operator's, unless it is a slice of partial results.

    The reference then combines those, and the bound allows for the length of the sum that the device has made.
    """
    spec = lookup(call.op)
    if PARTIAL_RESULTS not in call.arguments or (rule := spec.late_slicing) is None or rule.combine is None:
        return spec
    terms = call.arguments["terms"]
    drift = terms * rule.cpu_drift(call.arguments) if call.device.type == "cpu" else 0
    roundings = WORKING_ROUNDINGS + int(2 * math.sqrt(min(terms, MAX_SEQUENTIAL_TERMS)) + drift)
    kind = OpKind.EXACT if spec.ties else spec.kind
    return OpSpec(name=spec.name, kind=kind, error=ErrorModel(roundings=roundings), reference=Reference(rule.combine))


def _inherited_spec(op: str) -> OpSpec:
    """Return what an in-place or foreach form shares with the plain operator."""
    family = family_name(op)
    spec = replace(OpSpec(name=family, **DEFINITIONS.get(family, {})), reference=None, confirmed="", sample_inputs=None)
    return replace(spec, slicing=None, late_slicing=None, operands=None) if is_foreach(op) else spec


def defined_specs() -> dict[str, OpSpec]:
    """Return the spec of each built-in definition, by the name that `define` was given."""
    return {name: lookup(dotted_name(name)) for name in DEFINITIONS}


def built_in_references() -> dict[str, Reference]:
    """Return each reference that ships with msprobe_lite, by the name that `define` was given."""
    return {name: fields["reference"] for name, fields in DEFINITIONS.items() if "reference" in fields}


def add_user_definition(name: str, fields: dict[str, Any]) -> None:
    """Set fields of the spec for exactly this name. They must include a reference, and the operator must have none."""
    if name in USER_DEFINITIONS or "reference" in DEFINITIONS.get(name, {}):
        raise ValueError(f"{name} has a reference already")
    USER_DEFINITIONS[name] = fields
    lookup.cache_clear()
