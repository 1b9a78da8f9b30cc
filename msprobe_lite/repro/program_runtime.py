"""Holds the functions whose source is copied into the reproducer of a compiled graph or a Triton launch.

They use nothing but torch and each other.
"""

import argparse
import contextlib
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def on_device(values: list[Any], device: torch.device) -> list[Any]:
    """Return fresh arguments. A tensor is stored as a dict, with a `filler` if its `values` were too large."""
    generator, arguments = torch.Generator().manual_seed(0), []
    for each in values:
        if isinstance(each, dict):
            shape = [1 if not stride else size for size, stride in zip(each["shape"], each["strides"])]  # noqa: B905
            mean, deviation = each.get("filler", (0.0, 0.0))
            filler = each["values"] if "values" in each else torch.normal(mean, deviation, shape, generator=generator)
            target = "cpu" if each["on_host"] else device
            tensor = torch.empty_strided(shape, each["strides"], dtype=each["dtype"], device=target)
            each = tensor.copy_(filler).expand(each["shape"])
        arguments.append(each)
    return arguments


def run_graph(graph: Callable[..., Any], data: dict[str, Any], device: torch.device) -> torch.Tensor:
    """Run the graph, and return the output or the gradient that was wrong."""
    inputs, gradients = on_device(data["inputs"], device), on_device(data["gradients"], device)
    leaves = [inputs[position].requires_grad_() for position in data["differentiated"]]
    inputs = [each.clone() if position in data["written"] else each for position, each in enumerate(inputs)]
    autocast = torch.autocast(device.type, data["autocast"]) if data["autocast"] else contextlib.nullcontext()
    torch.manual_seed(0)
    with torch.set_grad_enabled(data["is_grad_enabled"]), autocast:
        values = [*graph(*inputs), *inputs]
    if gradients:
        pairs = [(value, each) for value, each in zip(values, gradients) if each is not None]  # noqa: B905
        values = list(torch.autograd.grad([a for a, _ in pairs], leaves, [b for _, b in pairs], allow_unused=True))
        values = [torch.zeros_like(leaf) if each is None else each for each, leaf in zip(values, leaves)]  # noqa: B905
    return torch.as_tensor(values[data["wrong"]]).detach().cpu()


def test_graph(graph: Callable[..., Any], backend: Any, data: dict[str, Any], device: torch.device) -> str:
    """Return how the compiled graph differs from eager code, or "" if that is under half of the recorded difference."""
    if backend is None:
        raise ValueError("set BACKEND in this script to the backend that the run gave to torch.compile")
    if backend == "inductor":  # so that both runs draw the same random numbers
        __import__("torch._inductor.config")._inductor.config.fallback_random = True
    expected, got = run_graph(graph, data, device), run_graph(torch.compile(graph, backend=backend), data, device)
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"got {got.dtype} {list(got.shape)}, expected {expected.dtype} {list(expected.shape)}"
    return difference(got, expected, data["difference"] / 2)


def test_launch(launch: Callable[..., Any], data: dict[str, Any], device: torch.device) -> str:
    """Return how the launch differs from the interpreter, or "" if that is under half of the recorded difference."""
    tensors = on_device(data["inputs"], device)
    launch(tensors)
    return difference(tensors[data["wrong"]].cpu()[data["positions"]], data["expected"], data["difference"] / 2)


def difference(got: torch.Tensor, expected: torch.Tensor, limit: float) -> str:
    """Describe the largest difference if it exceeds `limit`, which is relative to the largest expected value."""
    got, expected = got.to(torch.complex128), expected.to(torch.complex128)
    size = float(expected.abs().nan_to_num(0, 0, 0).max()) or 1.0
    largest = float(((got - expected).abs().nan_to_num(size, size) * expected.isfinite()).max()) / size
    return f"the largest difference is {largest:.3g} of the largest value; the limit is {limit:.3g}" * (largest > limit)


def main(test: Callable[..., str], script: str) -> int:
    """Run the test, and return the exit status."""
    parser = argparse.ArgumentParser(description="Exit status: 1 if the device is wrong, 0 if right, 2 if unknown.")
    parser.add_argument("device", nargs="?", help="by default, the type on which the call was recorded")
    name = parser.parse_args().device
    try:
        data = torch.load(Path(script).with_suffix(".pt"), weights_only=True)
        if (name or data["device"]).startswith("npu") and "npu" not in vars(torch):
            __import__("torch_npu")
        failure = test(data, device := torch.device(name or data["device"]))
    except Exception:
        traceback.print_exc()
        return 2
    print(f"WRONG on {device}: {failure}" if failure else f"right on {device}")
    return int(bool(failure))
