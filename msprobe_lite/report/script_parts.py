"""The text of a reproducer is put together from these functions, so they use nothing but torch and each other."""

import argparse
import itertools
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def host_memories(data: dict[str, Any]) -> list[torch.Tensor]:
    """Seeded filler, with the recorded values in their places."""
    generator, memories = torch.Generator().manual_seed(0), []
    for filler, shape in data["memories"]:
        length = torch.Size(shape).numel()
        drawn = filler[torch.randint(len(filler), (min(length + 1, 1_000_003),), generator=generator)]
        memories.append(drawn.repeat(length // len(drawn) + 1)[:length].view(shape))
    for memory, layout, at, values in data["recorded"]:
        memories[memory].as_strided(*layout)[tuple(at)] = values
    return memories


def run_once(call: Callable[..., Any], data: dict[str, Any], hosted: list[torch.Tensor], device: Any) -> dict[str, Any]:
    """Each result, and each input as the call left it."""
    memories = [each.to("cpu" if n in data["on_host"] else device, copy=True) for n, each in enumerate(hosted)]
    outputs = {label: memories[memory].as_strided(*layout) for label, (memory, layout) in data["tensors"].items()}
    results = [call(outputs, device)]
    while any(isinstance(each, (list, tuple)) for each in results):
        results = [item for each in results for item in (each if isinstance(each, (list, tuple)) else [each])]
    for label, (memory, layouts) in data["surrounded"].items():
        outputs[label] = memories[memory].cpu() != hosted[memory]
        for layout in layouts:
            outputs[label].as_strided(*layout).fill_(False)
    return outputs | {f"output {position}": result for position, result in enumerate(results)}


def in_backward(call: Callable[..., Any]) -> Callable[..., Any]:
    """Backward has a thread of its own, on which a device may be set otherwise."""

    def inside(tensors: dict[str, torch.Tensor], device: Any) -> Any:
        ends = []

        def hook(_gradient: torch.Tensor) -> None:
            try:
                ends.append(call(tensors, device))
            except Exception as error:
                ends.append(error)

        start = torch.zeros((), device=device, requires_grad=True).clone()
        start.register_hook(hook)
        start.backward()
        if isinstance(ends[0], Exception):
            raise ends[0]
        return ends[0]

    return inside


def set_switches(device: torch.device, reduced_products: bool, reduced_convolutions: bool) -> None:
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = reduced_products
        torch.backends.cudnn.allow_tf32 = reduced_convolutions
    if device.type == "npu":
        npu = torch.npu  # type: ignore[attr-defined]
        npu.matmul.allow_hf32, npu.conv.allow_hf32 = reduced_products, reduced_convolutions


def layout(got: Any, shape: list[int], dtype: "str | None") -> str:
    if got is not None and list(got.shape) == shape and dtype in (None, str(got.dtype).removeprefix("torch.")):
        return ""
    return f"got {got if got is None else (got.dtype, list(got.shape))}, expected {dtype or 'shape'} {shape}"


def bounds(got: torch.Tensor, readings: list[tuple[torch.Tensor, torch.Tensor]], at: Any = ()) -> str:
    """It is right if it fits one of the readings. An infinite bound lets an element be anything."""
    wide = torch.complex128 if got.is_complex() else torch.float64
    for expected, allowed in readings:
        if expected.dim() and got.shape != expected.shape:
            return f"got shape {list(got.shape)}, expected {list(expected.shape)}"
        one, other = (each.to(wide) if got.is_floating_point() else each for each in (got, expected))
        error = (got.to(wide) - expected.to(wide)).abs()
        wrong = ~((one == other) | (one.isnan() & other.isnan()) | (error < allowed) | allowed.isinf())
        if not wrong.any():
            return ""
    worst = (error / allowed).nan_to_num(1e300).masked_fill(~wrong, -1)
    index = (worst == worst.max()).nonzero()[0].tolist()
    shown = [each.expand(got.shape)[tuple(index)].item() for each in (one, other, allowed)]
    index[: len(at)] = [int(line.flatten()[position]) for line, position in zip(at, index)]  # noqa: B905
    where = f"elements off: {int(wrong.sum()):,} of {wrong.numel():,}; worst at {index}"
    return f"{where}: got {shown[0]}, expected {shown[1]}, allowed error {shown[2]:.2g}"


def gain(got: torch.Tensor, nearest: torch.Tensor, limits: list[tuple[torch.Tensor, float]], sigmas: float) -> str:
    """Errors that are each within their bound must not add up along the result, or along an update."""
    for weights, limit in limits:
        terms = (weights * (got.double() - nearest.double())).nan_to_num(0, 0, 0)
        if abs(total := float(terms.sum())) > max(limit, sigmas * float(terms.norm())):
            return f"taken together, the elements are off by {total:+.2%}; the limit is {limit:.2%}"
    return ""


def flips(got: torch.Tensor, counted: torch.Tensor, due: float, limit: float) -> str:
    if abs((ones := int(((got != 0) & counted).sum())) - due) <= limit:
        return ""
    return f"{ones:,} of {int(counted.sum()):,} draws are not zero; expected {due:,.0f}, give or take {limit:,.0f}"


def kept(got: torch.Tensor, expected: torch.Tensor, allowed: torch.Tensor) -> str:
    return bounds(got, [(expected.masked_fill(got == 0, 0), allowed)])


def not_again(got: torch.Tensor, recorded: torch.Tensor) -> str:
    """Bounds cannot express the rule that the recorded output broke."""
    is_same = got.dtype == recorded.dtype and not bounds(got, [(recorded, torch.zeros(()))])
    return "it is the very output that was judged wrong" if is_same else ""


def complaints(outputs: dict[str, Any], expectations: list[Any]) -> list[str]:
    found = []
    for label, at, name, given in expectations:
        got = None if outputs[label] is None else torch.as_tensor(outputs[label]).detach().cpu()[tuple(at)]
        if complaint := globals()[name](got, **given, **({"at": at} if name == "bounds" else {})):
            found.append(f"{label}: {complaint}")
    return found


def main(call: Callable[..., Any], script: str) -> int:
    parser = argparse.ArgumentParser(description="Exit status: 1 if the device is wrong, 0 if right, 2 if unknown.")
    parser.add_argument("device", nargs="?", help="by default, the type on which the call was recorded")
    parser.add_argument("--runs", type=int, help="by default 2,000, or as many as fit into 5 s: a fault may be rare")
    options = parser.parse_args()
    try:
        data = torch.load(Path(script).with_suffix(".pt"), weights_only=True)
        if (options.device or data["device"]).startswith("npu") and "npu" not in vars(torch):
            __import__("torch_npu")
        device, hosted = torch.device(options.device or data["device"]), host_memories(data)
        set_switches(device, *data["reduced"])
        end = time.monotonic() + 5
        for run in itertools.count(1):
            if found := complaints(run_once(call, data, hosted, device), data["expectations"]):
                print(f"WRONG on {device}, in run {run}", *found, sep="\n  ")
                return 1
            if run >= (options.runs or 2000) or (not options.runs and time.monotonic() > end):
                break
    except Exception:
        traceback.print_exc()
        return 2
    print(f"right on {device}; runs: {run:,}")
    return 0
