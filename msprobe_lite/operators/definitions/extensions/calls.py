"""Describes a call of a compiled function as calls of the operators in `extension::`, which exist only as schemas."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.operators.define import EXTRA_SCHEMAS
from msprobe_lite.operators.schema import Arguments


class SchemaOnlyOperator:
    """Stands for an operator that torch does not have. Slicing and checking need only its schema."""

    tags, is_view = (), False

    def __init__(self, text: str) -> None:
        self._schema = torch._C.parse_schema(text)
        self.namespace = self._schema.name.partition("::")[0]

    def name(self) -> str:
        """Return `namespace::name`."""
        return str(self._schema.name)

    def __str__(self) -> str:
        return f"{self._schema.name.replace('::', '.')}.{self._schema.overload_name or 'default'}"


class KernelCall(NamedTuple):
    """One kernel that a compiled function launches."""

    # The name of its definition, without `extension::`.
    name: str
    arguments: Arguments
    # Takes what the function returns, and gives this kernel's result.
    result_of: Callable[[Any], Any] = lambda returned: returned
    # If the result has a compiled autograd node: takes the gradients that enter the node, and describes its kernel.
    backward: Callable[[Sequence[Tensor]], "KernelCall"] | None = None

    @property
    def op(self) -> SchemaOnlyOperator:
        """The operator that it is checked as."""
        return _operator(self.name)


# Takes a compiled function's arguments. It raises TypeError or ValueError for a form that it does not describe.
Describe = Callable[..., list[KernelCall]]
# By the function's name in its module.
EXTENSION_FUNCTIONS: dict[str, Describe] = {}


def describes(name: str) -> Callable[[Describe], Describe]:
    """Return a decorator that registers the description of the compiled function with this name."""
    return lambda describe: EXTENSION_FUNCTIONS.setdefault(name, describe)


@cache
def _operator(name: str) -> SchemaOnlyOperator:
    return SchemaOnlyOperator(EXTRA_SCHEMAS[f"extension::{name}"])
