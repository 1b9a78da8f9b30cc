"""Checks real Triton kernels, forward and backward. Needs liger-kernel.

python benchmarks/triton_kernels.py --device cuda
TRITON_INTERPRET=1 python benchmarks/triton_kernels.py --device cpu --dtypes float32 float16

Without a GPU the launches run in Triton's own interpreter. That shows which kernels can be checked, and says little
about false alarms. Then ten faults are put into the kernels' compiled form or, on a GPU, into their launch. It exits 1
if a healthy kernel is called wrong, or if more than one fault is missed.
"""

import argparse
import importlib
import runpy
import sys
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
from harness import Calls

from msprobe_lite.capture.controller import CaptureController
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Status
from msprobe_lite.session.sources import default_sources

ROWS, WIDTH = 24, 200
# The workload, the kernel, and a change of its source that only the compiler sees.
WRONG_CODE = {
    "a tail is masked off": ("swiglu", "swiglu._swiglu_forward_kernel", "< n_cols", "< n_cols - 1"),
    "a tail is padded with 0": (
        *("softmax", "softmax._softmax_single_block_forward_kernel", 'other=-float("inf")', "other=0.0"),
    ),
    "a tail is not masked in a sum": (
        *("layer norm", "layer_norm._layer_norm_forward_kernel", "tl.where(mask, X_centered, 0.0)", "X_centered"),
    ),
    "a head is masked off": ("rope", "rope._triton_rope", "< n_kh", "< n_kh - 1"),
    "a stride is off by one": ("rope", "rope._triton_rope", "pid * k_row_stride", "pid * (k_row_stride - 1)"),
    "a stride is ignored": ("geglu", "geglu._geglu_tanh_backward_kernel", "dc += program_id * stride", "dc += 0"),
    "a square is not cast up": (
        *("rms norm", "rms_norm._rms_norm_forward_kernel", "X_row * X_row", "(X_row * X_row).to(tl.float16)"),
    ),
    "a mean is not cast up": (
        *("layer norm", "layer_norm._layer_norm_forward_kernel", "tl.sum(X_f32,", "tl.sum(X_f32.to(tl.float16),"),
    ),
}
# The workload, and what the launcher makes of a kernel's arguments and grid.
WRONG_LAUNCHES = {
    "the last program is not launched": ("swiglu", lambda args, grid: (args, (grid[0] - 1, *grid[1:]))),
    "a stride is passed as 0": ("swiglu", lambda args, grid: ((*args[:3], 0, *args[4:]), grid)),
}


def complete_interpreter():
    """Give Triton's interpreter, which stands in for the device, what these kernels need and it lacks."""
    import numpy as np
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    def elementwise(function):
        return lambda x: tl.tensor(interpreter.TensorHandle(function(x.handle.data), x.handle.dtype), x.type)

    def convert(value):
        is_float = isinstance(value, float)
        return (
            tl.tensor(interpreter.TensorHandle(np.float32([value]), tl.float32), tl.float32)
            if is_float
            else plain(value)
        )

    for name, function in {"rsqrt": lambda x: 1 / np.sqrt(x), "tanh": np.tanh}.items():
        setattr(libdevice, name, elementwise(function))
        getattr(libdevice, name).__module__, getattr(libdevice, name).__name__ = libdevice.__name__, name
    plain, interpreter._implicit_cvt = interpreter._implicit_cvt, convert


def workloads(device, dtype):
    from liger_kernel.transformers import functional as liger

    def randn(*shape):
        return torch.randn(shape, device=device).to(dtype).requires_grad_()

    def rows():
        return randn(ROWS, WIDTH)

    def targets():
        return torch.randint(WIDTH, (ROWS,), device=device)

    def angles(*batch):
        return [each.detach() for each in (randn(*batch, 12, 32).cos(), randn(*batch, 12, 32).sin())]

    def heads():
        return randn(2, 4, 12, 32), randn(2, 2, 12, 32)

    return {
        "rms norm": lambda: liger.liger_rms_norm(rows(), randn(WIDTH), 1e-6),
        "add and rms norm": lambda: liger.liger_fused_add_rms_norm(rows(), rows(), randn(WIDTH), 1e-6),
        "layer norm": lambda: liger.liger_layer_norm(rows(), randn(WIDTH), randn(WIDTH), 1e-5),
        "group norm": lambda: liger.liger_group_norm(randn(3, 8, 50), randn(8), randn(8), 8, 2, 1e-5),
        "poly norm": lambda: liger.liger_poly_norm(rows(), randn(3), randn(), 1e-6),
        "swiglu": lambda: liger.liger_swiglu(rows(), rows()),
        "geglu": lambda: liger.liger_geglu(rows(), rows()),
        "squared relu": lambda: liger.liger_relu_squared(rows()),
        "dyt": lambda: liger.liger_dyt(rows(), randn(1), randn(WIDTH), randn(WIDTH)),
        "softmax": lambda: liger.liger_softmax(rows()),
        "sparsemax": lambda: liger.liger_sparsemax(rows()),
        "rope": lambda: liger.liger_rope(*heads(), *angles(1)),
        "multimodal rope": lambda: liger.liger_qwen2vl_mrope(*heads(), *angles(3, 2), [4, 6, 6]),
        "cross entropy": lambda: liger.liger_cross_entropy(rows() * 1, targets(), label_smoothing=0.1) * 2,
        "kl divergence": lambda: liger.liger_kl_div(rows().log_softmax(-1), rows().softmax(-1).detach()) * 2,
        "js divergence": lambda: liger.liger_jsd(rows().log_softmax(-1), rows().log_softmax(-1).detach()),
        "total variation": lambda: liger.liger_tvd(rows().softmax(-1), rows().softmax(-1).detach()),
        "neighbourhood attention": lambda: liger.liger_fused_neighborhood_attention(
            *(randn(1, 2, 40, 32) for _ in "qkv")
        ),
    }


def verdicts_of(workload):
    """Return the verdicts on the Triton launches of one forward and backward pass, and the error that ended it."""
    calls, failure = Calls(), ""
    controller = CaptureController(
        [], CaptureOptions(True, include=("Triton.*",)), calls, lambda: None, None, default_sources(Policy())
    )
    controller.start()
    try:
        outputs = torch.utils._pytree.tree_leaves(workload())
        torch.autograd.backward(outputs, [*map(torch.randn_like, outputs)])
    except Exception as error:
        failure = str(error).strip().splitlines()[-1][:100]
    controller.stop()
    controller.finish()
    return [call.verdict for call in calls if call.verdict], failure


def faults(device):
    """Yield each fault's name, its workload, and a context in which it is present."""
    from triton.runtime.jit import JITFunction

    miscompiled = runpy.run_path(Path(__file__).parents[1] / "tests/helpers/triton_kernels.py")["miscompiled"]
    for name, (workload, path, old, new) in WRONG_CODE.items():
        module, kernel = path.split(".")
        yield (
            name,
            workload,
            miscompiled(getattr(importlib.import_module(f"liger_kernel.ops.{module}"), kernel), old, new),
        )
    for name, (workload, change) in WRONG_LAUNCHES.items() if device != "cpu" else ():

        def run(kernel, *args, grid, change=change, launch=JITFunction.run, **options):
            args, grid = change(args, grid) if "forward" in kernel.fn.__name__ else (args, grid)
            return launch(kernel, *args, grid=grid, **options)

        yield name, workload, patch.object(JITFunction, "run", run)


def count_missed_faults(device):
    missed = 0
    for name, workload, context in faults(device):
        with context:
            verdicts, failure = verdicts_of(workloads(device, torch.float32)[workload])
        errors = [verdict for verdict in verdicts if verdict.status is Status.ERROR]
        missed += not errors
        print(f"{name}: {[f'{each.op}: {each.message[:100]}' for each in errors] or 'MISSED'} {failure}", flush=True)
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtypes", nargs="*", default=["float32", "bfloat16", "float16"])
    options = parser.parse_args()
    if options.device == "cpu":
        complete_interpreter()
    statuses, began = {}, time.perf_counter()
    for dtype in options.dtypes:
        torch.manual_seed(0)
        for name, workload in workloads(options.device, getattr(torch, dtype)).items():
            verdicts, failure = verdicts_of(workload)
            if failure:
                print(f"{name} in {dtype}: the workload itself fails: {failure}")
            for verdict in verdicts:
                statuses.setdefault(verdict.op, set()).add(verdict.status)
                print(f"{verdict.op.split('.')[1]} in {dtype}: {verdict.status.label}; {verdict.message}", flush=True)
    totals = Counter("error" if Status.ERROR in each else min(each).label for each in statuses.values())
    print(f"\n{len(statuses)} kernels on {options.device}: {dict(totals)}; {time.perf_counter() - began:.0f} s")
    missed = count_missed_faults(options.device)
    sys.exit(totals["error"] > 0 or missed > 1)


if __name__ == "__main__":
    main()
