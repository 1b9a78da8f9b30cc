"""Proves a random piece of every call that PyTorch's OpInfo samples make, in fp64. Needs expecttest.

python benchmarks/slices.py
"""

import argparse
import contextlib
import copy
import random
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from opinfo import NOT_OPERATORS
from pieces import by_name, prove

from msprobe_lite.operators.kinds import is_random
from msprobe_lite.operators.schemas import with_defaults
from msprobe_lite.operators.slicing import cuts


class Collecting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        arguments = by_name(op, args, kwargs or {})
        try:
            kept = cuts(op, arguments) and not is_random(str(op), with_defaults(op, arguments))
        except Exception as error:  # it must not pass for a sample that torch refuses
            raise AssertionError(f"the rule for {op} raised") from error
        before = copy.deepcopy(tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)) if kept else None
        result = op(*args, **(kwargs or {}))
        self.calls += [(op, before)] if kept else []
        return result


def variants(info, sample):
    """Forward and backward; whole under inference_mode; into `out`; in place."""
    with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError), Collecting() as mode:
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
    proven, failures = Counter(), Counter()
    for info in (info for infos in (database.op_db, *lists) for info in infos):
        usable = info.supports_dtype(torch.float64, "cpu") and not info.name.startswith(NOT_OPERATORS)
        if options.only not in info.name or not usable:
            continue
        samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=info.supports_autograd))
        for sample in random.sample(samples, min(len(samples), options.samples)):
            for op, arguments in variants(info, sample):
                try:
                    prove(op, arguments)
                    proven[op] += 1
                except Exception as error:
                    failures[f"{op} [{info.name}] {type(error).__name__}: {' '.join(str(error).split())[:130]}"] += 1
    print(*(f"{failure} (x{count})" for failure, count in sorted(failures.items())), sep="\n")
    print(f"{proven.total():,} calls of {len(proven)} operators proven, {failures.total()} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
