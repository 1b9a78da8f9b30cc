"""A reproducer exits with 1 on the faulty device and with 0 on a healthy one, whole, from slices, or shrunk."""

import random

import pytest
import torch
from reproducers import drafted, exit_status, in_halves, with_a_wrong_piece, worst_of_each_operator, written
from slice_cases import FAMILIES
from support import capturing
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.cli.repro_shrink import NotShrunk, shrunk
from msprobe_lite.operators import kinds
from msprobe_lite.records.call import Blank, leaves
from msprobe_lite.records.policy import Policy
from msprobe_lite.testing import FAULTS, inject
from msprobe_lite.testing.device import _FaultyDevice


def wrong_calls(fault):
    with inject(fault), capturing() as calls:
        FAULTS[fault].workload("cpu")
    return worst_of_each_operator(calls, FAULTS[fault].operators)


def statuses(draft, folder, device):
    script = written(draft, folder)
    return exit_status(script, device, runs=2000), exit_status(script)


def shapes(draft):
    return [list(value.shape) for _, value in leaves(draft.call.arguments) if hasattr(value, "strides")]


@pytest.mark.parametrize("fault", sorted(FAULTS.keys() - {"F15b", "F21"}))
def test_each_fault_of_the_catalogue_is_reproduced(fault, tmp_path):
    for call in wrong_calls(fault):
        draft = drafted(call)
        assert statuses(draft, tmp_path, inject(fault)) == (1, 0), call.op
        assert "not_again" not in [name for _, _, name, _ in draft.data["expectations"]]


@pytest.mark.parametrize(
    ("fault", "due"),
    [
        ("F03", [[1], [1]]),
        ("F04", [[2, 2]] * 3),  # the least that can be transposed
        ("F07", [[1, 1], [1, 1]]),  # only on backward's thread
        ("F12", [[1, 1], [1]]),
        ("F16", [[1, 1, 1]]),
        ("F22", [[1], []]),  # the scalar keeps its offset
        ("F23", [[512, 2]]),  # it needs that many rows
    ],
)
def test_shrinking_keeps_just_what_the_fault_needs(fault, due, tmp_path):
    draft = min(map(drafted, wrong_calls(fault)), key=lambda each: each.call.op)
    small = shrunk(draft, Policy(), None, False, fault)
    assert (shapes(small), statuses(small, tmp_path, inject(fault))) == (due, (1, 0))


def test_a_shrunk_case_is_clearly_wrong():
    (call,) = (call for call in wrong_calls("F06") if call.op == "aten.sum.dim_IntList")
    small = shrunk(drafted(call), Policy(), None, False, "F06")
    assert small.call.arguments["self"].values.numel() < 600 and small.judged.faults[0].bound_used >= 3


def test_shrinking_on_a_healthy_device_says_so():
    with pytest.raises(NotShrunk, match="cpu gave no such wrong result"):
        shrunk(drafted(wrong_calls("F11")[0]), Policy(), None, False, None)


class Noting(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.mm.default:
            self.layouts = [(each.shape, each.stride()) for each in args]
        return op(*args, **kwargs or {})


def test_a_fault_of_large_sizes_is_reproduced_from_slices(tmp_path):
    def past_an_index_limit(right, left, other):
        result = right(left, other)
        result[1024:] *= 1.01
        return result

    left, right = torch.randn(96, 1100).t(), torch.randn(96, 300)
    faulty = _FaultyDevice({"mm": past_an_index_limit})
    with faulty, capturing(everything=False, step_bytes=8_000_000) as calls:
        left @ right
    call = calls.one("mm")
    assert max(piece.result.shape[0] for piece in call.pieces) < 100
    script, noting = written(drafted(call), tmp_path), Noting()
    assert (exit_status(script, faulty), exit_status(script, noting)) == (1, 0)
    assert noting.layouts == [(each.shape, each.stride()) for each in (left, right)]
    assert script.with_suffix(".pt").stat().st_size < (left.nbytes + right.nbytes) / 4


@pytest.mark.parametrize("name", FAMILIES)
def test_slices_find_their_places_in_the_whole_call(name, tmp_path):
    """Their expected values hold only if each input and output lies where it lay."""
    random.seed(0)
    for op, arguments, _ in FAMILIES[name]():
        if op.namespace != "aten" or not op.has_kernel_for_dispatch_key("CPU") or kinds.is_random(str(op), arguments):
            continue
        draft = drafted(with_a_wrong_piece(in_halves(op, arguments)))
        print(
            op,
            draft.notes[0][:6],
            any(isinstance(v, Blank) for _, v in leaves(draft.call.arguments)),
            [e[2] for e in draft.data["expectations"]],
        )
        assert exit_status(written(draft, tmp_path), runs=1) == 0, op
