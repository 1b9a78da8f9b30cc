"""Describes the candidate or the baseline of a sweep, and runs one case on it, forward and backward."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from msprobe_lite.capture.torch_compat.versions import device_module
from msprobe_lite.sweep import generators
from msprobe_lite.sweep.cases import Case, Operand


@dataclass(frozen=True)
class Implementation:
    """One way to compute the cases: the candidate or the baseline."""

    name: str
    device: torch.device
    # If given, it is called in place of the case's own function.
    function: Callable[..., Any] | None = None
    # Returns a context in which kernels are overridden, by a library or by an injected fault.
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    def synchronize(self) -> None:
        """Wait for every stream of the device, since a kernel may use a stream of its own."""
        if self.device.type != "cpu":
            device_module(self.device.type).synchronize(self.device)


class PreparedCase:
    """A case whose inputs have been allocated on an implementation's device.

    Call `forward`, then `generate_grad_outputs`, and then `backward` if there is one. The caller enters the context.
    """

    def __init__(self, case: Case, implementation: Implementation) -> None:
        self.inputs = case.make_tensors(implementation.device)
        self.call = case.bind(implementation.function or case.function, self.inputs, implementation.device)
        self.outputs: list[Any] = []
        # By the position of each output that needs one.
        self.grad_outputs: dict[int, Tensor] = {}

    def forward(self) -> None:
        """Run the call, and keep its results in `outputs` as a flat list."""
        self.outputs = tree_flatten(self.call())[0]

    def generate_grad_outputs(self) -> bool:
        """Make the incoming gradients, and return whether there is a backward pass.

        They are random, because a gradient of ones would hide a kernel that ignores it.
        """
        generator = torch.Generator().manual_seed(1)
        self.grad_outputs = {
            position: Operand(tuple(output.shape), output.dtype, generators.normal()).make(output.device, generator)
            for position, output in enumerate(self.outputs)
            if isinstance(output, Tensor) and output.requires_grad
        }
        return bool(self.grad_outputs) and any(tensor.requires_grad for tensor in self.inputs)

    def backward(self) -> list[Tensor | None]:
        """Return the gradient of each differentiable input. This may be called many times."""
        return gradients(self.outputs, self.grad_outputs, [tensor for tensor in self.inputs if tensor.requires_grad])


def gradients(outputs: list[Any], grad_outputs: dict[int, Tensor], leaves: list[Tensor]) -> list[Tensor | None]:
    """Return the gradient of each leaf, or None for one that is unused. The graph is kept."""
    roots = [outputs[position] for position in grad_outputs]
    return list(torch.autograd.grad(roots, leaves, list(grad_outputs.values()), retain_graph=True, allow_unused=True))
