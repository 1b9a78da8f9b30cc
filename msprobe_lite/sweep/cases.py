"""One call to try, described so that any device can be given the same inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from msprobe_lite.records.call import DeviceName, short_name, span_of, stored_shape

Shape = tuple[int, ...]
Fill = Callable[[Shape, torch.dtype, torch.Generator], Tensor]

CPU = torch.device("cpu")
LAYOUTS = ("contiguous", "transposed", "strided", "offset", "expanded", "channels_last")


class SweepError(Exception):
    """The sweep cannot be set up. The message names the cause and the way out."""


@dataclass(frozen=True)
class Operand:
    """A tensor that is yet to be made."""

    shape: Shape
    dtype: torch.dtype
    fill: Fill
    differentiable: bool = False
    # None where it is contiguous.
    strides: Shape | None = None
    offset: int = 0
    on_host: bool = False

    @property
    def nbytes(self) -> int:
        count = math.prod(self.shape) if self.strides is None else self.offset + span_of(self.shape, self.strides)
        return count * self.dtype.itemsize

    def laid_out(self, layout: str) -> "Operand":
        """Itself, if it has too few axes for that layout."""
        dims = list(range(len(self.shape)))
        dense = _strides(self.shape, dims)
        if layout == "transposed" and len(dims) > 1:
            return replace(self, strides=_strides(self.shape, [*dims[:-2], dims[-1], dims[-2]]), offset=0)
        if layout == "channels_last" and len(dims) > 3:
            return replace(self, strides=_strides(self.shape, [0, *dims[2:], 1]), offset=0)
        if layout == "expanded" and len(dims) > 1:
            return replace(self, strides=(0, *dense[1:]), offset=0)
        if layout == "strided" and dims:
            return replace(self, strides=tuple(2 * stride for stride in dense), offset=0)
        return replace(self, strides=dense, offset=1) if layout == "offset" else self

    def make(self, device: torch.device, generator: torch.Generator) -> Tensor:
        """The values and the layout are made on the host, so that of the device's kernels only a copy is trusted."""
        if device.type == "meta":
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        device = CPU if self.on_host else device
        if self.strides is None or 0 in self.shape:
            return self.fill(self.shape, self.dtype, generator).to(self.dtype).to(device)
        stored = stored_shape(self.shape, self.strides)
        # A kernel that reads the gaps must meet something other than zeros.
        memory = torch.ones(self.nbytes // self.dtype.itemsize, dtype=self.dtype)
        memory.as_strided(stored, self.strides, self.offset).copy_(self.fill(stored, self.dtype, generator))
        return memory.to(device).as_strided(self.shape, self.strides, self.offset).detach()


def _strides(shape: Shape, outermost_first: list[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for dim in reversed(outermost_first):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    # What sets it apart from others of its dtypes and shapes.
    variant: str = ""

    @property
    def operands(self) -> list[Operand]:
        return [leaf for leaf in tree_flatten((self.args, self.kwargs))[0] if isinstance(leaf, Operand)]

    @property
    def dtypes(self) -> str:
        """Masks and indices are left out."""
        numbers = [operand for operand in self.operands if operand.dtype not in (torch.bool, torch.int64)]
        return "+".join(dict.fromkeys(short_name(operand.dtype) for operand in numbers or self.operands))

    @property
    def size(self) -> str:
        shapes = list(dict.fromkeys("x".join(map(str, operand.shape)) or "scalar" for operand in self.operands))
        return ",".join(shapes[:3]) + ",..." * (len(shapes) > 3)

    @property
    def label(self) -> str:
        return " ".join(filter(None, (self.name, self.dtypes, self.size, self.variant)))

    def with_operands(self, change: Callable[[int, Operand], Any], variant: str = "") -> "Case":
        """`change` is given each operand with its position among them."""
        positions = iter(range(len(self.operands)))
        args, kwargs = tree_map(
            lambda leaf: change(next(positions), leaf) if isinstance(leaf, Operand) else leaf, (self.args, self.kwargs)
        )
        return replace(self, args=args, kwargs=kwargs, variant=", ".join(filter(None, (self.variant, variant))))

    def tensors(self, device: torch.device) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        return [each.make(device, generator).requires_grad_(each.differentiable) for each in self.operands]

    def bound(self, function: Callable[..., Any], tensors: list[Tensor], device: torch.device) -> Callable[[], Any]:
        filled = self.with_operands(lambda position, _: tensors[position])
        host = device if device.type == "meta" else CPU
        args, kwargs = tree_map(
            lambda leaf: (host if leaf.type == "cpu" else device) if isinstance(leaf, DeviceName) else leaf,
            (filled.args, filled.kwargs),
        )
        return lambda: function(*args, **kwargs)


def in_layout(case: Case, layout: str) -> Case | None:
    """None if it changes nothing. Only the first operand is changed, so the kernel meets two layouts at once."""
    if layout == "contiguous":
        return case
    if not case.operands or case.operands[0].laid_out(layout) is case.operands[0]:
        return None
    return case.with_operands(lambda position, operand: operand if position else operand.laid_out(layout), layout)


def in_dtypes(case: Case, dtypes: tuple[torch.dtype, ...]) -> Case:
    """The floating operands take them in turn, and the last stands for the rest."""
    remaining = iter(dtypes)

    def recast(_position: int, operand: Operand) -> Operand:
        if not operand.dtype.is_floating_point:
            return operand
        dtype = next(remaining, dtypes[-1])
        return replace(operand, dtype=dtype, differentiable=operand.differentiable and dtype.is_floating_point)

    return case.with_operands(recast)
