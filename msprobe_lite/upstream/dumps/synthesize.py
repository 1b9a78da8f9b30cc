"""Runs the calls of a statistics dump again on a local device, with random inputs that fit the recorded statistics."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.errors import CannotCheck
from msprobe_lite.operators.names import bare_name
from msprobe_lite.records.call import Call, TensorSnapshot
from msprobe_lite.records.codec.call import is_plain_value
from msprobe_lite.records.metadata import DeviceInfo
from msprobe_lite.records.tree import map_leaves, tensors_in
from msprobe_lite.upstream.api import resolve
from msprobe_lite.upstream.api.call import ARGS, ARGUMENT_GRADIENTS, GRADIENTS, KWARGS, ApiCall, parse_api_call
from msprobe_lite.upstream.api.tensors import to_snapshot
from msprobe_lite.upstream.api.trace import call_api
from msprobe_lite.util.text import first_line

# These values of `sparse_mode` accept only the upper triangle as a mask.
_TRIANGULAR_MODES = (2, 3, 4)


def synthesize_tensor(record: dict[str, Any], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Return uniform values between `Min` and `Max`. As in upstream, `Min` is first and `Max` is last."""
    shape = record["shape"]
    ends: list[Any] = [record.get(end) for end in ("Min", "Max")]
    if not math.prod(shape):
        return torch.zeros(shape, dtype=dtype)
    if not all(isinstance(end, int | float) for end in ends):
        raise CannotCheck("the dump has no `Min` and `Max` for one of its inputs")
    values: Tensor
    if dtype.is_floating_point or dtype.is_complex:
        finite = [record.get(f"{name}_except_inf_nan", end) for name, end in zip(("Min", "Max"), ends, strict=True)]
        # If one end is a mask's -inf, only the other end is known.
        low, high = [end for end in finite * 2 if end is not None and math.isfinite(end)][:2] or ends
        fraction = torch.rand(shape, generator=generator, dtype=torch.complex128 if dtype.is_complex else torch.float64)
        values = low * (1 - fraction) + high * fraction
    else:
        low, high = ends = [int(end) for end in ends]
        values = torch.randint(low, max(min(high, 2**63 - 2), low) + 1, shape, generator=generator)
    flat = values.view(-1)
    flat[0], flat[-1] = ends
    return values.to(dtype)


def make_inputs_valid(op: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Correct the random inputs of operators that do not accept every value between `Min` and `Max`."""
    args, kwargs = list(arguments[ARGS]), dict(arguments[KWARGS])
    if bare_name(op) in ("cross_entropy", "nll_loss"):
        holder: Any
        holder, key = (kwargs, "target") if "target" in kwargs else (args, 1)
        holder[key] = replace(holder[key], values=holder[key].values.clamp(min=0))
    if kwargs.get("sparse_mode") in _TRIANGULAR_MODES and isinstance(mask := kwargs.get("atten_mask"), TensorSnapshot):
        kwargs["atten_mask"] = replace(mask, values=torch.ones_like(mask.values).triu(1))
    return arguments | {ARGS: args, KWARGS: kwargs}


@dataclass(frozen=True)
class DumpRunner:
    """Runs API calls on the device under test."""

    device: torch.device
    description: DeviceInfo

    def run(self, call: Call) -> Call:
        """Return the call with the device's results in place of the dump's placeholders."""
        incoming = next(filter(None, call.arguments.get(GRADIENTS) or ()), None)
        forward = replace(call, arguments={part: call.arguments[part] for part in (ARGS, KWARGS)})
        found, failures = [], []
        for api in parse_api_call(forward):
            for function in self._functions(call.op):
                try:
                    found.append(self._run_function(function, api, incoming))
                except Exception as error:
                    failures.append(first_line(error))
        if not found:
            raise CannotCheck(f"it fails on {self.device} with inputs drawn from its statistics: {failures[0]}")
        _, results = max(found, key=lambda outcome: outcome[0])
        arguments = map_leaves(
            self._to_record, forward.arguments | ({GRADIENTS: [incoming], ARGUMENT_GRADIENTS: True} if incoming else {})
        )
        return replace(call, device=self.description, arguments=arguments, result=map_leaves(self._to_record, results))

    def _functions(self, op: str) -> list[resolve.Function]:
        if (fused := resolve.find_fused_operator(op)) is None:
            return resolve.find_functions(op)
        space, name, _ = fused[0].split(".")
        if (function := getattr(getattr(torch.ops, space), name, None)) is None:
            raise CannotCheck("only torch_npu has this operator; give --device npu")
        return [function]

    def _run_function(
        self, function: resolve.Function, api: ApiCall, incoming: TensorSnapshot | None
    ) -> tuple[bool, list[Any]]:
        """Return whether the outputs have the dumped shapes, and the outputs or the arguments' gradients."""
        recorded_dtype, inputs = api.result_dtype, {each: each.tensor().to(self.device) for each in api.tensors}
        leaves = [inputs[each].requires_grad_() for each in api.tensors if each.requires_grad and incoming]
        if not inputs:  # a factory function needs to be told the device
            api = replace(api, kwargs=api.kwargs | {"device": self.device})
        # The dump has the arguments as they were before autocast.
        autocast = _autocast_dtype(recorded_dtype, {each.dtype for each in inputs})
        with torch.autocast(self.device.type, autocast or torch.bfloat16, enabled=autocast is not None):
            outputs = call_api(function, api, lambda each: inputs[each].clone())
        shapes = [tuple(each.shape) for each in tensors_in(outputs)]
        fits = shapes == [each.shape for each in api.results if isinstance(each, TensorSnapshot)]
        if incoming is None:
            return fits, outputs
        first = tensors_in(outputs)[0]
        return fits, list(torch.autograd.grad(first, leaves, incoming.tensor().to(first), allow_unused=True))

    def _to_record(self, value: Any) -> Any:
        if isinstance(value, TensorSnapshot):
            return replace(value, device=self.device.type)
        if isinstance(value, Tensor) and value.layout == torch.strided:
            return to_snapshot(value, self.device.type)
        if not is_plain_value(value):
            raise CannotCheck(f"its {type(value).__name__} cannot be captured")
        return value


def _autocast_dtype(result: torch.dtype | None, given: set[torch.dtype]) -> torch.dtype | None:
    """Return the dtype of the autocast that explains these dtypes, or None.

    Autocast does not change a function that it does not cover, so a wrong guess is harmless.
    """
    low_precision = given & {torch.float16, torch.bfloat16}
    if result in (torch.float16, torch.bfloat16):
        return result if any(dtype.is_floating_point and dtype != result for dtype in given) else None
    return next(iter(low_precision), None) if result == torch.float32 else None
