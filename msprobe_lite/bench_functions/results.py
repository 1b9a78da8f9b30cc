"""Defines what a reference can return or raise besides plain tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import Tensor


class NotModelled(Exception):
    """Raised when a reference does not cover a call. The call is skipped, with this message as the reason."""


class HiddenDropout(NotModelled):
    """Raised when a kernel applies dropout with a mask that it does not return, and that was not recovered."""

    def __str__(self) -> str:
        return "its dropout mask is not returned, and could not be recovered"


def _whole_tensor(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class PartialOutput:
    """An expected output that the device may pad or reshape, or in which some elements may hold anything.

    Attributes:
        value: The expected values.
        select: Takes the device's tensor, and returns the part that corresponds to `value`.
        ignored: True where an element may hold anything.
        shape: The shape of the device's tensor, if `select` takes only a part and the padding is fixed.
    """

    value: Tensor
    select: Callable[[Tensor], Tensor] = _whole_tensor
    ignored: Tensor | None = None
    shape: tuple[int, ...] | None = None

    @property
    def expected_shape(self) -> tuple[int, ...] | None:
        """The shape that the device's tensor must have, or None if the backend may choose it."""
        return tuple(self.value.shape) if self.select is _whole_tensor else self.shape


class Copied(PartialOutput):
    """An output whose elements are only moved, although other outputs of the call are computed. It must be exact."""


class Unspecified:
    """Stands for an output that may hold anything. So may the outputs after those that a reference returns."""


class Rounding(Protocol):
    """The keyword `rounding`, with which a reference marks a value that a correct kernel rounds on the way.

    The error bound then allows for that rounding, as far as it reaches each output.
    """

    def __call__(self, value: Tensor, error: Tensor | None = None) -> Tensor:
        """Return the value. It is rounded to the call's 16-bit dtype, or else may be off by about `error`."""


def no_rounding(value: Tensor, error: Tensor | None = None) -> Tensor:
    """Return the value as it is. This is the `Rounding` of every run that gives expected values."""
    return value


def mark_unspecified(argument: Tensor, ignored: Tensor) -> None:
    """Declare that a call may leave anything in these elements of an argument that it writes. The mask broadcasts."""
    vars(argument)["unspecified"] = ignored


def unspecified_in(value: Any) -> Tensor | None:
    """Return the mask that `mark_unspecified` has given a tensor, in the tensor's shape, or None."""
    ignored: Tensor | None = vars(value).get("unspecified") if isinstance(value, Tensor) else None
    return None if ignored is None else ignored.expand(value.shape)


def require_defaults(**arguments: tuple[Any, Any]) -> None:
    """Raise `NotModelled` unless each argument is None or has its default. Pass each as `name=(value, default)`."""
    for name, (value, default) in arguments.items():
        if value is not None and value != default:
            raise NotModelled(f"the reference does not model `{name}` = {value!r}")


def leading_rows(rows: Tensor | PartialOutput, total: int | None = None) -> PartialOutput:
    """Return an output of which the device writes only these first rows. Give `total` if its length is fixed."""
    written = rows if isinstance(rows, PartialOutput) else PartialOutput(rows)
    shape = None if total is None else (total, *written.value.shape[1:])
    return replace(written, select=lambda got: written.select(got[: len(written.value)]), shape=shape)
