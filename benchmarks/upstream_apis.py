"""Checks the APIs that mindstudio-probe wraps, healthy and tampered with, on torch's own sample inputs.

    python benchmarks/upstream_apis.py .venv/upstream/8.1.2 [--device cuda --check-on cuda] [--samples 4] [--only NAME]

Each call is made in two ways: by the device's kernels, and in fp32 with one rounding, as a fused kernel
does. It is checked as a client sends it, as a dump holds its gradients, and as 8.1.2 sends its backward operators.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import yaml
from harness import start_worker
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from msprobe_lite.records.result import Status

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.upstream import check_dumped, check_sent

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def database():
    """Once it is imported, torch lets nobody turn TF32 off."""
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def on_tensors(function, values):
    return tree_map(lambda value: function(value) if isinstance(value, torch.Tensor) else value, values)


def apis_of(info, wrapped):
    name = info.name
    if (short := name.removeprefix("nn.functional.")) != name:
        return [(f"Functional.{short}", getattr(torch.nn.functional, short))] if short in wrapped["functional"] else []
    found = []
    if name in wrapped["torch"]:
        owner, _, short = name.rpartition(".")
        found.append((f"Torch.{short}", getattr(torch.linalg if owner else torch, short)))
    if name in wrapped["tensor"] and hasattr(torch.Tensor, name):
        found.append((f"Tensor.{name}", getattr(torch.Tensor, name)))
    return found


def rounding_once(function, args, kwargs, native):
    wide_args, wide_kwargs = on_tensors(lambda t: t.float() if t.is_floating_point() else t.clone(), (args, kwargs))
    wide = tree_leaves(function(*wide_args, **wide_kwargs))
    pairs = zip(wide, tree_leaves(native), strict=True)
    return [own.to(like.dtype) if isinstance(own, torch.Tensor) else own for own, like in pairs]


def tampered(results):
    """One element of the first result is off by the result's size. None if there is none to change."""
    first, *rest = tree_leaves(results)
    if not isinstance(first, torch.Tensor) or not first.numel() or not first.isfinite().all():
        return None
    flat = first.detach().flatten().clone()
    flat[-1] = ~flat[-1] if flat.dtype == torch.bool else flat[-1] + flat.abs().max() + 1
    return [flat.view(first.shape), *rest] if flat.isfinite().all() else None


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        named = {name: value for name, value in (kwargs or {}).items() if name != "device"}
        self.calls.append((f"Aten.{func.__name__.partition('.')[0]}", *on_tensors(torch.clone, (args, named, result))))
        return result


def gradients_of(function, args, kwargs):
    """The inputs, the gradients that a hook on the first output's node sees, and the operators of the backward."""
    args, kwargs = on_tensors(lambda t: t.detach().clone().requires_grad_(t.is_floating_point()), (args, kwargs))
    first, seen = tree_leaves(function(*args, **kwargs))[0], []
    first.grad_fn.register_hook(lambda produced, given: seen.extend(on_tensors(torch.clone, [given, produced])))
    seed = torch.randn_like(first)
    with Operators() as operators:
        first.backward(seed)
    return args, kwargs, *seen, operators.calls


def check_on_cpu_copies(api, args, kwargs, result, check_on):
    return check_sent(api, *on_tensors(torch.Tensor.cpu, (args, kwargs, result)), device=check_on)


def trials(api, function, args, kwargs, check_on):
    """Yields the kind of trial, the API and the verdict."""
    after = on_tensors(torch.clone, (args, kwargs))
    try:
        native = function(*after[0], **after[1])
    except Exception:
        return
    healthy = check_on_cpu_copies(api, *after, native, check_on)
    yield "healthy forward", api, healthy
    if healthy.status is not Status.SKIP:
        with contextlib.suppress(RuntimeError, ValueError, TypeError):
            is_16_bit = any(getattr(value, "dtype", None) in DTYPES[1:] for value in tree_leaves(args))
            if is_16_bit and "nextafter" not in api:  # which means something else in fp32
                fused = rounding_once(function, args, kwargs, native)
                yield "healthy forward", api, check_on_cpu_copies(api, *after, fused, check_on)
        if wrong := tampered(native):
            yield "tampered forward", api, check_on_cpu_copies(api, *after, wrong, check_on)
    try:
        args, kwargs, given, produced, operators = gradients_of(function, args, kwargs)
    except Exception:
        return
    if any(each is not None and each.layout != torch.strided for each in produced):
        return
    healthy = check_dumped(api, args, kwargs, given, produced, check_on)
    yield "healthy dumped backward", api, healthy
    if healthy.status is not Status.SKIP and (wrong := tampered([each for each in produced if each is not None])):
        yield "tampered dumped backward", api, check_dumped(api, args, kwargs, given, wrong, check_on)
    for name, *call in operators if api.startswith(("Functional", "Torch")) else ():
        yield "healthy Aten", name, check_on_cpu_copies(name, *call, check_on)


def verdicts_of(position, wrapped, options):
    info, found = database()[position], []
    for dtype in (dtype for dtype in DTYPES if info.supports_dtype(dtype, options.device)):
        torch.manual_seed(0)
        samples = list(info.sample_inputs(options.device, dtype))
        for sample, (api, function) in itertools.product(
            samples[:: -(len(samples) // options.samples or 1)][: options.samples], apis_of(info, wrapped)
        ):
            values = tree_leaves([sample.input, sample.args, sample.kwargs])
            if any(callable(value) or getattr(value, "layout", torch.strided) != torch.strided for value in values):
                continue
            checked = trials(api, function, (sample.input, *sample.args), sample.kwargs, options.check_on)
            found += [(kind, name, result.status, f"{dtype}: {result.message[:170]}") for kind, name, result in checked]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--check-on", default="cpu")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--only", default="")
    parser.add_argument("--processes", type=int, default=multiprocessing.cpu_count())
    options = parser.parse_args()
    wrapped = yaml.safe_load(next(options.package.glob("msprobe/pytorch/**/support_wrap_ops.yaml")).read_text())
    positions = [n for n, info in enumerate(database()) if options.only in info.name and apis_of(info, wrapped)]
    counts, names, odd = defaultdict(Counter), defaultdict(set), defaultdict(list)
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"), start_worker) as pool:
        found = pool.map(partial(verdicts_of, wrapped=wrapped, options=options), positions)
        for kind, name, status, message in itertools.chain.from_iterable(found):
            counts[kind][status.label] += 1
            names[kind].add(name)
            if status is not (Status.ERROR if kind.startswith("tampered") else Status.PASS):
                odd[kind, status.label, name].append(message)
    for (kind, status, name), messages in sorted(odd.items()):
        print(f"{kind}, {status}: {name} x{len(messages)}, {messages[0]}")
    for kind, count in counts.items():
        print(f"{kind}: {len(names[kind])} APIs, {count.total():,} calls: {dict(count)}")


if __name__ == "__main__":
    main()
