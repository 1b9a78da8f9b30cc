"""A function that stands in for the operator. Its kernels may bypass the dispatcher, so it is judged as a whole."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from msprobe_lite.capture.snapshots import Copier
from msprobe_lite.records.call import Call
from msprobe_lite.sweep.cases import CPU, Case
from msprobe_lite.sweep.sides import Trial, gradients

# Is given a call's tensors by name, and returns what the call should have.
Original = Callable[[dict[str, Tensor]], list[Any]]


def forward_of(case: Case, trial: Trial, call: Call) -> tuple[Call, Original, list[str]]:
    """Runs it. Returns the call, how to recompute it, and the names of its results."""
    inputs = _named(trial)

    def original(tensors: dict[str, Tensor]) -> list[Any]:
        with torch.no_grad():
            return _outputs(case, [tensors[name] for name in inputs])

    copier = Copier(inputs)
    trial.forward()
    return _taken(call, copier, trial.outputs), original, [f"output {place}" for place in range(len(trial.outputs))]


def backward_of(case: Case, trial: Trial, call: Call) -> tuple[Call, Original, list[str]]:
    inputs = _named(trial)
    wanted = [name for name, tensor in inputs.items() if tensor.requires_grad]
    incoming = {place: f"the gradient of output {place}" for place in trial.incoming}

    def original(tensors: dict[str, Tensor]) -> list[Any]:
        with torch.enable_grad():
            given = {name: tensors[name].detach().requires_grad_(name in wanted) for name in inputs}
            outputs, leaves = _outputs(case, list(given.values())), [given[name] for name in wanted]
            return _or_zeros(gradients(outputs, {n: tensors[name] for n, name in incoming.items()}, leaves), leaves)

    copier = Copier(inputs | {name: trial.incoming[place] for place, name in incoming.items()})
    results = _or_zeros(trial.backward(), [inputs[name] for name in wanted])
    return _taken(call, copier, results), original, [f"the gradient of `{name}`" for name in wanted]


def _named(trial: Trial) -> dict[str, Tensor]:
    return {f"input {position}": tensor for position, tensor in enumerate(trial.inputs)}


def _outputs(case: Case, tensors: list[Tensor]) -> list[Any]:
    return tree_flatten(case.bound(case.function, tensors, CPU)())[0]


def _or_zeros(found: list[Tensor | None], leaves: list[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(leaf) if each is None else each for each, leaf in zip(found, leaves, strict=True)]


def _taken(call: Call, copier: Copier, results: list[Any]) -> Call:
    copied, changed = copier.after(results)
    return replace(call, arguments=copier.arguments, result=copied, changed=changed)
