"""Runs an API once on the CPU, within the server's limits, to find the operators that it calls."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.compare.floats import equal_nan, is_low_precision
from msprobe_lite.compare.replay.size_limit import size_limit_exceeded
from msprobe_lite.errors import CannotCheck, SkipCause
from msprobe_lite.operators import schema
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.records.call import Call, TensorSnapshot
from msprobe_lite.records.tree import leaves, map_leaves, tensors_in
from msprobe_lite.upstream.api.call import ApiCall
from msprobe_lite.upstream.api.resolve import Function
from msprobe_lite.upstream.api.tensors import map_arguments, to_snapshot
from msprobe_lite.util.memory import OutOfMemory, is_out_of_memory
from msprobe_lite.util.text import first_line

# An LSTM takes about ten for each layer and time step.
MAX_OPERATORS = 1 << 16
# Autocast also runs in 16 bits the aten operators that have one of these in their name.
_AUTOCAST_WORDS = ("prelu", "dot", "cross")


class ArgumentMismatch(CannotCheck):
    """Reports that the function does not accept these arguments."""


@dataclass(frozen=True)
class TracedCall:
    """One operator call that the API made."""

    op: schema.Overload
    arguments: dict[str, Any]
    outputs: list[Any]


class ApiTrace(TorchDispatchMode):
    """Runs `function` on copies of the API's arguments, and records the operators that compute.

    With `in_fp32`, 16-bit tensors are converted to fp32 first, for a function that the CPU lacks in their dtype.
    """

    def __init__(self, function: Function, api: ApiCall, *, in_fp32: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.function, self.api, self.in_fp32 = function, api, in_fp32
        self.inputs = {
            each: each.tensor().to(
                torch.float32 if in_fp32 and is_low_precision(each.dtype) else each.dtype,
                memory_format=torch.contiguous_format,
                copy=True,
            )
            for each in api.tensors
        }
        self._stored = sum(
            each.values.numel() for each in {*api.tensors, *api.results} if isinstance(each, TensorSnapshot)
        )
        # The operators that compute, and the last of them with its tensors.
        self.ops: list[str] = []
        self.last: TracedCall | None = None
        self._inexact = self.views = 0
        self._last_is_exact = True
        self.written: set[TensorSnapshot] = set()
        try:
            with torch.no_grad(), self:
                self.results = call_api(function, api, self.inputs.__getitem__)
        except CannotCheck:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise OutOfMemory from None
            raise ArgumentMismatch(f"torch {torch.__version__} cannot replay it: {first_line(error)}") from None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, str(func)
        named = schema.bind_arguments(func, args, kwargs)
        computes = lookup(func).computes
        if computes:
            self._require_replayable(func, named)
        targets = tensors_in([named.get(name) for name in schema.written_arguments(func)])
        self.written |= {
            each for each, own in self.inputs.items() if any(shares_memory(own, other) for other in targets)
        }
        if (
            self.last and targets and not computes
        ):  # `squeeze_` and its like would change the shapes of the saved outputs
            kept = [each.detach() if isinstance(each, Tensor) else each for each in self.last.outputs]
            self.last = replace(self.last, outputs=kept)
        result = func(*args, **kwargs)
        self.views += not computes
        if computes:
            self.ops.append(op)
            self.last = TracedCall(func, named, [value for _, value in leaves(result)])
            self._last_is_exact = lookup(func).is_exact(named)
            self._inexact += not self._last_is_exact
        return result

    def _require_replayable(self, op: schema.Overload, arguments: dict[str, Any]) -> None:
        spec = lookup(op)
        if not (spec.is_aten and spec.is_safe_to_replay):
            raise CannotCheck("only operators that compute are replayed", SkipCause.NO_REFERENCE)
        if spec.may_draw(schema.with_defaults(op, arguments)):
            raise CannotCheck("it draws random numbers, which cannot be drawn again", SkipCause.NO_REFERENCE)
        if len(self.ops) >= MAX_OPERATORS:
            raise CannotCheck(f"it runs over {MAX_OPERATORS:,} operators, which is the limit", SkipCause.TOO_LARGE)
        layouts = map_leaves(lambda v: TensorSnapshot(v, tuple(v.shape), ()) if isinstance(v, Tensor) else v, arguments)
        if excess := size_limit_exceeded(Call(str(op), arguments=layouts), self._stored):
            raise CannotCheck(excess, SkipCause.TOO_LARGE)

    @property
    def is_exact(self) -> bool:
        """Whether every operator has exactly one correct result."""
        return not self._inexact

    @property
    def is_one_kernel(self) -> bool:
        """Whether the last operator does all the arithmetic, and any before it only move data."""
        return self.last is not None and self._inexact == (not self._last_is_exact)

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype of the first output tensor."""
        return next((tensor.dtype for tensor in tensors_in(self.results)), None)

    def has_changed(self, recorded: TensorSnapshot) -> bool:
        """Return whether the API changed its copy of this input."""
        own = self.inputs[recorded]
        return own.shape != recorded.shape or not bool(equal_nan(own, recorded.tensor().to(own.dtype)).all())


def shares_memory(one: Tensor, other: Tensor) -> bool:
    """Return whether two tensors have the same storage."""
    return torch._C._is_alias_of(one, other)  # type: ignore[attr-defined,no-any-return]


def call_api(function: Function, api: ApiCall, tensor_for: Callable[[TensorSnapshot], Tensor]) -> list[Any]:
    """Call `function` with the API's arguments, and return its results as a flat list.

    `tensor_for` gives the tensor to use for each snapshot.
    """
    args, kwargs = map_arguments(
        lambda v: tensor_for(v) if isinstance(v, TensorSnapshot) else v, (api.args, api.kwargs)
    )
    if (result := function(*args, **kwargs)) is NotImplemented:
        raise TypeError("it does not take such an operand")
    return [value for _, value in leaves(result)]


def trace_api(function: Function, api: ApiCall) -> ApiTrace:
    """Trace the API in the dtypes in which the device ran it.

    Upstream records the arguments from before autocast, so the casts are inferred from the result's dtype.
    """
    recorded_dtype = api.result_dtype
    try:
        plain = ApiTrace(function, api)
    except ArgumentMismatch as mismatch:
        return _trace_in_other_dtypes(function, api, mismatch)
    if (
        recorded_dtype is None
        or plain.dtype in (None, recorded_dtype)
        or not (recorded_dtype.is_floating_point and plain.dtype.is_floating_point)
    ):
        return plain
    cast_down = is_low_precision(recorded_dtype) and any(map(_autocasts_to_16_bits, plain.ops))
    # A function of several kernels may be cast to fp32 partway, and its bound already allows for that.
    cast_up = recorded_dtype == torch.float32 and is_low_precision(plain.dtype) and plain.is_one_kernel
    if (cast_down or cast_up) and "out" not in api.kwargs:
        return next(
            (cast for cast in [ApiTrace(function, _cast(api, recorded_dtype))] if cast.dtype == recorded_dtype), plain
        )
    return plain


def _trace_in_other_dtypes(function: Function, api: ApiCall, mismatch: ArgumentMismatch) -> ApiTrace:
    recorded_dtype, dtypes = api.result_dtype, {each.dtype for each in api.tensors if each.dtype.is_floating_point}
    attempts = [(api, True)] if any(map(is_low_precision, dtypes)) else []
    if recorded_dtype is not None and recorded_dtype.is_floating_point and len(dtypes) > 1:
        attempts.insert(0, (_cast(api, recorded_dtype), False))
    for attempt, in_fp32 in attempts:
        try:
            return ApiTrace(function, attempt, in_fp32=in_fp32)
        except ArgumentMismatch:
            continue
    raise mismatch


def _autocasts_to_16_bits(op: str) -> bool:
    spec = lookup(op)
    if spec.is_matmul or spec.is_convolution or spec.has(OpFlag.ATTENTION | OpFlag.RECURRENT):
        return True
    return any(word in spec.short_name for word in _AUTOCAST_WORDS)


def _cast(api: ApiCall, dtype: torch.dtype) -> ApiCall:
    casts = {
        each: to_snapshot(each.tensor().to(dtype), each.device, requires_grad=each.requires_grad)
        for each in api.tensors
        if each.dtype.is_floating_point
    }
    args, kwargs = map_arguments(
        lambda v: casts.get(v, v) if isinstance(v, TensorSnapshot) else v, (api.args, api.kwargs)
    )
    return replace(api, args=args, kwargs=kwargs)
