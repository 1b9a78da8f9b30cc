"""Replays a function of many kernels by running its plain-torch reference on the CPU."""

import contextlib
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from msprobe_lite.bench_functions.results import NotModelled
from msprobe_lite.compare.replay.operator import (
    CPU,
    INTERMEDIATE,
    Perturbation,
    Replay,
    ReplayOutputs,
    label_outputs,
    no_perturbation,
    replay_dtype,
)
from msprobe_lite.operators import schema
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.spec import Amplifier, OpFlag, OpKind, OpSpec, as_attention
from msprobe_lite.operators.upstream_standards import DEFAULT_STANDARD
from msprobe_lite.records.call import Call
from msprobe_lite.records.call_kind import CallKind

# Takes the call's tensors by name, and the context in which to run the forward pass.
ReferenceFunction = Callable[[dict[str, Tensor], contextlib.AbstractContextManager[Any]], Any]

_PLAIN_COPY = OpSpec(name="aten::copy", kind=OpKind.EXACT, flags=OpFlag.ELEMENTWISE)


class FunctionReplay(Replay):
    """Replays a call of a Python function, whatever dtypes and devices its reference names.

    If the reference runs attention or a softmax, the function gets the tolerances of attention from that run on.

    Args:
        call: Holds the function's tensors by name, and its flattened results.
        reference: Computes the same results in plain torch.
        autocast: The autocast dtype under which the function ran, if any.
        exact: Whether to check the function as a plain copy of data.
    """

    is_single_kernel = False

    def __init__(
        self, call: Call, reference: ReferenceFunction, autocast: torch.dtype | None, *, exact: bool = False
    ) -> None:
        super().__init__(call, CPU, reference=Reference(reference))
        self._function, self._autocast = reference, autocast
        # The record of an operator does not say whether autocast was on.
        self.may_autocast = autocast is not None or CallKind.of(call.op) in (CallKind.OPERATOR, CallKind.UPSTREAM)
        if exact:
            self.spec, self.upstream_standard = _PLAIN_COPY, DEFAULT_STANDARD

    @property
    def dtypes(self) -> list[torch.dtype]:
        """The dtypes of the function's tensors, and that of autocast."""
        return super().dtypes + ([self._autocast] if self._autocast else [])

    @cached_property
    def native(self) -> ReplayOutputs | None:
        """The reference's outputs in the call's own dtypes, or None if it fails in them."""
        with contextlib.suppress(Exception):
            return self._run(None, CPU)
        return None

    def _run(
        self, precision: torch.dtype | None, device: torch.device, perturbation: Perturbation = no_perturbation
    ) -> ReplayOutputs:
        arguments = self._build_arguments(precision, CPU, perturbation)
        uses_autocast = self._autocast is not None and precision is None
        mode = _ForceCpuAndDtype(precision, perturbation)
        with mode:
            forward_context = torch.autocast("cpu", self._autocast) if uses_autocast else contextlib.nullcontext()
            result = self._function(arguments, forward_context)
        if mode.ran_attention and not self.spec.has(OpFlag.ATTENTION):
            self.spec = as_attention(self.spec)
        return label_outputs(arguments, result)


class _ForceCpuAndDtype(TorchDispatchMode):
    """Keeps every operator of a reference on the CPU and at one precision, and perturbs what each computes.

    A reference may cast to fp32 on the way, create tensors on its device, or use tensors that it was not given.
    """

    def __init__(self, precision: torch.dtype | None, perturbation: Perturbation) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._precision, self._perturbation = precision, perturbation
        self.ran_attention = False

    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        spec, arguments = lookup(func), schema.bind_arguments(func, args, kwargs or {})
        if spec.may_draw(schema.with_defaults(func, arguments)):
            raise NotModelled("its reference draws random numbers; watch it with dropout off")
        if spec.has(OpFlag.COMMUNICATES):
            raise NotModelled("its reference communicates with other ranks")
        self.ran_attention |= spec.has(OpFlag.ATTENTION) or Amplifier.SOFTMAX in spec.amplifies
        args, kwargs = tree_map(self._convert, (args, kwargs or {}))
        result = tree_map(self._convert, func(*args, **kwargs or {}))
        if self._perturbation is no_perturbation:
            return result
        rounds_a_new_tensor = spec.computes and not schema.written_arguments(func) and not spec.is_exact(arguments)
        return tree_map(partial(self._perturbation, INTERMEDIATE), result) if rounds_a_new_tensor else result

    def _convert(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(CPU).to(replay_dtype(value.dtype, self._precision))
        if isinstance(value, torch.dtype):
            return replay_dtype(value, self._precision)
        return CPU if isinstance(value, torch.device) else value
