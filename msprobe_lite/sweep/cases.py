"""Describes one call to try, in a form from which any device can be given the same inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from msprobe_lite.capture.devices import CPU
from msprobe_lite.config.sweep_file import Layout
from msprobe_lite.operators.spec import OpSpec
from msprobe_lite.records.call import DeviceName, storage_span, stored_shape, torch_name

Shape = tuple[int, ...]
# Returns the values of a tensor on the host. They may be in another dtype, and are then cast.
TensorGenerator = Callable[[Shape, torch.dtype, torch.Generator], Tensor]

_MAX_SHAPES_SHOWN = 3


@dataclass(frozen=True)
class Operand:
    """A tensor argument that has not been allocated yet."""

    shape: Shape
    dtype: torch.dtype
    generate: TensorGenerator
    differentiable: bool = False
    # None if it is contiguous.
    strides: Shape | None = None
    offset: int = 0
    on_host: bool = False

    @property
    def nbytes(self) -> int:
        """The size of its storage, with the offset and the gaps between its elements."""
        count = math.prod(self.shape) if self.strides is None else self.offset + storage_span(self.shape, self.strides)
        return count * self.dtype.itemsize

    def with_layout(self, layout: Layout) -> "Operand":
        """Return the operand in that layout, or this same object if it has too few axes for it."""
        dims = list(range(len(self.shape)))
        dense = _dense_strides(self.shape, dims)
        match layout:
            case "transposed" if len(dims) > 1:
                return replace(self, strides=_dense_strides(self.shape, [*dims[:-2], dims[-1], dims[-2]]), offset=0)
            case "channels_last" if len(dims) > 3:
                return replace(self, strides=_dense_strides(self.shape, [0, *dims[2:], 1]), offset=0)
            case "expanded" if len(dims) > 1:
                return replace(self, strides=(0, *dense[1:]), offset=0)
            case "strided" if dims:
                return replace(self, strides=tuple(2 * stride for stride in dense), offset=0)
            case "offset":
                return replace(self, strides=dense, offset=1)
        return self

    def make(self, device: torch.device, generator: torch.Generator) -> Tensor:
        """Allocate and fill the tensor.

        The values and the layout are made on the host, so the only kernel of the device that we trust is its copy.
        """
        if device.type == "meta":
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        device = CPU if self.on_host else device
        if self.strides is None or 0 in self.shape:
            return self.generate(self.shape, self.dtype, generator).to(self.dtype).to(device)
        stored = stored_shape(self.shape, self.strides)
        # The gaps hold ones, because zeros could hide a kernel that reads them.
        memory = torch.ones(self.nbytes // self.dtype.itemsize, dtype=self.dtype)
        memory.as_strided(stored, self.strides, self.offset).copy_(self.generate(stored, self.dtype, generator))
        return memory.to(device).as_strided(self.shape, self.strides, self.offset).detach()


def _dense_strides(shape: Shape, outermost_first: list[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for dim in reversed(outermost_first):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


@dataclass(frozen=True)
class Case:
    """One call of a function, with an `Operand` in place of each tensor."""

    name: str
    spec: OpSpec
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    # How it differs from other cases with the same dtypes and shapes, as in "transposed".
    variant: str = ""
    # The arguments are known to be valid, so an exception is the candidate's fault, whatever torch's CPU kernel does.
    is_valid: bool = False
    # If False, no backward pass is run, even if an operand requires a gradient.
    runs_backward: bool = True

    @property
    def leaves(self) -> list[Any]:
        """All the values within its arguments."""
        return tree_flatten((self.args, self.kwargs))[0]

    @property
    def operands(self) -> list[Operand]:
        """Its tensors, in the order of the arguments."""
        return [leaf for leaf in self.leaves if isinstance(leaf, Operand)]

    @property
    def dtypes(self) -> str:
        """The dtypes for a table, as in `float32+bfloat16`. Masks and indices count only if there is nothing else."""
        numbers = [operand for operand in self.operands if operand.dtype not in (torch.bool, torch.int64)]
        return "+".join(dict.fromkeys(torch_name(operand.dtype) for operand in numbers or self.operands))

    @property
    def size(self) -> str:
        """The distinct shapes for a table, as in `17x33,33`."""
        shapes = list(dict.fromkeys("x".join(map(str, operand.shape)) or "scalar" for operand in self.operands))
        return ",".join(shapes[:_MAX_SHAPES_SHOWN]) + (",..." if len(shapes) > _MAX_SHAPES_SHOWN else "")

    @property
    def label(self) -> str:
        """The one-line description that the reports show as the call's module."""
        return " ".join(filter(None, (self.name, self.dtypes, self.size, self.variant)))

    def map_operands(self, change: Callable[[int, Operand], Any], variant: str = "") -> "Case":
        """Return the case with `change(position, operand)` in place of each operand, and `variant` added to its own."""
        positions = iter(range(len(self.operands)))
        args, kwargs = tree_map(
            lambda leaf: change(next(positions), leaf) if isinstance(leaf, Operand) else leaf, (self.args, self.kwargs)
        )
        return replace(self, args=args, kwargs=kwargs, variant=", ".join(filter(None, (self.variant, variant))))

    def with_layout(self, layout: Layout) -> "Case | None":
        """Return the case with its first operand in that layout, or None if that operand cannot have it.

        The other operands stay as they are, so the kernel gets two layouts at once.
        """
        if layout == "contiguous":
            return self
        if not self.operands or self.operands[0].with_layout(layout) is self.operands[0]:
            return None
        return self.map_operands(lambda position, each: each if position else each.with_layout(layout), layout)

    def with_dtypes(self, dtypes: tuple[torch.dtype, ...]) -> "Case":
        """Return the case with these dtypes for its floating-point operands, in order. The last one is repeated."""
        remaining = iter(dtypes)

        def cast(_position: int, operand: Operand) -> Operand:
            if not operand.dtype.is_floating_point:
                return operand
            dtype = next(remaining, dtypes[-1])
            return replace(operand, dtype=dtype, differentiable=operand.differentiable and dtype.is_floating_point)

        return self.map_operands(cast)

    def with_shape(self, shape: Shape) -> "Case":
        """Return the case with every operand contiguous and of that shape."""
        return self.map_operands(lambda _, operand: replace(operand, shape=shape, strides=None))

    def make_tensors(self, device: torch.device) -> list[Tensor]:
        """Allocate the operands. Their values are the same on every device and in every run."""
        generator = torch.Generator().manual_seed(0)
        return [each.make(device, generator).requires_grad_(each.differentiable) for each in self.operands]

    def bind(self, function: Callable[..., Any], tensors: list[Tensor], device: torch.device) -> Callable[[], Any]:
        """Return a callable that calls `function` with the case's arguments, and `tensors` in place of the operands."""
        filled = self.map_operands(lambda position, _: tensors[position])
        host = device if device.type == "meta" else CPU
        args, kwargs = tree_map(
            lambda leaf: (host if leaf.type == "cpu" else device) if isinstance(leaf, DeviceName) else leaf,
            (filled.args, filled.kwargs),
        )
        return lambda: function(*args, **kwargs)
