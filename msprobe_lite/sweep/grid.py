"""Holds the dtypes and shapes that the user has asked a sweep to cover."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from msprobe_lite.errors import MsprobeError
from msprobe_lite.records.call import DTYPES
from msprobe_lite.sweep.cases import Shape

# One dtype, or one for each operand in turn.
DtypeGroup = tuple[torch.dtype, ...]


@dataclass(frozen=True)
class Grid:
    """The values of `--dtype` and `--shape`. Where one is empty, the source of the cases chooses."""

    dtypes: tuple[DtypeGroup, ...] = ()
    shapes: tuple[Shape, ...] = ()


def resolve_dtype(name: str) -> torch.dtype:
    """Return the dtype of that name, or raise `MsprobeError` if this release of torch lacks it."""
    if name not in DTYPES:
        raise MsprobeError(f"torch {torch.__version__} has no dtype {name!r}; choose another")
    return DTYPES[name]


def resolve_dtypes(groups: Iterable[Iterable[str]]) -> tuple[DtypeGroup, ...]:
    """Return the dtypes of each group of names, such as `("float32", "bfloat16")`."""
    return tuple(tuple(map(resolve_dtype, group)) for group in groups)
