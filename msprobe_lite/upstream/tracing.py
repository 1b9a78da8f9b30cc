"""Runs an API once on the CPU, under the server's rules, to learn which operators it comes down to."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.compare.limits import OutOfMemory, excess_in, is_out_of_memory
from msprobe_lite.compare.numbers import is_narrow, same
from msprobe_lite.compare.replay import CannotJudge, first_line
from msprobe_lite.operators import kinds, schemas
from msprobe_lite.operators.names import family
from msprobe_lite.records.call import Call, Snapshot, leaves, map_leaves, tensors_in
from msprobe_lite.records.result import SkipCause
from msprobe_lite.upstream.apis import Function
from msprobe_lite.upstream.calls import ApiCall
from msprobe_lite.upstream.values import mapped, snapshot

# An LSTM takes about ten for each layer and time step.
MAX_OPERATORS = 1 << 16
# Beside products and convolutions, autocast runs in 16 bits the operators that have one of these in their name.
_ALSO_LOWERED = ("attention", "rnn", "prelu", "dot", "cross")


class Misfit(CannotJudge):
    """The function does not take these arguments."""


@dataclass(frozen=True)
class Step:
    op: schemas.Overload
    arguments: dict[str, Any]
    outputs: list[Any]


class Trace(TorchDispatchMode):
    """With `widened`, 16-bit tensors are run in fp32, for a function that the CPU lacks in their dtype."""

    def __init__(self, function: Function, api: ApiCall, *, widened: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.function, self.api, self.widened = function, api, widened
        self.inputs = {
            each: each.tensor().to(
                torch.float32 if widened and is_narrow(each.dtype) else each.dtype,
                memory_format=torch.contiguous_format,
                copy=True,
            )
            for each in api.tensors
        }
        self._stored = sum(each.values.numel() for each in {*api.tensors, *api.results} if isinstance(each, Snapshot))
        # The operators that compute, and the last of them with its tensors.
        self.ops: list[str] = []
        self.last: Step | None = None
        self._inexact = self.views = 0
        self._last_is_exact = True
        self.written: set[Snapshot] = set()
        try:
            with torch.no_grad(), self:
                self.results = called(function, api, self.inputs.__getitem__)
        except CannotJudge:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise OutOfMemory from None
            raise Misfit(f"torch {torch.__version__} cannot replay it: {first_line(error)}") from None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, str(func)
        named = schemas.by_name(func, args, kwargs)
        computes = not schemas.why_nothing_to_check(func)
        if computes:
            self._admit(func, named)
        targets = tensors_in([named.get(name) for name in schemas.written_arguments(func)])
        self.written |= {each for each, own in self.inputs.items() if any(shares(own, other) for other in targets)}
        if self.last and targets and not computes:  # `squeeze_` and its like would change the shapes that it gave
            kept = [each.detach() if isinstance(each, Tensor) else each for each in self.last.outputs]
            self.last = replace(self.last, outputs=kept)
        result = func(*args, **kwargs)
        self.views += not computes
        if computes:
            self.ops.append(op)
            self.last = Step(func, named, [value for _, value in leaves(result)])
            self._last_is_exact = kinds.is_exact(op, named)
            self._inexact += not self._last_is_exact
        return result

    def _admit(self, op: schemas.Overload, arguments: dict[str, Any]) -> None:
        if op.namespace != "aten" or not kinds.only_computes(op):
            raise CannotJudge("only operators that compute are replayed", SkipCause.NO_REFERENCE)
        if kinds.may_draw(op, schemas.with_defaults(op, arguments)):
            raise CannotJudge("it draws random numbers, which cannot be drawn again", SkipCause.NO_REFERENCE)
        if len(self.ops) >= MAX_OPERATORS:
            raise CannotJudge(f"it runs over {MAX_OPERATORS:,} operators, which is the limit", SkipCause.TOO_LARGE)
        hollow = map_leaves(lambda v: Snapshot(v, tuple(v.shape), ()) if isinstance(v, Tensor) else v, arguments)
        if excess := excess_in(Call(str(op), arguments=hollow), self._stored):
            raise CannotJudge(excess, SkipCause.TOO_LARGE)

    @property
    def is_exact(self) -> bool:
        return not self._inexact

    @property
    def is_one_kernel(self) -> bool:
        """Whether the last operator does all the arithmetic, and any before it only move data."""
        return self.last is not None and self._inexact == (not self._last_is_exact)

    @property
    def dtype(self) -> torch.dtype | None:
        return next((tensor.dtype for tensor in tensors_in(self.results)), None)

    def has_changed(self, recorded: Snapshot) -> bool:
        own = self.inputs[recorded]
        return own.shape != recorded.shape or not bool(same(own, recorded.tensor().to(own.dtype)).all())


def shares(one: Tensor, other: Tensor) -> bool:
    return torch._C._is_alias_of(one, other)  # type: ignore[attr-defined,no-any-return]


def called(function: Function, api: ApiCall, tensor_for: Callable[[Snapshot], Tensor]) -> list[Any]:
    """Its results, flat."""
    args, kwargs = mapped(lambda v: tensor_for(v) if isinstance(v, Snapshot) else v, (api.args, api.kwargs))
    if (result := function(*args, **kwargs)) is NotImplemented:
        raise TypeError("it does not take such an operand")
    return [value for _, value in leaves(result)]


def trace_of(function: Function, api: ApiCall) -> Trace:
    """Upstream records the arguments as they were before autocast, so the result's dtype must tell what that did."""
    due = api.result_dtype
    try:
        plain = Trace(function, api)
    except Misfit as misfit:
        return _after_misfit(function, api, misfit)
    if due is None or plain.dtype in (None, due) or not (due.is_floating_point and plain.dtype.is_floating_point):
        return plain
    lowered = is_narrow(due) and any(map(_is_lowered, plain.ops))
    # A function of many kernels may be widened half way, and its bound allows for that as it is.
    raised = due == torch.float32 and is_narrow(plain.dtype) and plain.is_one_kernel
    if (lowered or raised) and "out" not in api.kwargs:
        return next((cast for cast in [Trace(function, _cast(api, due))] if cast.dtype == due), plain)
    return plain


def _after_misfit(function: Function, api: ApiCall, misfit: Misfit) -> Trace:
    due, dtypes = api.result_dtype, {each.dtype for each in api.tensors if each.dtype.is_floating_point}
    attempts = [(api, True)] if any(map(is_narrow, dtypes)) else []
    if due is not None and due.is_floating_point and len(dtypes) > 1:
        attempts.insert(0, (_cast(api, due), False))
    for attempt, widened in attempts:
        try:
            return Trace(function, attempt, widened=widened)
        except Misfit:
            continue
    raise misfit


def _is_lowered(op: str) -> bool:
    return family(op) in kinds.PRODUCTS | kinds.CONVOLUTIONS or any(word in family(op) for word in _ALSO_LOWERED)


def _cast(api: ApiCall, dtype: torch.dtype) -> ApiCall:
    casts = {
        each: snapshot(each.tensor().to(dtype), each.device, requires_grad=each.requires_grad)
        for each in api.tensors
        if each.dtype.is_floating_point
    }
    args, kwargs = mapped(lambda v: casts.get(v, v) if isinstance(v, Snapshot) else v, (api.args, api.kwargs))
    return replace(api, args=args, kwargs=kwargs)
