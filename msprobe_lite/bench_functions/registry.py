"""The registry of references."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from msprobe_lite.operators.names import bare_name, namespace

Function = TypeVar("Function", bound=Callable[..., Any])


class NotModelled(Exception):
    """The reference cannot speak for this call."""


class HiddenDropout(NotModelled):
    """The kernel applies dropout with a mask that it keeps to itself."""

    def __str__(self) -> str:
        return "its dropout mask comes from the device's generator and is not returned"


def _all_of(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Partly:
    """An expected output that the device pads or reshapes, or in which it may leave some elements as it likes."""

    value: Tensor
    # Takes from the device's tensor the part that corresponds to `value`.
    pick: Callable[[Tensor], Tensor] = _all_of
    free: Tensor | None = None
    # Of the device's tensor, if `pick` takes only a part and the backend may not choose the padding.
    shape: tuple[int, ...] | None = None

    @property
    def due_shape(self) -> tuple[int, ...] | None:
        """The shape that the device's tensor must have. None if it is the backend's choice."""
        return tuple(self.value.shape) if self.pick is _all_of else self.shape


class Unspecified:
    """In place of an expected output: any value will do. So will any for outputs beyond those returned."""


# Is given the call's arguments, and names the ways in which the sources can be read for them.
Readings = Callable[[dict[str, Any]], Sequence[str]]


@dataclass(frozen=True)
class Reference:
    function: Callable[..., Any]
    writes: frozenset[str] = frozenset()
    readings: Readings = lambda arguments: ()

    @property
    def is_built_in(self) -> bool:
        """Whether it ships with msprobe_lite. Any other reference is a user's."""
        function = getattr(self.function, "func", self.function)  # of a `functools.partial`
        return str(getattr(function, "__module__", "")).startswith(f"{__package__}.")

    def named_among(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return those for which the function has a parameter of that name."""
        parameters = inspect.signature(self.function).parameters
        return {name: value for name, value in arguments.items() if name in parameters}

    def __call__(self, arguments: dict[str, Any], reading: str = "") -> Any:
        """Binds by name, because schemas drift between releases."""
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        bound: dict[str, Any] = {"reading": reading} if reading else {}
        for name, value in arguments.items():
            own_name = "input" if name == "self" and name not in parameters else name  # torch_npu renames it so too
            if own_name in parameters or takes_all:
                bound[own_name] = value
            elif value is not None and not (isinstance(value, list) and not value):
                raise NotModelled(f"the reference does not model the argument `{name}`")
        return self.function(**bound)


REFERENCES: dict[str, Reference] = {}


def bench(*names: str, writes: str = "", readings: Readings = lambda arguments: ()) -> Callable[[Function], Function]:
    """Registers a reference for `namespace::name`, or for one `namespace::name.overload`.

    It takes the operator's arguments by their names, computes in the dtype that it is given, and writes in place the
    arguments named in `writes`. Where there are `readings`, it takes one of them as `reading`, and any may fit.
    """
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"\w+::\w+(\.\w+)?", name):
            raise ValueError(f"{name!r} is not an operator's name; write it as in @bench('myops::fused_thing')")

    def register(function: Function) -> Function:
        for name in names:
            if name in REFERENCES:
                raise ValueError(f"{name} has a reference already")
            REFERENCES[name] = Reference(function, frozenset(writes.split()), readings)
        return function

    return register


def only_defaults(**arguments: tuple[Any, Any]) -> None:
    """Each is `name=(value, default)`, for an argument that the reference models at its default alone."""
    for name, (value, default) in arguments.items():
        if value is not None and value != default:
            raise NotModelled(f"the reference does not model `{name}` = {value!r}")


def reference_for(op: str) -> Reference | None:
    name = f"{namespace(op)}::{bare_name(op)}"
    return REFERENCES.get(f"{name}.{op.rpartition('.')[2]}") or REFERENCES.get(name)
