"""Builds a reproducer's `.pt` data. It has only plain values and tensors, so `torch.load` reads it with `weights_only`.

Only the script that is written with it reads it. In the keys below, a storage is an index into `memories`, and a layout
is `[shape, strides, offset]`.

    device        The type of the device that made the call.
    reduced       Whether TF32 or HF32 was on, for matmuls and for convolutions.
    memories      `[filler values, shape]` of each storage.
    on_host       The storages that stay on the CPU.
    tensors       By label, `[storage, layout]` of each tensor argument.
    recorded      `[storage, layout, at, values]`: the values that are written over the filler.
    surrounded    To find out-of-bounds writes: by the label of an extra output, `[storage, layouts of its tensors]`.
    expectations  `[label, at, name, arguments]` of each test of an output. Its function is `check_<name>`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.records.call import TensorLayout, TensorSnapshot, storage_span, stored_shape
from msprobe_lite.records.tree import map_leaves
from msprobe_lite.repro.reproduction import (
    Expectation,
    OutputTest,
    Reproduction,
    TensorArgument,
    argument_name,
    out_of_bounds_label,
    tensor_arguments,
)
from msprobe_lite.repro.script_runtime import check_not_again, find_failures

DATA_VERSION = 1
# In elements. An offset is kept modulo this, because alignment can select the kernel.
_ALIGNMENT = 256
_KNOWN_FILLER_VALUES = 4096
_RANDOM_FILLER_VALUES = 61

_Tensors = dict[str, TensorArgument]


def build_script_data(reproduction: Reproduction) -> dict[str, Any]:
    """Return the data from which `script_runtime` rebuilds the inputs and tests the outputs."""
    call = reproduction.call
    data: dict[str, Any] = {
        "version": DATA_VERSION,
        "device": call.device.type,
        "memories": [],
        "on_host": [],
        "tensors": {},
        "recorded": [],
        "surrounded": {},
        "reduced": ["reduced products" in call.device.modes, "reduced convolutions" in call.device.modes],
        "expectations": [entry for each in reproduction.expectations for entry in _test_entries(each)],
    }
    for group in _group_by_overlap(tensor_arguments(call.arguments)):
        _add_storage(data, group, reproduction)
    compact: dict[str, Any] = map_leaves(_compact_copy, data)
    return compact


def _compact_copy(value: Any) -> Any:
    """Copy a tensor, because `torch.save` would write all the storage of a view."""
    return value.clone(memory_format=torch.contiguous_format) if isinstance(value, Tensor) else value


def _test_entries(expectation: Expectation) -> list[list[Any]]:
    """Return the tests of one output. They must fail for the recorded output, so one is added if they do not."""
    label, tests, recorded = expectation.label, expectation.tests, expectation.recorded
    if recorded is not None and not find_failures({label: recorded}, [_entry(label, (), test) for test in tests]):
        if expectation.is_random:
            return []  # another run draws other values, so the added test could never fail
        tests = [*tests, OutputTest(check_not_again, {"recorded": torch.as_tensor(recorded)})]
    return [_entry(label, expectation.at, test) for test in tests]


def _entry(label: str, at: tuple[Tensor, ...], test: OutputTest) -> list[Any]:
    return [label, at, test.function.__name__.removeprefix("check_"), test.arguments]


def _storage_end(tensor: TensorArgument) -> int:
    return tensor.offset + storage_span(tensor.shape, tensor.strides)


def _storage_key(tensor: TensorArgument) -> tuple[int, str, str]:
    return tensor.storage, str(tensor.dtype), tensor.device


def _group_by_overlap(tensors: _Tensors) -> list[_Tensors]:
    """Group the tensors that must share a storage. Views that lie apart in one flat buffer need not."""
    groups: list[_Tensors] = []
    key, end = None, 0
    for label, tensor in sorted(tensors.items(), key=lambda item: (*_storage_key(item[1]), item[1].offset)):
        if _storage_key(tensor) != key or tensor.offset >= end:
            groups.append({})
            key, end = _storage_key(tensor), 0
        groups[-1][label], end = tensor, max(end, _storage_end(tensor))
    return groups


def _add_storage(data: dict[str, Any], group: _Tensors, reproduction: Reproduction) -> None:
    """Add one storage to the data, with the group's tensors as views of it."""
    call, storage, first = reproduction.call, len(data["memories"]), next(iter(group.values()))
    # The memory before the first tensor is left out, but an offset that was not zero does not become zero.
    shift = max(first.offset // _ALIGNMENT - 1, 0) * _ALIGNMENT
    stored_layouts = {
        label: [stored_shape(tensor.shape, tensor.strides), tensor.strides, tensor.offset - shift]
        for label, tensor in group.items()
    }
    overrun = [label for label in group if label in call.out_of_bounds_writes]
    length = max(map(_storage_end, group.values())) - shift + (_ALIGNMENT if overrun else 0)
    # An NPU takes another path for a view than for a tensor that is all of its storage.
    is_whole = torch.empty(first.shape, device="meta").stride() == first.strides and length == math.prod(first.shape)
    data["memories"].append([_filler(group, reproduction), first.shape if is_whole else [length]])
    if first.device != call.device.type:
        data["on_host"].append(storage)
    for label in overrun:
        data["surrounded"][out_of_bounds_label(label)] = [storage, list(stored_layouts.values())]
    for label, tensor in group.items():
        data["tensors"][label] = [storage, [tensor.shape, tensor.strides, tensor.offset - shift]]
        if isinstance(tensor, TensorSnapshot):
            values = tensor.values.conj_physical() if tensor.conj else tensor.values
            data["recorded"].append([storage, stored_layouts[label], (), -values if tensor.neg else values])
        elif patch := reproduction.patches.get(label):
            data["recorded"].append([storage, stored_layouts[label], patch.at, patch.values])


def _filler(group: _Tensors, reproduction: Reproduction) -> Tensor:
    """Return the values for the elements of a storage that were not recorded.

    For a sliced tensor they are finite values from its slice. For the gaps between and around tensors they are noise.
    """
    generator, dtype = torch.Generator().manual_seed(0), next(iter(group.values())).dtype
    sliced = {argument_name(label) for label, tensor in group.items() if isinstance(tensor, TensorLayout)}
    for label, patch in reproduction.patches.items():
        if argument_name(label) in sliced and patch.values.dtype == dtype:
            known = patch.values.flatten()
            known = known[torch.randint(len(known), (_KNOWN_FILLER_VALUES,), generator=generator)]
            if len(finite := known[known.to(torch.complex128).isfinite()]):
                return finite
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(_RANDOM_FILLER_VALUES, generator=generator).to(dtype)
    return torch.zeros(1, dtype=dtype)  # zero is in range for any index
