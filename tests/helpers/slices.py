"""Compares the slices of a call with the whole call."""

import copy
import random

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from helpers.samples import run_reference
from msprobe_lite.capture.snapshot.host_copy import stored_bytes
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import with_defaults
from msprobe_lite.operators.slicing.slicer import SLICE_OF, position_count, slicers_for
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.records.tree import leaves


def slicers_of(op, arguments, position=0):
    return slicers_for(lookup(op).slicing, op, arguments, position)


def random_position(op, arguments):
    return random.randrange(position_count(lookup(op).slicing, op, arguments))


def random_indices(slicer, counts=None):
    """Choose `counts` indices of each axis. Without `counts`, most axes get a random number of indices."""
    if counts is None:
        counts = {axis: random.randint(1, length) for axis, length in slicer.axes.items() if random.random() < 0.85}
    return {axis: torch.randperm(slicer.axes[axis])[:count] for axis, count in counts.items()}


def labelled_outputs(result):
    return {f"output {number}": value for number, (_, value) in enumerate(leaves(result))}


def outputs_to_produce(op, arguments, position):
    """Return the labels of the outputs that have specified values."""
    spec, result = lookup(op), run_reference(op, tree_map_only(torch.Tensor, torch.clone, arguments))
    unspecified = {f"output {number}" for number in spec.unspecified_outputs(with_defaults(op, arguments))}
    labels = {label for label, value in labelled_outputs(result).items() if torch.is_tensor(value) and value.numel()}
    return labels & {f"output {position}"} if "_foreach_" in str(op) else labels - unspecified


def equal_nan(one, other):
    return one.shape == other.shape and bool(((one == other) | (one != one) & (other != other)).all())


def _assert_close(got, expected, label):
    if got.element_size() == 1 and got.is_floating_point():  # fp8 is only compared bit for bit
        got, expected = got.float(), expected.float()
    tolerance = 1e-9 if got.dtype in (torch.float64, torch.complex128) else 1e-4
    torch.testing.assert_close(
        got, expected, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text: f"{label}: {text}"
    )


def _assert_maps_back(slicer, label, sliced, wholes, indices):
    """Assert that `origin_of` leads from each element of the slice to the same value in the whole call."""
    whole_label, axes = slicer.origin_of(label)
    if whole_label.startswith(SLICE_OF) or not sliced.numel():
        return
    traced = wholes[whole_label]
    for dim, entry in enumerate(axes):
        if entry is not None and entry[0] in indices:
            (axis, block), elements = entry, torch.arange(sliced.shape[dim])
            traced = traced[(*[slice(None)] * dim, indices[axis][elements // block] * block + elements % block)]
    _assert_close(sliced, traced, f"the origin of {label}")


def assert_slice_matches(op, arguments, position, number):
    """Run one random slice of the call's slicer `number`, and compare it with that part of the whole call.

    Returns:
        The labels of the whole call's outputs that the slice produced, and its estimated size over its true size.
    """
    whole = copy.deepcopy(arguments)
    slicer, cache = slicers_of(op, whole, position)[number], {}
    indices = random_indices(slicer)
    counts = {axis: len(index) for axis, index in indices.items()}
    small = copy.deepcopy(slicer.slice_arguments(whole, indices))
    before = dict(leaves(copy.deepcopy(small)))

    result = run_reference(op, whole)
    after = leaves(slicer.slice_arguments(whole, indices, cache))
    tensors = {label: value for label, value in after if isinstance(value, Tensor)}
    outputs = labelled_outputs(slicer.slice_result(result, indices, cache))
    outputs = {label: value for label, value in outputs.items() if value is not None}
    written = {label: value for label, value in tensors.items() if not equal_nan(value, before[label])}
    expected = labelled_outputs(run_reference(op, small)) | dict(leaves(small))
    wholes = labelled_outputs(result) | dict(leaves(whole))

    if "matmul_backward" in str(op):  # its reference drops the dimensions of length 1
        for label, operand in zip(labelled_outputs(result), (whole["self"], whole["other"]), strict=True):
            if label in outputs:
                wholes[label] = wholes[label].view(operand.shape)
                expected[label] = expected[label].view(outputs[label].shape)
    for label, got in (tensors | outputs).items():
        # A slice of groups may have rows that belong to none, which the reference leaves out.
        has_spare_rows = label in outputs and got.dim() and lookup(op).has(OpFlag.UNWRITTEN_GAPS)
        _assert_close(got[: len(expected[label])] if has_spare_rows else got, expected[label], label)
    for label, got in (written | outputs).items():
        if label != "found_inf":  # the slice's flag covers only the slice
            _assert_maps_back(slicer, label, got, wholes, indices)

    sent = [*(before[label] for label in tensors), *{id(each): each for each in (written | outputs).values()}.values()]
    true_size = sum(map(stored_bytes, sent)) + 8 * sum(n for axis, n in counts.items() if n < slicer.axes[axis])
    produced = {slicer.origin_of(label)[0].removeprefix(SLICE_OF) for label in outputs}
    return produced, slicer.nbytes(counts) / max(true_size, 1)
