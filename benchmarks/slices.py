"""Compares a random slice of every call that PyTorch's OpInfo samples make with the whole call, in fp64.

python benchmarks/slices.py    (needs expecttest)
"""

import argparse
import contextlib
import copy
import random
import sys
import warnings
from collections import Counter

import torch
from opinfo import NOT_OPERATORS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import bind_arguments, call_by_name, with_defaults
from msprobe_lite.operators.slicing.slicer import position_count, slicers_for
from msprobe_lite.records.call import TensorLayout


class SliceableCalls(TorchDispatchMode):
    """Collects a copy of each deterministic call that can be sliced."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        spec, arguments = lookup(op), bind_arguments(op, args, kwargs or {})
        try:
            kept = slicers_for(spec.slicing, op, arguments) and not spec.is_random(with_defaults(op, arguments))
        except Exception as error:  # it must not be mistaken for a sample that torch refuses
            raise AssertionError(f"the rule for {op} raised") from error
        before = copy.deepcopy(tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)) if kept else None
        result = op(*args, **(kwargs or {}))
        self.calls += [(op, before)] if kept else []
        return result


def compare_slices(op, arguments):
    """Run one random slice of each slicer with torch's kernel, and raise if it differs from the whole call."""
    rule = lookup(op).slicing
    position = random.randrange(position_count(rule, op, arguments))
    for number in range(len(slicers_for(rule, op, arguments, position))):
        whole = copy.deepcopy(arguments)
        slicer = slicers_for(rule, op, whole, position)[number]
        indices = {axis: torch.randperm(length)[: random.randint(1, length)] for axis, length in slicer.axes.items()}
        small = copy.deepcopy(slicer.slice_arguments(whole, indices))
        from_whole = [slicer.slice_result(call_by_name(op, whole), indices), slicer.slice_arguments(whole, indices)]
        for got, expected in zip(*map(tree_leaves, ([call_by_name(op, small), small], from_whole)), strict=True):
            if isinstance(expected, torch.Tensor):
                tolerance = 1e-9 if expected.dtype in (torch.float64, torch.complex128) else 1e-4
                torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
            elif isinstance(expected, TensorLayout):
                raise AssertionError(f"an output of shape {expected.shape} lacks the axes of its slice")


def calls_of(info, sample):
    """Return the calls of a sample: forward and backward, under inference_mode, into `out`, and in place."""
    with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError), SliceableCalls() as mode:
        outputs = tree_flatten(info(sample.input, *sample.args, **sample.kwargs))[0]
        if outputs := [output for output in outputs if getattr(output, "requires_grad", False)]:
            torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])
    with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError), torch.inference_mode(), mode:
        first, args, kwargs = tree_map_only(torch.Tensor, torch.clone, (sample.input, sample.args, sample.kwargs))
        result = info(first, *args, **kwargs)
        if info.supports_out and isinstance(result, torch.Tensor):
            info(first, *args, **kwargs, out=random.choice([result.clone(), result.new_empty(0)]))
        if info.inplace_variant:
            info.inplace_variant(first, *args, **kwargs)
    return mode.calls


def main():
    from torch.testing._internal import common_methods_invocations as database

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=24, help="for each operator, chosen at random")
    parser.add_argument("--only", default="", help="a part of the operators' names")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    lists = [getattr(database, f"foreach_{kind}_op_db") for kind in ("unary", "binary", "pointwise", "reduce", "other")]
    agreeing, failures = Counter(), Counter()
    for info in (info for infos in (database.op_db, *lists) for info in infos):
        usable = info.supports_dtype(torch.float64, "cpu") and not info.name.startswith(NOT_OPERATORS)
        if options.only not in info.name or not usable:
            continue
        samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=info.supports_autograd))
        for sample in random.sample(samples, min(len(samples), options.samples)):
            for op, arguments in calls_of(info, sample):
                try:
                    compare_slices(op, arguments)
                    agreeing[op] += 1
                except Exception as error:
                    failures[f"{op} [{info.name}] {type(error).__name__}: {' '.join(str(error).split())[:130]}"] += 1
    print(*(f"{failure} (x{count})" for failure, count in sorted(failures.items())), sep="\n")
    print(f"{agreeing.total():,} calls of {len(agreeing)} operators agree, {failures.total()} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
