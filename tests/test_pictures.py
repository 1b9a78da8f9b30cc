"""What `compare` draws of an output that did not pass."""

import math

import msgspec
import pytest
import torch
from support import call_of, capturing, tampered

from msprobe_lite.capture.snapshots import snapshot_of
from msprobe_lite.compare import check, pictures
from msprobe_lite.records.call import Call, Piece, Whole
from msprobe_lite.records.result import Result, Status
from msprobe_lite.report import charts
from msprobe_lite.testing import FAULTS, inject


def raised(index, by=1):
    def change(values):
        values[index] += by

    return change


def marked_cells(picture):
    return {(y, x): count for y, line in enumerate(picture.grid) for x, count in enumerate(line) if count}


def test_a_passing_call_draws_nothing(monkeypatch):
    drawn = []
    monkeypatch.setattr(pictures, "_drawn", lambda *arguments: drawn.append(arguments))
    for values in (torch.randn(8), torch.randn(8, dtype=torch.complex64), torch.arange(8)):
        assert check(call_of(torch.mul, values, 3)).status is Status.PASS
    assert not drawn


def test_a_wrong_tile_shows_in_its_cell_and_beside_the_peer(device):
    call = call_of(torch.mm, torch.randn(96, 8).bfloat16(), torch.randn(8, 128).bfloat16())
    call = tampered(tampered(call, raised((slice(92, 96), slice(8, 12)), 8)), raised((93, 9), 100))
    result = check(call, device)
    picture = result.outputs[0].picture
    assert (picture.marks, marked_cells(picture)) == ("beyond the bound", {(23, 2): 16})
    assert picture.worst[0].index == (93, 9)
    assert picture.worst[0].error == pytest.approx(108, abs=1)
    assert sum(picture.device_ulps) == sum(picture.peer_ulps) == 96 * 128
    assert sum(picture.device_ulps[4:]) - sum(picture.peer_ulps[4:]) == 16
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(result), type=Result) == result


def test_errors_are_drawn_against_the_input_that_explains_them():
    with inject("F01"), capturing() as calls:
        FAULTS["F01"].workload("cpu")
    picture = check(calls.named("hardswish_backward")[0]).outputs[0].picture
    assert picture.against == "input self"
    assert {value for value, _ in picture.marked_points} == {3}


def test_a_piece_is_drawn_where_it_lies_in_the_whole():
    part = tampered(call_of(torch.exp, torch.randn(2, 32)), raised((1, 5)))
    wholes = {label: Whole(label, (240, 32), (("rows", 1),)) for label in ("self", "output 0")}
    piece = Piece(part.arguments, part.result, {}, {"rows": snapshot_of(torch.tensor([0, 205]))}, wholes)
    picture = check(Call(part.op, pieces=(piece,))).outputs[0].picture
    assert [element.index for element in picture.worst] == [(205, 5)]
    assert marked_cells(picture) == {(20, 5): 1}
    assert [y for y, line in enumerate(picture.grid) if None not in line] == [0, 20]


@pytest.mark.parametrize("shape", [(), (1,), (70,), (2, 3, 5, 7)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.complex64, torch.int64, torch.bool])
@pytest.mark.parametrize("function", [torch.clone, lambda values: values * values])
def test_every_shape_and_dtype_has_a_picture_that_can_be_drawn(function, dtype, shape):
    spoiled = math.nan if dtype.is_floating_point else 0
    call = tampered(call_of(function, torch.ones(shape, dtype=dtype)), lambda values: values.fill_(spoiled))
    (output,) = check(call).outputs
    assert sum(marked_cells(output.picture).values()) == output.outside == math.prod(shape)
    for x, y, _ in charts.scatter(output.picture).dots:
        assert charts.LEFT < x < charts.RIGHT
        assert charts.TOP < y < charts.BOTTOM
    assert {box.kind for box in charts.error_map(output, output.picture).boxes} == {"marked"}


def test_a_fault_within_the_bound_marks_what_is_not_the_nearest_value():
    call = call_of(torch.exp, (0.6 * torch.rand(4096)).bfloat16())  # all results lie in one binade
    (output,) = check(tampered(call, lambda values: (values.view(torch.int16) + 1).view(torch.bfloat16))).outputs
    assert (output.status > Status.PASS, output.outside) == (True, 0)
    assert output.picture.marks == "not the nearest value"
    assert output.picture.device_ulps[0] < 10 < 4000 < output.picture.peer_ulps[0]


def test_a_verdict_stays_small_however_much_is_wrong():
    large = check(tampered(call_of(torch.exp, torch.randn(400, 500)), lambda values: values + torch.rand(400, 500)))
    assert large.outputs[0].picture
    assert len(msgspec.msgpack.encode(large)) < 5000
    call = call_of(torch._foreach_exp, [torch.zeros(4) for _ in range(6)])
    for position, by in enumerate([1, 6, 2, 5, 4, 3]):
        call = tampered(call, raised(0, by), position)
    assert [bool(output.picture) for output in check(call).outputs] == [False, True, False, True, True, False]


def test_a_picture_that_fails_leaves_the_verdict(monkeypatch):
    call = tampered(call_of(torch.exp, torch.randn(9)), raised(2))
    whole = check(call)
    monkeypatch.setattr(pictures, "_grid", lambda *_: torch.empty(-1))
    assert check(call).outputs == (msgspec.structs.replace(whole.outputs[0], picture=None),)
