"""Runs torch's OpInfo samples with and without capture, and lists every difference. Needs expecttest.

python benchmarks/undisturbed.py --device cuda

Each sample runs forward and backward, out of place and in place, and also under autocast and `inference_mode`. Bits,
strides, versions, exceptions, warnings and generator state must be the same. A result that does not repeat itself
without capture is left out.

Under any dispatch mode, torch takes other formulas for some gradients. A gradient that differs exactly as it does under
a mode that does nothing is listed as torch's own doing, and does not fail the run.
"""

import argparse
import contextlib
import itertools
import logging
import multiprocessing
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from msprobe_lite.capture.controller import CaptureController
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.torch_compat.redispatching import redispatch

# With so few bytes for a step, even these small calls are sliced and screened.
WAYS = {"all": CaptureOptions(sample_all=True), "auto": CaptureOptions(), "sliced": CaptureOptions(step_bytes=1 << 17)}
# Whether autocast and `inference_mode` are on.
SETTINGS = {"plain": (False, False), "autocast": (True, False), "inference": (False, True), "both": (True, True)}
# Their results are uninitialised memory, or they compile kernels of their own.
NOT_OPERATORS = ("empty", "new_empty", "jiterator", "resize_")
REPEATS = 20
TORCHS_OWN = {f"{what} of gradient, as under any mode" for what in ("layout", "version")}


class Idle(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return redispatch(func, args, kwargs or {})


class Discarding:
    suspects = {}  # noqa: RUF012

    backlog = 0

    def has_room(self, nbytes):
        return True

    def send(self, call):
        pass


@cache
def database():
    from torch.testing._internal import common_methods_invocations as known

    lists = [value for name, value in vars(known).items() if name.startswith("foreach_") and name.endswith("_db")]
    return [info for info in itertools.chain(known.op_db, *lists) if not info.name.startswith(NOT_OPERATORS)]


@contextlib.contextmanager
def captured(options, faults):
    controller = CaptureController([], options, Discarding(), lambda: None)
    controller._pipeline._device_filter._trains_on_cpu = (
        True  # so that CPU samples are checked on a host with a GPU too
    )
    controller.start()
    try:
        yield
    finally:
        controller.stop()
        controller.finish()
        faults.append(controller.tally().capture_faults)


def tensors_in(values):
    return [value for value in tree_flatten(values)[0] if isinstance(value, torch.Tensor)]


def copied(value):
    """Returns a new leaf with the same values and, if it is dense, the same strides and storage."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided or value.is_conj() or value.is_neg():
        return value.detach().clone().requires_grad_(value.requires_grad)
    layout = (value.storage_offset(), value.shape, value.stride())
    copy = value.new_empty(0).set_(value.untyped_storage().clone(), *layout)
    return copy.requires_grad_(value.requires_grad)


def describe(label, value):
    if not isinstance(value, torch.Tensor):
        return {f"bits of {label}": repr(value)}
    with torch.inference_mode():
        dense = value.detach().to_dense().resolve_conj().resolve_neg().cpu()
    flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
    strides = (value.stride(), value.storage_offset()) if value.layout == torch.strided else value.layout
    return {
        f"bits of {label}": flat.view(torch.uint8).numpy().tobytes(),
        f"layout of {label}": (value.dtype, value.shape, strides, value.is_conj(), value.is_neg()),
        f"version of {label}": None if value.is_inference() else value._version,
        f"requires_grad of {label}": value.requires_grad,
    }


def observe(function, sample, in_place, device, setting, context):
    """Returns all that a program could notice of one call and its backward pass."""
    given = tree_map(copied, (sample.input, sample.args, sample.kwargs))
    if setting == "inference":  # some composites choose their kernels by `requires_grad`
        given = tree_map(lambda value: value.detach() if torch.is_tensor(value) else value, given)
    leaves = [tensor for tensor in tensors_in(given) if tensor.requires_grad]
    first = (
        tree_map(lambda value: value.clone() if torch.is_tensor(value) else value, given[0]) if in_place else given[0]
    )
    outputs, seen = [], {}
    torch.manual_seed(1)
    with warnings.catch_warnings(record=True) as caught, context:
        warnings.simplefilter("always")
        try:
            autocasts, infers = SETTINGS[setting]
            block = torch.inference_mode() if infers else contextlib.nullcontext()
            with torch.autocast(device, torch.bfloat16, enabled=autocasts), block:
                outputs = tree_flatten(function(first, *given[1], **given[2]))[0]
            if roots := [output for output in tensors_in(outputs) if output.requires_grad and not infers]:
                torch.autograd.backward(roots, [torch.randn_like(root.detach()) for root in roots])
        except Exception as error:
            seen["exception"] = (type(error), str(error).partition("\n")[0])
    seen["warnings"] = sorted({str(warning.message)[:60] for warning in caught})
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    seen["generator"] = [state.numpy().tobytes() for state in states]
    groups = {"output": outputs, "input": tensors_in((first, given[1:])), "gradient": [leaf.grad for leaf in leaves]}
    for name, values in groups.items():
        for position, value in enumerate(values):
            seen |= describe(f"{name} {position}", value)
    return seen


def differing(one, other):
    return {key for key in one.keys() | other.keys() if one.get(key) != other.get(key)}


def samples_of(info, device, dtype, count):
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    samples = list(itertools.islice(info.sample_inputs(device, dtype, requires_grad=differentiable), 200))
    chosen = samples[:: -max(1, len(samples) // count)][:count]
    if info.error_inputs_func is not None and dtype == torch.float32 and device == "cpu":
        # On a GPU, some of these end in a failed assertion, after which the device is of no use.
        chosen += [error.sample_input for error in itertools.islice(info.error_inputs(device), count)]
    return chosen


def differences_in(run, way):
    """`run(context)` observes one call. Other bits count only if the call repeats itself and they keep differing."""
    run(contextlib.nullcontext())  # this uses up the warnings that torch gives only once
    bare, faults = run(contextlib.nullcontext()), []
    checked = run(captured(WAYS[way], faults))
    keys = differing(bare, checked)
    for _ in range(REPEATS if any(key.startswith("bits") for key in keys) else 0):
        unsteady = differing(bare, run(contextlib.nullcontext()))
        again = differing(bare, run(captured(WAYS[way], faults)))
        keys = {key for key in keys if key in again and key not in unsteady}
    idle = run(Idle()) if keys else {}
    is_torchs = {key: "gradient" in key and idle.get(key) == checked.get(key) for key in keys}
    found = {key.rstrip(" 0123456789") + ", as under any mode" * is_torchs[key] for key in keys}
    return found | ({"a fault of ours"} if any(faults) else set())


def differences(info, device="cpu", dtypes=(torch.float32,), count=1, ways=tuple(WAYS), settings=tuple(SETTINGS)):
    """Returns the number of comparisons, and what differed in them."""
    compared, found = 0, set()
    for dtype in (dtype for dtype in dtypes if info.supports_dtype(dtype, device)):
        torch.manual_seed(0)
        for sample in samples_of(info, device, dtype, count):
            in_place_too = info.inplace_variant is not None and not sample.broadcasts_input
            forms = [(info.op, False), *[(info.inplace_variant, True)] * in_place_too]
            for (function, in_place), setting in itertools.product(forms, settings):
                run = partial(observe, function, sample, in_place, device, setting)
                for way in ways if setting == "plain" else ways[-1:]:
                    kinds = differences_in(run, way)
                    found |= {kind if kind in TORCHS_OWN else f"{kind} ({setting})" for kind in kinds}
                    compared += 1
    return compared, found


def trial(position, options):
    torch.set_num_threads(1)
    logging.getLogger("msprobe_lite.capture.monitors.step_warnings").disabled = True  # many samples give a NaN
    info, dtypes = database()[position], [getattr(torch, name) for name in options.dtypes]
    if options.only and info.name not in options.only:
        return "", 0, set()
    try:
        return info.name, *differences(info, options.device, dtypes, options.samples, options.ways)
    except Exception as error:
        return info.name, 0, {f"not compared ({error!r:.80})"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "int64", "complex64"])
    parser.add_argument("--samples", type=int, default=3, help="for each operator and dtype, evenly spread")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth operator")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS), help="how the calls are captured")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--processes", type=int, default=multiprocessing.cpu_count())
    options = parser.parse_args()

    counts = Counter()
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        for name, compared, found in pool.map(
            trial, range(0, len(database()), options.every), itertools.repeat(options)
        ):
            counts.update(operators=bool(compared), compared=compared, differ=bool(found - TORCHS_OWN))
            counts.update(found & TORCHS_OWN)
            if found - {"version of gradient, as under any mode"}:
                print(f"{name}: {', '.join(sorted(found))}", flush=True)
    print(f"torch {torch.__version__} on {options.device}: {counts['compared']:,} comparisons", end=" ")
    print(f"of {counts['operators']:,} entries; {counts['differ']:,} entries differ")
    print(*(f"{kind}: {counts[kind]:,} entries" for kind in sorted(TORCHS_OWN)), sep="\n")
    sys.exit(bool(counts["differ"]))


if __name__ == "__main__":
    main()
