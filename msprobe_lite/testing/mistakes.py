"""Provides two mistakes that no kernel has made: a wrong compiler, and a port with a wrong backward.

`python -m msprobe_lite.testing.mistakes` trains the port.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn


class Classifier(nn.Module):
    """Applies two linear layers, with an activation between them. Its weights are seeded."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.hidden, self.activation, self.head = nn.Linear(16, 32), activation, nn.Linear(32, 4)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the logits of four classes."""
        activated = self.activation(self.hidden(inputs))
        logits: Tensor = self.head(activated)
        return logits


def train(model: nn.Module, steps: int, *, with_optimizer: bool = True) -> list[float]:
    """Train the model on its own device to find the largest of its first four inputs, and return the losses."""
    weights, generator, losses = list(model.parameters()), torch.Generator().manual_seed(0), []
    update = torch.optim.SGD(weights, lr=1.0).step if with_optimizer else partial(_descend, weights)
    for _ in range(steps):
        inputs = torch.randn(64, 16, generator=generator)
        labels = inputs[:, :4].argmax(-1)
        loss = nn.functional.cross_entropy(model(inputs.to(weights[0].device)), labels.to(weights[0].device))
        model.zero_grad()
        loss.backward()
        update()
        losses.append(loss.item())
    return losses


def _descend(weights: list[Any]) -> None:
    with torch.no_grad():
        for weight in weights:
            weight.sub_(weight.grad)


def gelu_as_silu(graph: fx.GraphModule, _example_inputs: list[Tensor]) -> fx.GraphModule:
    """Compile a graph for `torch.compile`, and wrongly replace each gelu with the similar silu."""
    for node in graph.graph.nodes:
        is_module = node.op == "call_module" and isinstance(graph.get_submodule(node.target), nn.GELU)
        if is_module or node.target is nn.functional.gelu:
            node.op, node.target, node.kwargs = "call_function", nn.functional.silu, {}
    graph.recompile()
    return graph


class SwishFunction(torch.autograd.Function):
    """Computes `x * sigmoid(x)`. Its backward lacks the second term of the product rule."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        """Return the right result."""
        ctx.save_for_backward(gate := x.sigmoid())
        return x * gate

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        """Return a wrong gradient."""
        gate: Tensor = ctx.saved_tensors[0]
        return gradient * gate


class Swish(nn.Module):
    """Applies `SwishFunction`."""

    def forward(self, x: Tensor) -> Tensor:
        """Return `x * sigmoid(x)`."""
        result: Tensor = SwishFunction.apply(x)  # type: ignore[no-untyped-call]
        return result


if __name__ == "__main__":
    # An optimizer would import torch's compiler, which doubles the time of so short a run.
    print(f"loss {train(Classifier(Swish()), 20, with_optimizer=False)[-1]:.3f}")
