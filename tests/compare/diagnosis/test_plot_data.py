"""The plot data of an output that did not pass."""

import math

import msgspec
import pytest
import torch
from helpers.calls import call_of, capturing, tampered
from helpers.verdicts import add_at

from msprobe_lite.capture.snapshot.host_copy import snapshot_of
from msprobe_lite.compare.checking import check
from msprobe_lite.compare.diagnosis import plot_data
from msprobe_lite.records.call import Call, CallSlice, FullTensor
from msprobe_lite.records.result import Result, Status
from msprobe_lite.testing import FAULTS, inject


def test_a_passing_call_has_no_plot_data(monkeypatch):
    drawn = []
    monkeypatch.setattr(plot_data, "_compute_plot_data", lambda *arguments: drawn.append(arguments))
    for values in (torch.randn(8), torch.randn(8, dtype=torch.complex64), torch.arange(8)):
        assert check(call_of(torch.mul, values, 3)).status is Status.PASS
    assert not drawn


def marked_cells(plot):
    return {(y, x): count for y, line in enumerate(plot.grid) for x, count in enumerate(line) if count}


def test_a_wrong_tile_shows_in_its_cell_and_beside_the_peer(device):
    call = call_of(torch.mm, torch.randn(96, 8).bfloat16(), torch.randn(8, 128).bfloat16())
    call = tampered(tampered(call, add_at((slice(92, 96), slice(8, 12)), 8)), add_at((93, 9), 100))
    result = check(call, device)
    plot = result.outputs[0].plot_data
    assert (plot.marks, marked_cells(plot)) == ("beyond the bound", {(23, 2): 16})
    assert plot.worst[0].index == (93, 9)
    assert plot.worst[0].error == pytest.approx(108, abs=1)
    assert sum(plot.device_ulps) == sum(plot.peer_ulps) == 96 * 128
    assert sum(plot.device_ulps[4:]) - sum(plot.peer_ulps[4:]) == 16
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(result), type=Result) == result


@pytest.mark.slow
def test_errors_are_plotted_against_the_input_that_explains_them():
    with inject("F01"), capturing() as calls:
        FAULTS["F01"].workload("cpu")
    plot = check(calls.named("hardswish_backward")[0]).outputs[0].plot_data
    assert plot.against == "input self"
    assert {value for value, _ in plot.marked_points} == {3}


@pytest.mark.parametrize(
    "function",
    [
        torch.exp,
        torch.nn.functional.hardswish,
        lambda values: torch.ops.aten.hardswish_backward(torch.ones(6, 50), values),
        lambda values: torch.ops.aten.elu_backward(torch.ones(6, 50), 1, 1, 1, False, values),
        lambda values: values.bfloat16(),
        lambda values: torch._foreach_exp([values]),
        lambda values: values.mul_(2),
    ],
)
def test_an_elementwise_operator_is_plotted_against_its_input(function):
    values = torch.randn(6, 50)
    values[2, 7] = values[4, 1] = 3
    call = tampered(call_of(function, values), add_at(([2, 4], [7, 1])))
    plot = check(call).outputs[0].plot_data
    label = plot.against.removeprefix("input ")
    assert label.startswith("self") and {value for value, _ in plot.marked_points} == {3}
    assert [element.inputs[label] for element in plot.worst] == ["3", "3"]
    assert plot.other_axes[-1].against == "expected value"
    assert {len(axis.values) for axis in plot.other_axes} == {len(plot.marked_points + plot.other_points)}


def test_a_broadcast_input_can_explain_the_errors():
    call = tampered(call_of(torch.mul, torch.randn(60, 5), torch.arange(5.0)), add_at((slice(None), 4)))
    plot = check(call).outputs[0].plot_data
    assert (plot.against, plot.worst[0].inputs["other"]) == ("input other", "4")


def test_the_size_of_an_exact_operators_error_is_known_in_ulps():
    call = tampered(call_of(torch.clone, torch.ones(4)), add_at(1, 3 * 2**-23))
    assert check(call).outputs[0].plot_data.max_ulps == 3


def test_a_slice_is_plotted_at_its_position_in_the_full_tensor():
    part = tampered(call_of(torch.exp, torch.randn(2, 32)), add_at((1, 5)))
    full_tensors = {label: FullTensor(label, (240, 32), (("rows", 1),)) for label in ("self", "output 0")}
    call_slice = CallSlice(part.arguments, part.result, {}, {"rows": snapshot_of(torch.tensor([0, 205]))}, full_tensors)
    plot = check(Call(part.op, slices=(call_slice,))).outputs[0].plot_data
    assert [element.index for element in plot.worst] == [(205, 5)]
    assert marked_cells(plot) == {(20, 5): 1}
    assert [y for y, line in enumerate(plot.grid) if None not in line] == [0, 20]
    assert {y: rows for y, rows in enumerate(plot.checked_rows) if rows} == {0: 1, 20: 1}


@pytest.mark.parametrize("shape", [(), (1,), (70,), (2, 3, 5, 7)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.complex64, torch.int64, torch.bool])
@pytest.mark.parametrize("function", [torch.clone, lambda values: values * values])
def test_every_shape_and_dtype_can_be_plotted(function, dtype, shape):
    wrong_value = math.nan if dtype.is_floating_point else 0
    call = tampered(call_of(function, torch.ones(shape, dtype=dtype)), lambda values: values.fill_(wrong_value))
    (output,) = check(call).outputs
    assert sum(marked_cells(output.plot_data).values()) == output.outside == math.prod(shape)
    assert sum(output.plot_data.checked_rows) * sum(output.plot_data.checked_columns) == math.prod(shape)


def test_a_fault_within_the_bound_marks_what_is_not_the_nearest_value():
    call = call_of(torch.exp, (0.6 * torch.rand(4096)).bfloat16())  # all results lie in one binade
    (output,) = check(tampered(call, lambda values: (values.view(torch.int16) + 1).view(torch.bfloat16))).outputs
    assert (output.status > Status.PASS, output.outside) == (True, 0)
    assert output.plot_data.marks == "not the nearest value"
    assert output.plot_data.device_ulps[0] < 10 < 4000 < output.plot_data.peer_ulps[0]


def test_a_verdict_stays_small_however_much_is_wrong():
    large = check(tampered(call_of(torch.exp, torch.randn(400, 500)), lambda values: values + torch.rand(400, 500)))
    assert large.outputs[0].plot_data
    assert len(msgspec.msgpack.encode(large)) < 6500
    call = call_of(torch._foreach_exp, [torch.zeros(4) for _ in range(6)])
    for position, by in enumerate([1, 6, 2, 5, 4, 3]):
        call = tampered(call, add_at(0, by), position)
    assert [bool(output.plot_data) for output in check(call).outputs] == [False, True, False, True, True, False]


def test_a_failure_in_the_plot_data_keeps_the_verdict(monkeypatch):
    call = tampered(call_of(torch.exp, torch.randn(9)), add_at(2))
    whole = check(call)
    monkeypatch.setattr(plot_data, "_grid", lambda *_: torch.empty(-1))
    assert check(call).outputs == (msgspec.structs.replace(whole.outputs[0], plot_data=None),)
