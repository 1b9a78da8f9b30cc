"""The registry of references."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from msprobe_lite.operators.names import bare_name, namespace

Function = TypeVar("Function", bound=Callable[..., Any])


class NotModelled(Exception):
    """The reference cannot speak for this call."""


@dataclass(frozen=True)
class Partly:
    """An expected output that the device pads or reshapes, or in which it may leave some elements as it likes."""

    value: Tensor
    # Takes from the device's tensor the part that corresponds to `value`.
    pick: Callable[[Tensor], Tensor] = lambda tensor: tensor
    free: Tensor | None = None


class Unspecified:
    """In place of an expected output: any value will do. So will any for outputs beyond those returned."""


@dataclass(frozen=True)
class Reference:
    function: Callable[..., Any]
    writes: frozenset[str]

    def __call__(self, arguments: dict[str, Any]) -> Any:
        """Binds by name, because schemas drift between releases."""
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        bound = {}
        for name, value in arguments.items():
            own_name = "input" if name == "self" else name  # torch_npu renames it so too
            if own_name in parameters or takes_all:
                bound[own_name] = value
            elif value is not None:
                raise NotModelled(f"the reference does not model the argument `{name}`")
        return self.function(**bound)


_REFERENCES: dict[str, Reference] = {}


def bench(*names: str, writes: str = "") -> Callable[[Function], Function]:
    """Registers a reference for `namespace::name`, or for one `namespace::name.overload`.

    It computes in the dtype of its inputs, and writes in place the arguments named in `writes`.
    """

    def register(function: Function) -> Function:
        for name in names:
            if name in _REFERENCES:
                raise ValueError(f"{name} has a reference already")
            _REFERENCES[name] = Reference(function, frozenset(writes.split()))
        return function

    return register


def reference_for(op: str) -> Reference | None:
    name = f"{namespace(op)}::{bare_name(op)}"
    return _REFERENCES.get(f"{name}.{op.rpartition('.')[2]}") or _REFERENCES.get(name)
