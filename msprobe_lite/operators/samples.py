"""Provides the building blocks for an operator's sample inputs.

A spec's `sample_inputs` is a generator function that yields small, valid calls of the operator. The generic tests run
every sample through the checker and the slicing rule, and `msprobe-lite sweep` runs them on a device.

Example:
    Samples for an operator that splits its input in two along `dim`::

        def swiglu_samples(make: SampleMaker) -> Samples:
            yield Sample(make.tensor(3, 8), dim=-1)
            yield Sample(make.tensor(4, 5), dim=0)
"""

import copy
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")


class Sample:
    """The arguments of one call, written as the operator takes them.

    Attributes:
        args: The positional arguments.
        kwargs: The keyword arguments.
        overload_name: The overload to call. If empty, it is the first one that accepts the arguments.
        is_in_place: Whether the call is of the operator's in-place form, whose name ends with an underscore.
        is_foreach: Whether the call is of the operator's `_foreach_` form.
        is_sliceable: Whether the operator's slicing rule, if it has one, covers this call.
    """

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs
        self.overload_name = ""
        self.is_in_place, self.is_foreach, self.is_sliceable = False, False, True

    def overload(self, name: str) -> "Sample":
        """Return this sample as a call of one overload, for arguments that several overloads accept."""
        return self._with(overload_name=name)

    def in_place(self) -> "Sample":
        """Return this sample as a call of the in-place form."""
        return self._with(is_in_place=True)

    def foreach(self) -> "Sample":
        """Return this sample as a call of the foreach form."""
        return self._with(is_foreach=True)

    def unsliceable(self) -> "Sample":
        """Return this sample, marked as a call that the slicing rule declines."""
        return self._with(is_sliceable=False)

    def operator_name(self, defined_as: str) -> str:
        """Return the name to look up under `torch.ops`, such as "aten.add_" or "aten.add.out", given the spec's."""
        name, _, overload = defined_as.partition(".")
        name = name.replace("::", "._foreach_" if self.is_foreach else ".")
        name = name.removesuffix("_") + "_" if self.is_in_place else name
        return ".".join(filter(None, (name, self.overload_name or overload)))

    def _with(self, **changes: object) -> "Sample":
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


class SampleMaker:
    """Makes the random CPU tensors and the random choices of samples, without using any global generator.

    Attributes:
        dtype: The dtype of the floating-point tensors.
        statistic_dtype: The dtype in which kernels keep statistics and scales: `dtype`, but at least fp32.
        random: The source of choices for which there is no method here.
    """

    def __init__(self, seed: int = 0, dtype: torch.dtype = torch.float32) -> None:
        self.dtype, self.statistic_dtype = dtype, torch.promote_types(dtype, torch.float32)
        self.random = random.Random(seed)
        self._generator = torch.Generator().manual_seed(seed)

    def contiguous(self, *shape: int) -> Tensor:
        """Return a contiguous tensor of standard normal values. A seed gives the same values in every dtype."""
        return torch.randn(shape, generator=self._generator, dtype=torch.float64, device="cpu").to(self.dtype)

    def tensor(self, *shape: int) -> Tensor:
        """Return standard normal values, with the dimensions in a random order in memory."""
        order = self.random.sample(range(len(shape)), len(shape))
        values = self.contiguous(*(shape[dim] for dim in order))
        return values.permute([order.index(dim) for dim in range(len(shape))])

    def tensors(self) -> list[Tensor]:
        """Return a list for a foreach operator or a fused optimizer. Every such list has the same shapes."""
        return [self.contiguous(*shape) for shape in ((5,), (3, 4), (2, 3, 4))]

    def positive(self, *shape: int) -> Tensor:
        """Return values of at least 0.25."""
        return self.tensor(*shape).abs() + 0.25

    def probabilities(self, *shape: int) -> Tensor:
        """Return values between 0.05 and 0.95."""
        return self.tensor(*shape).sigmoid().clamp(0.05, 0.95)

    def broadcastable(self, *shape: int) -> Tensor:
        """Return a tensor that broadcasts to the shape: some dimensions are missing, have length 1, or are expanded."""
        shape = shape[self.random.randrange(len(shape)) :]
        values = self.tensor(*(self.choice(1, size) for size in shape))
        return values.expand(shape) if self.flag() else values

    def mask(self, *shape: int) -> Tensor:
        """Return a boolean tensor that is True about half the time."""
        return self.tensor(*shape) > 0

    def integers(self, end: int, shape: Sequence[int], dtype: torch.dtype = torch.int64, start: int = 0) -> Tensor:
        """Return integers from `start` up to, but not including, `end`."""
        return torch.randint(start, end, shape, generator=self._generator, dtype=dtype, device="cpu")

    def permutation(self, length: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """Return the integers below `length` in a random order."""
        return torch.randperm(length, generator=self._generator, dtype=dtype, device="cpu")

    def sizes(self, count: int, low: int = 2, high: int = 5) -> list[int]:
        """Return `count` lengths from `low` to `high`."""
        return [self.random.randint(low, high) for _ in range(count)]

    def shape(self, min_dims: int = 1, max_dims: int = 4) -> list[int]:
        """Return a small shape with a random number of dimensions."""
        return self.sizes(self.random.randint(min_dims, max_dims))

    def dim(self) -> int:
        """Return a positive or negative `dim` argument for a tensor of at least three dimensions."""
        return self.random.randrange(-3, 3)

    def choice(self, *options: _T) -> _T:
        """Return one of the options."""
        return self.random.choice(options)

    def flag(self) -> bool:
        """Return True or False."""
        return self.choice(False, True)

    def maybe(self, value: _T) -> _T | None:
        """Return the value or None, for an optional argument."""
        return value if self.flag() else None

    def output_mask(self, count: int) -> list[bool]:
        """Return `count` flags, of which at least one is set."""
        always = self.random.randrange(count)
        return [position == always or self.flag() for position in range(count)]


Samples = Iterator[Sample]
SampleInputs = Callable[[SampleMaker], Iterable[Sample]]


def unary_samples(make: SampleMaker) -> Samples:
    """Yield a call with one tensor of any values."""
    yield Sample(make.tensor(*make.shape()))


def positive_samples(make: SampleMaker) -> Samples:
    """Yield a call with one tensor of positive values."""
    yield Sample(make.positive(*make.shape()))


def binary_samples(make: SampleMaker) -> Samples:
    """Yield a call with two tensors, of which the second is broadcast."""
    shape = make.shape()
    yield Sample(make.tensor(*shape), make.broadcastable(*shape))


def with_settings(*args: Any, tensors: int = 1, **kwargs: Any) -> SampleInputs:
    """Return the samples of a call that takes `tensors` tensors of one shape, and then these fixed arguments.

    The tensors have three dimensions, so the fixed arguments can name any `dim` from -3 to 2.
    """

    def samples(make: SampleMaker) -> Samples:
        shape = make.sizes(3, 3, 6)
        yield Sample(*(make.tensor(*shape) for _ in range(tensors)), *args, **kwargs)

    return samples


def along_dim_samples(make: SampleMaker) -> Samples:
    """Yield a call with a tensor and one of its dimensions."""
    yield Sample(make.tensor(*make.shape(3)), make.dim())
