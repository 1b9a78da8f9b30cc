"""What the user has asked a sweep to range over."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from msprobe_lite.records.call import DTYPES
from msprobe_lite.sweep.cases import Shape, SweepError

# One dtype, or one for each operand in turn.
Dtypes = tuple[torch.dtype, ...]


@dataclass(frozen=True)
class Grid:
    """Where it is empty, the source of the cases chooses."""

    dtypes: tuple[Dtypes, ...] = ()
    shapes: tuple[Shape, ...] = ()


def dtypes_named(names: Iterable[str]) -> tuple[Dtypes, ...]:
    """As in `float32`, or `float32+bfloat16`."""
    try:
        return tuple(tuple(DTYPES[part] for part in name.split("+")) for name in names)
    except KeyError as error:
        raise SweepError(f"torch {torch.__version__} has no dtype {error}; choose another") from None
