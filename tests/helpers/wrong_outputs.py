"""Replaces a call's outputs with grossly wrong ones."""

import math
from dataclasses import replace

import torch

from msprobe_lite.records.call import TensorSnapshot
from msprobe_lite.records.result import Status
from msprobe_lite.records.tree import leaves, map_leaves


def _other_kind(values):
    return torch.zeros(values.shape, dtype=torch.int64 if values.is_floating_point() else torch.float32)


def _with_last_length(values, change):
    return values.new_ones(*values.shape[:-1], values.shape[-1] + change) if values.dim() else values.new_ones(2)


WRONG_LAYOUTS = {
    "None": lambda values: None,
    "empty": lambda values: values.new_empty(0),
    "too short": lambda values: _with_last_length(values, -1),
    "too long": lambda values: _with_last_length(values, 1),
    "another rank": lambda values: values[None],
    "transposed": lambda values: values.mT if values.dim() > 1 and values.shape[-1] > 1 else values,
    "another kind of dtype": _other_kind,
    "fp64": lambda values: values.double() if values.is_floating_point() else values,
    "complex": lambda values: values.to(torch.complex64) if values.is_floating_point() else values,
}


def _filled(values, floating, integer):
    if values.dtype == torch.bool:
        return ~values
    if values.is_floating_point() or values.is_complex():
        return torch.full_like(values, floating(torch.finfo(values.dtype)))
    return torch.full_like(values, integer(torch.iinfo(values.dtype)))


WRONG_VALUES = {
    "NaN, or the lowest index": lambda values: _filled(values, lambda limits: math.nan, lambda limits: limits.min),
    "infinite, or negative": lambda values: _filled(
        values, lambda limits: math.inf, lambda limits: max(limits.min, -77)
    ),
    "huge": lambda values: _filled(values, lambda limits: limits.max, lambda limits: limits.max),
}


def _with_output(call, old, values):
    new = values
    if values is not None:
        values = values.contiguous()
        new = replace(old, values=values, shape=tuple(values.shape), strides=values.stride(), offset=0)
    changed = {label: new if value is old and new else value for label, value in call.mutated.items()}
    return replace(call, result=map_leaves(lambda value: new if value is old else value, call.result), mutated=changed)


def calls_with_wrong_outputs(call, healthy):
    """Yield a name and a wrong copy of the call, for each fault. `healthy` is the verdict on the call itself."""
    checked = {output.label for output in healthy.outputs if output.status is Status.PASS}
    for position, (_, old) in list(enumerate(leaves(call.result)))[:4]:
        if f"output {position}" not in checked or not isinstance(old, TensorSnapshot) or not old.nbytes:
            continue
        correct = old.tensor()
        for name, change in (WRONG_LAYOUTS | WRONG_VALUES).items():
            wrong = change(correct)
            has_other_layout = wrong is None or (wrong.shape, wrong.dtype) != (correct.shape, correct.dtype)
            if has_other_layout or (
                name in WRONG_VALUES and correct.isfinite().all() and not torch.equal(wrong, correct)
            ):
                yield f"output {position} {name}", _with_output(call, old, wrong)
