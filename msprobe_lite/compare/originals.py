"""Replays a user's ported function by running its plain-torch original on the CPU, whatever that asks for."""

import contextlib
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from msprobe_lite.bench_functions import NotModelled, Reference
from msprobe_lite.compare.replay import CPU, INTERMEDIATE, Alteration, Outcome, Replay, in_precision, outcome_of
from msprobe_lite.operators import kinds, schemas
from msprobe_lite.operators.names import namespace
from msprobe_lite.records.call import Call

# Is given the call's tensors by name, and a context to run the forward in.
Original = Callable[[dict[str, Tensor], contextlib.AbstractContextManager[Any]], Any]


class _Confined(TorchDispatchMode):
    """An original casts to fp32 on the way, makes tensors on its device, and uses some that it was not given."""

    def __init__(self, precision: torch.dtype | None, alteration: Alteration | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._precision, self._alteration = precision, alteration

    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        named = schemas.by_name(func, args, kwargs or {})
        if kinds.may_draw(func, schemas.with_defaults(func, named)):
            raise NotModelled("its reference draws random numbers; watch it with dropout off")
        if schemas.communicates(func):
            raise NotModelled("its reference communicates with other ranks")
        args, kwargs = tree_map(self._confined, (args, kwargs or {}))
        result = tree_map(self._confined, func(*args, **kwargs or {}))
        if self._alteration and _rounds_a_new_tensor(func, named):
            return tree_map(partial(self._alteration, INTERMEDIATE), result)
        return result

    def _confined(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(CPU).to(in_precision(value.dtype, self._precision))
        if isinstance(value, torch.dtype):
            return in_precision(value, self._precision)
        return CPU if isinstance(value, torch.device) else value


def _rounds_a_new_tensor(op: schemas.Overload, arguments: dict[str, Any]) -> bool:
    return not (schemas.why_nothing_to_check(op) or schemas.written_arguments(op) or kinds.is_exact(str(op), arguments))


class OriginalReplay(Replay):
    is_one_kernel = False

    def __init__(self, call: Call, original: Original, autocast: torch.dtype | None) -> None:
        super().__init__(call, CPU, reference=Reference(original))
        self._original, self._autocast = original, autocast
        # Only `watch` knows whether autocast was on. Upstream's records do not say.
        self.may_cast = autocast is not None or namespace(call.op) != "watch"

    @property
    def dtypes(self) -> list[torch.dtype]:
        return super().dtypes + ([self._autocast] if self._autocast else [])

    @cached_property
    def native(self) -> Outcome | None:
        with contextlib.suppress(Exception):
            return self._run(None, CPU)
        return None

    def _run(self, precision: torch.dtype | None, place: torch.device, alteration: Alteration | None = None) -> Outcome:
        arguments = self._build(precision, CPU, alteration or (lambda _, value: value))
        casts = self._autocast is not None and precision is None
        with _Confined(precision, alteration):
            result = self._original(
                arguments, torch.autocast("cpu", self._autocast) if casts else contextlib.nullcontext()
            )
        return outcome_of(arguments, result)
