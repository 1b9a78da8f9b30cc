"""A way to compute a case, and one case made ready on it."""

import contextlib
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from msprobe_lite.capture.snapshots import unobserved
from msprobe_lite.sweep import fills
from msprobe_lite.sweep.cases import Case, Operand


@dataclass(frozen=True)
class Side:
    """The candidate or the baseline."""

    name: str
    device: torch.device
    # In place of the case's own.
    function: Callable[..., Any] | None = None
    # Within it, kernels are overridden.
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    def wait(self) -> None:
        """For every stream, since a kernel may use one of its own."""
        if self.device.type != "cpu":
            getattr(torch, self.device.type).synchronize(self.device)


def still_computes(device: torch.device) -> bool:
    """Returns whether the device gets a new sum right. After a failure, an NPU drops every launch in silence."""
    terms = random.Random().sample(range(1, 1 << 20), 4)
    try:
        with unobserved():
            return torch.tensor(terms, dtype=torch.float32, device="cpu").to(device).sum().item() == sum(terms)
    except RuntimeError:
        return False


class Trial:
    def __init__(self, case: Case, side: Side) -> None:
        self.inputs = case.tensors(side.device)
        self.call = case.bound(side.function or case.function, self.inputs, side.device)
        self.outputs: list[Any] = []
        self.incoming: dict[int, Tensor] = {}

    def forward(self) -> None:
        self.outputs = tree_flatten(self.call())[0]

    def draw_gradients(self) -> bool:
        """Returns whether there is a backward pass. A gradient of ones would hide a kernel that ignores it."""
        generator = torch.Generator().manual_seed(1)
        self.incoming = {
            position: Operand(tuple(output.shape), output.dtype, fills.normal()).make(output.device, generator)
            for position, output in enumerate(self.outputs)
            if isinstance(output, Tensor) and output.requires_grad
        }
        return bool(self.incoming) and any(tensor.requires_grad for tensor in self.inputs)

    def backward(self) -> list[Tensor | None]:
        return gradients(self.outputs, self.incoming, [tensor for tensor in self.inputs if tensor.requires_grad])


def gradients(outputs: list[Any], incoming: dict[int, Tensor], leaves: list[Tensor]) -> list[Tensor | None]:
    roots = [outputs[position] for position in incoming]
    return list(torch.autograd.grad(roots, leaves, list(incoming.values()), retain_graph=True, allow_unused=True))
