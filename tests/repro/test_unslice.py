"""Reproducers of calls that were recorded in slices."""

import contextlib
import copy
import random
from dataclasses import replace

import pytest
import torch
from helpers.calls import CapturedCalls, capturing
from helpers.files import DATA
from helpers.reproducers import (
    exit_status,
    reproducer_of,
    shapes,
    write_script,
)
from helpers.samples import SLICED_ON_CPU, SPECS, sliceable_calls
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.capture.snapshot.sliced import SlicedSnapshot
from msprobe_lite.compare.checking import check
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import call_by_name
from msprobe_lite.operators.slicing.slicer import position_count, slicers_for
from msprobe_lite.records.call import Call
from msprobe_lite.records.codec.call import decode_call
from msprobe_lite.records.result import Status
from msprobe_lite.records.tree import leaves, map_leaves
from msprobe_lite.testing.injection import _FaultyDevice


class LayoutRecorder(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.mm.default:
            self.layouts = [(each.shape, each.stride()) for each in args]
        return op(*args, **kwargs or {})


def sliced_in_half(op, arguments):
    """Return the call as it is sent when half of each axis is all that fits."""
    rule = lookup(op).slicing
    slicers = slicers_for(rule, op, arguments, position_count(rule, op, arguments) - 1)
    halves = [(each, each.nbytes({axis: length // 2 + 1 for axis, length in each.axes.items()})) for each in slicers]
    snapshot = SlicedSnapshot(halves, arguments, 1 << 30, random.Random(0), torch.device("cpu"))
    snapshot.copy_outputs(call_by_name(op, arguments))
    calls = CapturedCalls()
    calls.send(snapshot.to_call(Call(str(op))))
    return calls[0]


def with_a_wrong_slice(call):
    first = call.slices[0]
    output = next(value for _, value in leaves([first.result, first.mutated]) if value is not None)
    wrong = replace(output, values=(output.values + 1).to(output.dtype))
    result, mutated = map_leaves(lambda value: wrong if value is output else value, [first.result, first.mutated])
    return replace(call, slices=(replace(first, result=result, mutated=mutated),))


def test_a_fault_of_large_sizes_is_reproduced_from_slices(tmp_path):
    def past_an_index_limit(kernel, left, other):
        result = kernel(left, other)
        result[1024:] *= 1.01
        return result

    left, right = torch.randn(96, 1100).t(), torch.randn(96, 300)
    faulty = _FaultyDevice({"mm": past_an_index_limit})
    with faulty, capturing(sample_all=False, step_bytes=8_000_000) as calls:
        left @ right
    call = calls.one("mm")
    assert max(each.result.shape[0] for each in call.slices) < 100
    script, recorder = write_script(reproducer_of(call), tmp_path), LayoutRecorder()
    assert (exit_status(script, faulty), exit_status(script, recorder)) == (1, 0)
    assert recorder.layouts == [(each.shape, each.stride()) for each in (left, right)]
    assert script.with_suffix(".pt").stat().st_size < (left.nbytes + right.nbytes) / 4


def calls_that_run_on_cpu():
    """Yield the samples of aten's sliceable operators, apart from random calls and those with no CPU kernel."""
    for name in SLICED_ON_CPU:
        for op, arguments in sliceable_calls(name) if SPECS[name].is_aten else ():
            with contextlib.suppress(RuntimeError, ValueError):
                if not lookup(op).is_random(arguments):
                    call_by_name(op, copy.deepcopy(arguments))
                    yield op, arguments


@pytest.mark.slow
def test_slices_find_their_places_in_the_whole_call(tmp_path):
    """The expected values hold only if each input and output is back at its original indices."""
    calls = list(calls_that_run_on_cpu())
    assert len(calls) > 300
    for op, arguments in calls:
        reproducer = reproducer_of(with_a_wrong_slice(sliced_in_half(op, arguments)))
        assert exit_status(write_script(reproducer, tmp_path), runs=1) == 0, op
        # The slice of a call that adds to single elements has other indices than the call, so it runs alone.
        adds_to_elements = arguments.get("accumulate") and len(arguments["indices"]) == arguments["self"].dim()
        assert ("it is run alone" if adds_to_elements else "is seeded filler") in reproducer.notes[0], op


def test_a_slice_is_run_alone_if_the_full_shapes_were_not_recorded(tmp_path):
    call = sliced_in_half(torch.ops.aten.mm.default, {"self": torch.randn(8, 3), "mat2": torch.randn(3, 6)})
    reproducer = reproducer_of(replace(with_a_wrong_slice(call), full_arguments={}))
    assert shapes(reproducer) == [list(tensor.shape) for tensor in call.slices[0].arguments.values()]
    assert "it is run alone" in reproducer.notes[0]
    assert exit_status(write_script(reproducer, tmp_path)) == 0


def test_a_version_1_sliced_call_is_rebuilt_whole(tmp_path):
    reproducer = reproducer_of(decode_call(bytearray((DATA / "v1" / "sliced.call").read_bytes())))
    assert (shapes(reproducer), exit_status(write_script(reproducer, tmp_path))) == ([[40, 6], [6, 10]], 0)


def test_a_warning_in_a_sliced_call_is_reproduced_as_itself(tmp_path):
    def truncating(op, a, b):
        return (op(a.float(), b.float()).view(torch.int32) & -65536).view(torch.float32).bfloat16()

    device, (a, b) = _FaultyDevice({"mul": truncating}), torch.randn(2, 256, 256).bfloat16()
    with device, capturing(sample_all=False, step_bytes=1 << 22) as calls:
        a * b
    call = calls.one("mul")
    assert call.slices and check(call).status is Status.WARNING
    reproducer = reproducer_of(call)
    assert [(fault.status, fault.rule) for fault in reproducer.checked.faults] == [(Status.WARNING, "bound")]
    script = write_script(reproducer, tmp_path)
    assert (exit_status(script, device), exit_status(script)) == (1, 0)
