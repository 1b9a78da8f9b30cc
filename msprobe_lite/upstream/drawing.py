"""A statistics dump has no tensors. Its calls are made again on a device of ours, with inputs drawn to fit."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.replay import CannotJudge, first_line
from msprobe_lite.operators.names import bare_name
from msprobe_lite.records.call import Call, Snapshot, map_leaves, tensors_in
from msprobe_lite.records.call_codec import is_plain_value
from msprobe_lite.records.origin import Device
from msprobe_lite.upstream import apis
from msprobe_lite.upstream.calls import ARGS, GRADIENTS, KWARGS, OF_ARGUMENTS, ApiCall, readings_of
from msprobe_lite.upstream.tracing import called
from msprobe_lite.upstream.values import snapshot

# `sparse_mode`s that take the upper triangle for a mask, and no other.
_TRIANGULAR_MODES = (2, 3, 4)


def drawn(record: dict[str, Any], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Uniform between `Min` and `Max`, with `Min` first and `Max` last, as upstream draws it."""
    shape = record["shape"]
    ends: list[Any] = [record.get(end) for end in ("Min", "Max")]
    if not math.prod(shape):
        return torch.zeros(shape, dtype=dtype)
    if not all(isinstance(end, int | float) for end in ends):
        raise CannotJudge("the dump has no `Min` and `Max` for one of its inputs")
    values: Tensor
    if dtype.is_floating_point or dtype.is_complex:
        finite = [record.get(f"{name}_except_inf_nan", end) for name, end in zip(("Min", "Max"), ends, strict=True)]
        # Beside a mask's -inf, all that is known is the other end.
        low, high = [end for end in finite * 2 if end is not None and math.isfinite(end)][:2] or ends
        share = torch.rand(shape, generator=generator, dtype=torch.complex128 if dtype.is_complex else torch.float64)
        values = low * (1 - share) + high * share
    else:
        low, high = ends = [int(end) for end in ends]
        values = torch.randint(low, max(min(high, 2**63 - 2), low) + 1, shape, generator=generator)
    flat = values.view(-1)
    flat[0], flat[-1] = ends
    return values.to(dtype)


def with_fitting_inputs(op: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Some operators refuse, or misread, what lies between the least and the greatest value that they were given."""
    args, kwargs = list(arguments[ARGS]), dict(arguments[KWARGS])
    if bare_name(op) in ("cross_entropy", "nll_loss"):
        holder: Any
        holder, key = (kwargs, "target") if "target" in kwargs else (args, 1)
        holder[key] = replace(holder[key], values=holder[key].values.clamp(min=0))
    if kwargs.get("sparse_mode") in _TRIANGULAR_MODES and isinstance(mask := kwargs.get("atten_mask"), Snapshot):
        kwargs["atten_mask"] = replace(mask, values=torch.ones_like(mask.values).triu(1))
    return arguments | {ARGS: args, KWARGS: kwargs}


@dataclass(frozen=True)
class Bench:
    """The device under test."""

    device: torch.device
    description: Device

    def run(self, call: Call) -> Call:
        """The call's result says what its forward gave in the dump. In its place comes what the device gives now."""
        incoming = next(filter(None, call.arguments.get(GRADIENTS) or ()), None)
        forward = replace(call, arguments={part: call.arguments[part] for part in (ARGS, KWARGS)})
        found, failures = [], []
        for api in readings_of(forward):
            for function in self._functions(call.op):
                try:
                    found.append(self._outcome(function, api, incoming))
                except Exception as error:
                    failures.append(first_line(error))
        if not found:
            raise CannotJudge(f"it fails on {self.device} with inputs drawn from its statistics: {failures[0]}")
        _, results = max(found, key=lambda outcome: outcome[0])
        arguments = map_leaves(
            self._copied, forward.arguments | ({GRADIENTS: [incoming], OF_ARGUMENTS: True} if incoming else {})
        )
        return replace(call, device=self.description, arguments=arguments, result=map_leaves(self._copied, results))

    def _functions(self, op: str) -> list[apis.Function]:
        if (fused := apis.fused_operator(op)) is None:
            return apis.functions_named(op)
        space, name, _ = fused[0].split(".")
        if (function := getattr(getattr(torch.ops, space), name, None)) is None:
            raise CannotJudge("only torch_npu has this operator; give --device npu")
        return [function]

    def _outcome(self, function: apis.Function, api: ApiCall, incoming: Snapshot | None) -> tuple[bool, list[Any]]:
        """Whether the outputs have the shapes that the dump has, and they or else the arguments' gradients."""
        due, inputs = api.result_dtype, {each: each.tensor().to(self.device) for each in api.tensors}
        leaves = [inputs[each].requires_grad_() for each in api.tensors if each.requires_grad and incoming]
        if not inputs:  # a factory is told where to make its result
            api = replace(api, kwargs=api.kwargs | {"device": self.device})
        # The dump has the arguments as they were before autocast.
        autocast = _autocast_dtype(due, {each.dtype for each in inputs})
        with torch.autocast(self.device.type, autocast or torch.bfloat16, enabled=autocast is not None):
            outputs = called(function, api, lambda each: inputs[each].clone())
        shapes = [tuple(each.shape) for each in tensors_in(outputs)]
        fits = shapes == [each.shape for each in api.results if isinstance(each, Snapshot)]
        if incoming is None:
            return fits, outputs
        first = tensors_in(outputs)[0]
        return fits, list(torch.autograd.grad(first, leaves, incoming.tensor().to(first), allow_unused=True))

    def _copied(self, value: Any) -> Any:
        if isinstance(value, Snapshot):
            return replace(value, device=self.device.type)
        if isinstance(value, Tensor) and value.layout == torch.strided:
            return snapshot(value, self.device.type)
        if not is_plain_value(value):
            raise CannotJudge(f"a record cannot carry its {type(value).__name__}")
        return value


def _autocast_dtype(result: torch.dtype | None, given: set[torch.dtype]) -> torch.dtype | None:
    """Autocast does no harm to a function that it does not cover."""
    narrow = given & {torch.float16, torch.bfloat16}
    if result in (torch.float16, torch.bfloat16):
        return result if any(dtype.is_floating_point and dtype != result for dtype in given) else None
    return next(iter(narrow), None) if result == torch.float32 else None
