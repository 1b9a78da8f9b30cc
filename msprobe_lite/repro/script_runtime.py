"""Holds the functions whose source is copied into a reproducer, so they use nothing but torch and each other.

Each `check_*` function returns what is wrong with an output, or "" if it is correct. `script_data` describes `data`.
"""

import argparse
import itertools
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def host_storages(data: dict[str, Any]) -> list[torch.Tensor]:
    """Return the inputs' storages on the host: seeded filler, with the recorded values in their places."""
    generator, storages = torch.Generator().manual_seed(0), []
    for filler, shape in data["memories"]:
        length = torch.Size(shape).numel()
        drawn = filler[torch.randint(len(filler), (min(length + 1, 1_000_003),), generator=generator)]
        storages.append(drawn.repeat(length // len(drawn) + 1)[:length].view(shape))
    for storage, layout, at, values in data["recorded"]:
        storages[storage].as_strided(*layout)[tuple(at)] = values
    return storages


def run_once(call: Callable[..., Any], data: dict[str, Any], hosts: list[torch.Tensor], device: Any) -> dict[str, Any]:
    """Make the call on fresh copies of the storages. Return each result, and each input as the call left it."""
    storages = [each.to("cpu" if n in data["on_host"] else device, copy=True) for n, each in enumerate(hosts)]
    outputs = {label: storages[storage].as_strided(*layout) for label, (storage, layout) in data["tensors"].items()}
    results = [call(outputs, device)]
    while any(isinstance(each, (list, tuple)) for each in results):
        results = [item for each in results for item in (each if isinstance(each, (list, tuple)) else [each])]
    for label, (storage, layouts) in data["surrounded"].items():
        outputs[label] = storages[storage].cpu() != hosts[storage]
        for layout in layouts:
            outputs[label].as_strided(*layout).fill_(False)
    return outputs | {f"output {position}": result for position, result in enumerate(results)}


def in_backward(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the call so that it runs on autograd's backward thread, where the device's settings may differ."""

    def wrapped(tensors: dict[str, torch.Tensor], device: Any) -> Any:
        outcomes = []

        def hook(_gradient: torch.Tensor) -> None:
            try:
                outcomes.append(call(tensors, device))
            except Exception as error:
                outcomes.append(error)

        root = torch.zeros((), device=device, requires_grad=True).clone()
        root.register_hook(hook)
        root.backward()
        if isinstance(outcomes[0], Exception):
            raise outcomes[0]
        return outcomes[0]

    return wrapped


def set_reduced_precision(device: torch.device, matmuls: bool, convolutions: bool) -> None:
    """Set the TF32 or HF32 switches as they were when the call was recorded."""
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = matmuls, convolutions
    if device.type == "npu":
        npu = torch.npu  # type: ignore[attr-defined]
        npu.matmul.allow_hf32, npu.conv.allow_hf32 = matmuls, convolutions


def check_layout(got: Any, shape: list[int], dtype: "str | None") -> str:
    """Check the shape, and the dtype if one is given."""
    if got is not None and list(got.shape) == shape and dtype in (None, str(got.dtype).removeprefix("torch.")):
        return ""
    return f"got {got if got is None else (got.dtype, list(got.shape))}, expected {dtype or 'shape'} {shape}"


def check_bounds(got: torch.Tensor, variants: list[tuple[torch.Tensor, torch.Tensor]], at: Any = ()) -> str:
    """Check that the output fits one variant's expected values and bounds. An infinite bound allows any value.

    `at` has the indices of `got` in the full output, for the message.
    """
    fp64 = torch.complex128 if got.is_complex() else torch.float64
    for expected, allowed in variants:
        if expected.dim() and got.shape != expected.shape:
            return f"got shape {list(got.shape)}, expected {list(expected.shape)}"
        actual, wanted = (each.to(fp64) if got.is_floating_point() else each for each in (got, expected))
        error = (got.to(fp64) - expected.to(fp64)).abs()
        wrong = ~((actual == wanted) | (actual.isnan() & wanted.isnan()) | (error < allowed) | allowed.isinf())
        if not wrong.any():
            return ""
    ratios = (error / allowed).nan_to_num(1e300).masked_fill(~wrong, -1)
    index = (ratios == ratios.max()).nonzero()[0].tolist()
    shown = [each.expand(got.shape)[tuple(index)].item() for each in (actual, wanted, allowed)]
    index[: len(at)] = [int(indices.flatten()[position]) for indices, position in zip(at, index)]  # noqa: B905
    where = f"elements off: {int(wrong.sum()):,} of {wrong.numel():,}; worst at {index}"
    return f"{where}: got {shown[0]}, expected {shown[1]}, allowed error {shown[2]:.2g}"


def check_gain(
    got: torch.Tensor, nearest: torch.Tensor, limits: list[tuple[torch.Tensor, float]], sigmas: float
) -> str:
    """Check that errors which are each within their bound do not add up along the result, or along an update."""
    for weights, limit in limits:
        terms = (weights * (got.double() - nearest.double())).nan_to_num(0, 0, 0)
        if abs(total := float(terms.sum())) > max(limit, sigmas * float(terms.norm())):
            return f"taken together, the elements are off by {total:+.2%}; the limit is {limit:.2%}"
    return ""


def check_flips(got: torch.Tensor, counted: torch.Tensor, expected: float, margin: float) -> str:
    """Check how many of the counted coin flips, such as those of dropout, are not zero."""
    if abs((count := int(((got != 0) & counted).sum())) - expected) <= margin:
        return ""
    total = int(counted.sum())
    return f"{count:,} of {total:,} draws are not zero; expected {expected:,.0f}, give or take {margin:,.0f}"


def check_kept(got: torch.Tensor, expected: torch.Tensor, allowed: torch.Tensor) -> str:
    """Check the elements that dropout has kept."""
    return check_bounds(got, [(expected.masked_fill(got == 0, 0), allowed)])


def check_not_again(got: torch.Tensor, recorded: torch.Tensor) -> str:
    """Check that the recorded wrong output does not come back. This is for a rule that bounds cannot express."""
    is_same = got.dtype == recorded.dtype and not check_bounds(got, [(recorded, torch.zeros(()))])
    return "it is the same output that was found wrong" if is_same else ""


def find_failures(outputs: dict[str, Any], expectations: list[Any]) -> list[str]:
    """Run each expectation's `check_*` function, and return a line for each that fails."""
    failures = []
    for label, at, name, arguments in expectations:
        got = None if outputs[label] is None else torch.as_tensor(outputs[label]).detach().cpu()[tuple(at)]
        check = globals()[f"check_{name}"]
        if failure := check(got, *arguments.values(), **({"at": at} if name == "bounds" else {})):
            failures.append(f"{label}: {failure}")
    return failures


def main(call: Callable[..., Any], script: str) -> int:
    """Repeat the call until it is wrong or the runs are used up, and return the exit status."""
    parser = argparse.ArgumentParser(description="Exit status: 1 if the device is wrong, 0 if right, 2 if unknown.")
    parser.add_argument("device", nargs="?", help="by default, the type on which the call was recorded")
    parser.add_argument("--runs", type=int, help="by default 2,000, or as many as fit into 5 s: a fault may be rare")
    options = parser.parse_args()
    try:
        data = torch.load(Path(script).with_suffix(".pt"), weights_only=True)
        if (options.device or data["device"]).startswith("npu") and "npu" not in vars(torch):
            __import__("torch_npu")
        device, hosts = torch.device(options.device or data["device"]), host_storages(data)
        set_reduced_precision(device, *data["reduced"])
        deadline = time.monotonic() + 5
        for run in itertools.count(1):
            if failures := find_failures(run_once(call, data, hosts, device), data["expectations"]):
                print(f"WRONG on {device}, in run {run}", *failures, sep="\n  ")
                return 1
            if run >= (options.runs or 2000) or (not options.runs and time.monotonic() > deadline):
                break
    except Exception:
        traceback.print_exc()
        return 2
    print(f"right on {device}; runs: {run:,}")
    return 0
