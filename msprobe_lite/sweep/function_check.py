"""Captures a user's `--function` as one call, with the case's own operator as its reference.

The function's kernels may bypass the dispatcher, so its calls cannot be checked one by one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from msprobe_lite.capture.devices import CPU
from msprobe_lite.capture.snapshot.call import CallSnapshot
from msprobe_lite.records.call import Call
from msprobe_lite.sweep.cases import Case
from msprobe_lite.sweep.implementation import PreparedCase, gradients


class FunctionCall(NamedTuple):
    """One captured run of the user's function, forward or backward."""

    call: Call
    # Takes the call's tensors by name, and returns the results that the call should have.
    reference: Callable[[dict[str, Tensor]], list[Any]]
    # What messages call each result.
    result_names: list[str]


def capture_forward(case: Case, prepared: PreparedCase, header: Call) -> FunctionCall:
    """Run the forward pass, and copy its inputs and outputs into `header`."""
    inputs = _named_inputs(prepared)

    def reference(tensors: dict[str, Tensor]) -> list[Any]:
        with torch.no_grad():
            return _reference_outputs(case, [tensors[name] for name in inputs])

    snapshot = CallSnapshot(header, inputs)
    prepared.forward()
    names = [f"output {position}" for position in range(len(prepared.outputs))]
    return FunctionCall(snapshot.finish(prepared.outputs), reference, names)


def capture_backward(case: Case, prepared: PreparedCase, header: Call) -> FunctionCall:
    """Run the backward pass, and copy its inputs, the incoming gradients and the results into `header`."""
    inputs = _named_inputs(prepared)
    differentiable = [name for name, tensor in inputs.items() if tensor.requires_grad]
    grad_names = {position: f"the gradient of output {position}" for position in prepared.grad_outputs}

    def reference(tensors: dict[str, Tensor]) -> list[Any]:
        with torch.enable_grad():
            copies = {name: tensors[name].detach().requires_grad_(name in differentiable) for name in inputs}
            outputs = _reference_outputs(case, list(copies.values()))
            grad_outputs = {position: tensors[name] for position, name in grad_names.items()}
            leaves = [copies[name] for name in differentiable]
            return _zeros_for_unused(gradients(outputs, grad_outputs, leaves), leaves)

    named_grad_outputs = {name: prepared.grad_outputs[position] for position, name in grad_names.items()}
    snapshot = CallSnapshot(header, inputs | named_grad_outputs)
    results = _zeros_for_unused(prepared.backward(), [inputs[name] for name in differentiable])
    return FunctionCall(snapshot.finish(results), reference, [f"the gradient of `{name}`" for name in differentiable])


def _named_inputs(prepared: PreparedCase) -> dict[str, Tensor]:
    return {f"input {position}": tensor for position, tensor in enumerate(prepared.inputs)}


def _reference_outputs(case: Case, tensors: list[Tensor]) -> list[Any]:
    return tree_flatten(case.bind(case.function, tensors, CPU)())[0]


def _zeros_for_unused(grads: list[Tensor | None], leaves: list[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(leaf) if grad is None else grad for grad, leaf in zip(grads, leaves, strict=True)]
