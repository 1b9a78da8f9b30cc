"""Runs the reference of an operator call on the live tensors of the training process."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from msprobe_lite.bench_functions.results import NotModelled
from msprobe_lite.capture import devices
from msprobe_lite.capture.composites import are_plain
from msprobe_lite.capture.kernel import Kernel, Kwargs
from msprobe_lite.capture.torch_compat.redispatching import has_kernel
from msprobe_lite.operators import schema
from msprobe_lite.operators.libraries import operator_with_cpu_kernel, python_kernel_key
from msprobe_lite.operators.schema import Overload
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.records.tree import tensors_in


def run_reference(kernel: Kernel, arguments: Kwargs) -> tuple[Kwargs, Any]:
    """Run a call's reference on wider copies of its arguments. Return those copies, and its result.

    A reference in plain torch runs on the call's device. For any other operator, the reference is the CPU's kernel.

    Raises:
        NotModelled: The call has no reference that can be run here.
    """
    spec, tensors = kernel.spec, tensors_in(arguments)
    device = devices.device_of(tensors, None)
    if kernel.communicates or spec.may_draw(arguments):
        raise NotModelled("it communicates" if kernel.communicates else "it draws random numbers")
    if not are_plain(tensors):
        raise NotModelled("it takes a sparse tensor or a tensor subclass")
    function: Callable[[Kwargs], Any]
    if (reference := spec.reference) is not None:
        function = partial(reference, variant=next(iter(reference.variants(arguments)), ""))
    elif devices.is_capturing_graph(device):
        raise NotModelled("its reference runs on the CPU, which a graph cannot capture")
    else:
        function, device = _cpu_kernel(kernel, device), devices.CPU
    has_16_bits = any(each.is_floating_point() and each.element_size() < 4 for each in tensors)
    precision = torch.float64 if device.type == "cpu" and not has_16_bits else torch.float32
    keeps_dtypes = (spec.is_exact(arguments) and reference is None) or spec.has(OpFlag.DEPENDS_ON_DTYPE)
    copies: dict[int, Tensor] = {}

    def convert(value: Any) -> Any:
        if isinstance(value, torch.dtype) and value.is_floating_point and not keeps_dtypes:
            return max(value, precision, key=lambda dtype: dtype.itemsize)
        if isinstance(value, Tensor) and id(value) not in copies:
            target = value.device if value.is_cpu else device
            copies[id(value)] = value.detach().to(target, copy=True).to(convert(value.dtype))
        return device if isinstance(value, torch.device) else copies.get(id(value), value)

    widened = tree_map(convert, arguments | dict.fromkeys(arguments.keys() & {"half_to_float", "non_blocking"}, False))
    return widened, function(widened)


def _cpu_kernel(kernel: Kernel, device: torch.device) -> Callable[[Kwargs], Any]:
    op = kernel.op
    if not kernel.is_aten:
        if device.type == "cpu" or operator_with_cpu_kernel(kernel.name, device.type) is None:
            raise NotModelled("it has no reference; @msprobe_lite.bench registers one")
    elif kernel.spec.has(OpFlag.UNSAFE_TO_REPLAY | OpFlag.READS_STORAGE):
        raise NotModelled("it cannot be run on copies")
    elif python_kernel_key(op, "cpu") is not None:
        return partial(_run_without_override, op)
    return partial(schema.call_by_name, op)


def _run_without_override(op: Overload, arguments: Kwargs) -> Any:
    """Run torch's own CPU code for an operator whose CPU kernel a library has overridden."""
    from torch._decomp import decomposition_table

    args, kwargs = schema.to_args_kwargs(op, arguments)
    packet, inputs = op.overloadpacket, [(each.name, str(each.type)) for each in op._schema.arguments]
    for other in (getattr(packet, name) for name in packet.overloads()):
        taken = [(each.name, str(each.type)) for each in other._schema.arguments if not each.is_out]
        outs = [each.name for each in other._schema.arguments if each.is_out]
        if outs and taken == inputs and has_kernel(other, "CPU") and python_kernel_key(other, "cpu") is None:
            layouts = schema.call_by_name(op, tree_map_only(Tensor, lambda each: each.to("meta"), arguments))
            empty = [torch.empty_like(each, device="cpu") for each in tensors_in(layouts)]
            return other(*args, **kwargs, **dict(zip(outs, empty, strict=True)))
    if op not in decomposition_table:
        raise NotModelled("its CPU kernel, which is its reference, has been overridden")
    return decomposition_table[op](*args, **kwargs)
