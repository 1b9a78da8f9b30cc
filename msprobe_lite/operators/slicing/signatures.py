"""What slicing needs of a schema, read once."""

from functools import cache
from typing import NamedTuple

from msprobe_lite.operators.names import family
from msprobe_lite.operators.schemas import Overload, with_defaults, written_arguments
from msprobe_lite.operators.slicing.layouts import Arguments


class Signature(NamedTuple):
    op: str
    family: str
    defaults: Arguments
    written: frozenset[str]
    outs: frozenset[str]
    # How many results it declares, and whether any of them is not an argument.
    returns: int
    returns_new: bool
    returns_tensors: bool


@cache
def signature_of(op: Overload) -> Signature:
    schema, written = op._schema, frozenset(written_arguments(op))
    # torch_npu writes `Tensor[] out` without saying so.
    outs = {each.name for each in schema.arguments if each.kwarg_only and (each.name in written or each.name == "out")}
    new = "out" not in outs and any(not (each.alias_info and each.alias_info.is_write) for each in schema.returns)
    defaults = with_defaults(op, {})
    tensors = all(str(each.type) == "Tensor" for each in schema.returns)
    name = str(op)
    return Signature(name, family(name), defaults, written | outs, frozenset(outs), len(schema.returns), new, tensors)
