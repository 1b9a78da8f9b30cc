"""A reproducer exits with 1 on the faulty device and with 0 on a healthy one, whole, from slices, or shrunk."""

import ast
import contextlib
import copy
import random
import shutil
import sys
from dataclasses import replace

import pytest
import torch
from reproducers import drafted, exit_status, in_halves, with_a_wrong_piece, worst_of_each_operator, written
from slice_cases import FAMILIES
from support import SAMPLES, call_of, capturing, read_csv, tampered
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

from msprobe_lite.cli.commands import app
from msprobe_lite.cli.repro_draft import draft_of
from msprobe_lite.cli.repro_shrink import NotShrunk, shrunk
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.operators import kinds
from msprobe_lite.operators.schemas import call_by_name
from msprobe_lite.records.body import FormatError
from msprobe_lite.records.call import leaves
from msprobe_lite.records.call_codec import decode_call
from msprobe_lite.records.policy import Policy, Tolerance
from msprobe_lite.report.picking import pick_call
from msprobe_lite.report.reading import find_store
from msprobe_lite.testing import FAULTS, inject
from msprobe_lite.testing.device import _FaultyDevice

STORE = "msprobe_20261225000000.sqlite"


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


def cases_that_a_cpu_takes(family):
    random.seed(0)
    for op, arguments, _ in family():
        with contextlib.suppress(RuntimeError, ValueError):
            if op.namespace == "aten" and not kinds.is_random(str(op), arguments):
                call_by_name(op, copy.deepcopy(arguments))
                yield op, arguments


def test_slices_find_their_places_in_the_whole_call(tmp_path):
    """Their expected values hold only if each input and output lies where it lay."""
    whole = set()
    for name, family in FAMILIES.items():
        for op, arguments in list(cases_that_a_cpu_takes(family)):
            draft = drafted(with_a_wrong_piece(in_halves(op, arguments)))
            assert exit_status(written(draft, tmp_path), runs=1) == 0, op
            whole |= {name} if "amid seeded filler" in draft.notes[0] else set()
    assert all("attention" in name or name == "cache_writes" for name in FAMILIES.keys() - whole)


def wrong_tanh(**changes):
    return replace(tampered(call_of(torch.tanh, torch.randn(5, 7)), lambda values: values * 1.001), **changes)


def test_the_script_imports_torch_and_the_standard_library_alone(tmp_path):
    tree = ast.parse(written(drafted(wrong_calls("F01")[0]), tmp_path).read_text())
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"torch"}


def test_what_a_record_says_stays_text(tmp_path):
    text = f"coding: rot13 '\"\\\nopen({str(tmp_path / 'ran')!r}, 'w')\r\x1b[2J"
    draft = drafted(wrong_tanh())
    script = written(draft._replace(notes=(text,)), tmp_path)
    assert exit_status(script) == 0 and "\x1b" not in script.read_text()
    with_text = replace(draft.call, arguments=draft.call.arguments | {"approximate": text})
    assert exit_status(written(draft._replace(call=with_text), tmp_path)) == 2
    assert not (tmp_path / "ran").exists()
    with pytest.raises(FormatError, match="names that no operator has"):
        written(draft._replace(call=replace(draft.call, arguments={text: 1})), tmp_path)


def test_the_bounds_are_those_of_the_config(tmp_path):
    def off_by(factor):
        return _FaultyDevice({"tanh": lambda right, x: right(x) * factor})

    loose = Policy(tolerances=(Tolerance(operator=("tanh",), rtol=1e-4),))
    script = written(draft_of(wrong_tanh(), loose), tmp_path)
    assert [exit_status(script, off_by(factor)) for factor in (1.00005, 1.001)] == [0, 1]
    assert exit_status(written(drafted(wrong_tanh()), tmp_path), off_by(1.00005)) == 1


def test_a_call_that_is_right_or_wrong_only_between_draws_is_refused():
    with pytest.raises(MsprobeError, match="it is within the bound"):
        drafted(call_of(torch.tanh, torch.randn(5)))
    with pytest.raises(MsprobeError, match="a single draw"):
        drafted(wrong_calls("F15b")[0])


@pytest.mark.parametrize(
    ("name", "rank", "words"),
    [
        ("Aten.abz.0", None, "has no call named Aten.abz.0; these can be reproduced: Aten.abs"),
        ("abs", 5, "has no call named abs on rank 5"),
        ("PASSING", None, "passed, so there is nothing to reproduce"),
    ],
)
def test_a_wrong_name_gets_the_right_ones(tmp_path, name, rank, words):
    name = name.replace("PASSING", read_csv(SAMPLES / "v1" / "rows.csv")[0]["API Name"])
    with pytest.raises(FileNotFoundError, match=words):
        pick_call(find_store(shutil.copytree(SAMPLES / "v1", tmp_path / "v1") / STORE, None), name, rank)


def test_the_users_own_files_are_not_overwritten(tmp_path):
    store = shutil.copytree(SAMPLES / "v1", tmp_path / "v1") / STORE

    def repro(name):
        return CliRunner().invoke(app, ["repro", str(store), "abs", "--out", str(tmp_path / name)])

    for name in ("train.py", "model.pt"):
        (tmp_path / name).write_text("mine")
    assert ["is no reproducer's" in str(repro(name).exception) for name in ("train.py", "model.py")] == [True, True]
    assert [(tmp_path / name).read_text() for name in ("train.py", "model.pt")] == ["mine", "mine"]
    assert [repro("new.py").exit_code for _ in range(2)] == [0, 0] and exit_status(tmp_path / "new.py") == 0


def test_a_version_1_sliced_call_is_rebuilt_whole(tmp_path):
    draft = drafted(decode_call(bytearray((SAMPLES / "v1" / "sliced.call").read_bytes())))
    assert (shapes(draft), exit_status(written(draft, tmp_path))) == ([[40, 6], [6, 10]], 0)
