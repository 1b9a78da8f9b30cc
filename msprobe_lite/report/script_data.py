"""The data of a reproducer: plain values and tensors, which `torch.load` reads with `weights_only`."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.records.call import Blank, Snapshot, leaves, map_leaves, span_of, stored_shape
from msprobe_lite.records.reproduction import Expectation, Reproduction
from msprobe_lite.report import script_parts

DATA_VERSION = 1
# In elements. An offset is kept up to a multiple of this, since alignment can select the kernel.
_ALIGNMENT = 256
_FILLER_VALUES = 4096

Tensors = dict[str, Snapshot | Blank]


def data_of(reproduction: Reproduction) -> dict[str, Any]:
    call = reproduction.call
    modes = call.device.modes
    data: dict[str, Any] = {"version": DATA_VERSION, "device": call.device.type}
    data |= {"memories": [], "on_host": [], "tensors": {}, "recorded": [], "surrounded": {}}
    data["reduced"] = ["reduced products" in modes, "reduced convolutions" in modes]
    data["expectations"] = [entry for each in reproduction.expectations for entry in _entries(each)]
    tensors = {label: value for label, value in leaves(call.arguments) if isinstance(value, Snapshot | Blank)}
    for group in _overlapping(tensors):
        _add_memory(data, group, reproduction)
    # A view would take all of its storage into the file.
    compact: dict[str, Any] = map_leaves(_own_copy, data)
    return compact


def _own_copy(value: Any) -> Any:
    return value.clone(memory_format=torch.contiguous_format) if isinstance(value, Tensor) else value


def _entries(expectation: Expectation) -> Iterator[list[Any]]:
    """Whatever else they let pass, they must not let the recorded output pass."""
    label, tests = expectation.label, expectation.tests
    unplaced = [[label, (), name, given] for name, given in tests.items()]
    if expectation.recorded is not None and not script_parts.complaints({label: expectation.recorded}, unplaced):
        if expectation.is_drawn:
            return
        tests = tests | {"not_again": {"recorded": torch.as_tensor(expectation.recorded)}}
    for name, given in tests.items():
        yield [label, expectation.at, name, given]


def _end(tensor: Snapshot | Blank) -> int:
    return tensor.offset + span_of(tensor.shape, tensor.strides)


def _overlapping(tensors: Tensors) -> list[Tensors]:
    """Views that lie far apart in one flat buffer get a memory each."""
    groups: list[Tensors] = []
    last, end = None, 0
    for label, tensor in sorted(tensors.items(), key=lambda item: (*_home(item[1]), item[1].offset)):
        if _home(tensor) != last or tensor.offset >= end:
            groups.append({})
            last, end = _home(tensor), 0
        groups[-1][label], end = tensor, max(end, _end(tensor))
    return groups


def _home(tensor: Snapshot | Blank) -> tuple[int, str, str]:
    return tensor.storage, str(tensor.dtype), tensor.device


def _add_memory(data: dict[str, Any], group: Tensors, reproduction: Reproduction) -> None:
    call, number, first = reproduction.call, len(data["memories"]), next(iter(group.values()))
    # An offset that was not zero stays so.
    shift = max(first.offset // _ALIGNMENT - 1, 0) * _ALIGNMENT
    stored = {
        label: [stored_shape(tensor.shape, tensor.strides), tensor.strides, tensor.offset - shift]
        for label, tensor in group.items()
    }
    trampled = [label for label in group if label in call.trampled]
    length = max(map(_end, group.values())) - shift + _ALIGNMENT * bool(trampled)
    # An NPU takes another path for a view than for a tensor that is all of its storage.
    is_plain = torch.empty(first.shape, device="meta").stride() == first.strides and length == math.prod(first.shape)
    data["memories"].append([_filler(group, reproduction), first.shape if is_plain else [length]])
    data["on_host"] += [number] * (first.device != call.device.type)
    data["surrounded"] |= {f"changes beside {label}": [number, list(stored.values())] for label in trampled}
    for label, tensor in group.items():
        data["tensors"][label] = [number, [tensor.shape, tensor.strides, tensor.offset - shift]]
        if isinstance(tensor, Snapshot):
            values = tensor.values.conj_physical() if tensor.conj else tensor.values
            data["recorded"].append([number, stored[label], (), -values if tensor.neg else values])
        elif patch := reproduction.patches.get(label):
            data["recorded"].append([number, stored[label], patch.at, patch.values])


def _filler(group: Tensors, reproduction: Reproduction) -> Tensor:
    """For a blank, finite values that its argument is known to hold. Between and beside tensors, noise."""
    generator, dtype = torch.Generator().manual_seed(0), next(iter(group.values())).dtype
    names = {label.partition("[")[0] for label, tensor in group.items() if isinstance(tensor, Blank)}
    for label, patch in reproduction.patches.items():
        if label.partition("[")[0] in names and patch.values.dtype == dtype:
            known = patch.values.flatten()
            known = known[torch.randint(len(known), (_FILLER_VALUES,), generator=generator)]
            if len(finite := known[known.to(torch.complex128).isfinite()]):
                return finite
    is_float = dtype.is_floating_point or dtype.is_complex
    # Zero is in range for any index.
    return torch.randn(61, generator=generator).to(dtype) if is_float else torch.zeros(1, dtype=dtype)
