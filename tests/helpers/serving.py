"""Captures calls of operators that only have a schema here, whole or in slices."""

import copy
import random

import torch

from helpers.references import fails, passes
from helpers.samples import bound_sample, overloads, sample_calls, samples_of
from msprobe_lite.capture.kernel import kernel_of
from msprobe_lite.capture.snapshot.call import CallSnapshot, SliceBudget
from msprobe_lite.records.call import Call


def captured(name, kernel, arguments, slice_bytes=None, seed=0):
    """Return the call of `kernel`, which takes a copy of the arguments by name. `slice_bytes` forces slices."""
    op, arguments = overloads(name.replace("::", "."))[0], copy.deepcopy(arguments)
    budget = slice_bytes and SliceBudget(
        threshold=0, slice_bytes=slice_bytes, max_bytes=1 << 28, rng=random.Random(seed)
    )
    snapshot = CallSnapshot(Call(str(op)), arguments, kernel=kernel_of(op), slicing=budget)
    call = snapshot.finish(kernel(**arguments))
    assert call.slices or not slice_bytes
    return call


def whole_and_sliced(name, kernel, arguments, slice_bytes=1 << 20):
    return [captured(name, kernel, arguments, each) for each in (None, slice_bytes)]


def samples_in(name, dtype=torch.bfloat16):
    """Return the arguments of each sample of a definition."""
    return [arguments for _, arguments in sample_calls(name, dtype=dtype)]


def assert_judges(name, kernel, misread, dtype=torch.bfloat16):
    """Assert that the kernel passes on every sample, and fails if it reads one argument reversed. So do its slices."""

    def faulty(**arguments):
        value = arguments[misread]
        dim = 0 if isinstance(value, list) or len(value) > 1 else 1
        return kernel(**arguments | {misread: value[::-1] if isinstance(value, list) else value.flip(dim)})

    for sample in samples_of(name, dtype=dtype):
        _, arguments = bound_sample(name, sample)
        if "mask" in arguments:  # the fixed triangles are large, and their corner says as much
            arguments["mask"] = arguments["mask"][..., :32, :32].clone()
        for slice_bytes in (None, 1 << 20)[: 1 + sample.is_sliceable]:
            passes(captured(name, kernel, arguments, slice_bytes))
            fails(captured(name, faulty, arguments, slice_bytes))
