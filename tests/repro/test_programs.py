"""`repro` writes out a wrong compiled graph as a script."""

import runpy
import sys
from dataclasses import replace
from unittest import mock

import msgspec
import pytest
import torch
from helpers import wrong_compilers
from helpers.calls import capturing_everything
from helpers.models import train
from helpers.processes import run
from helpers.wrong_compilers import FAULTS, Model, gelu_as_relu
from torch.utils.checkpoint import checkpoint

import msprobe_lite as msprobe
from msprobe_lite.capture.sources.compiled import evidence
from msprobe_lite.errors import MsprobeError
from msprobe_lite.records.programs import PROGRAM, decode_program
from msprobe_lite.repro.programs import has_program, write_program

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch._dynamo.reset()


def wrong_call(backend, work=lambda model: train(model, 1)):
    with capturing_everything() as calls:
        work(torch.compile(Model(), backend=backend))
    (call,) = filter(has_program, calls)
    return call


def exit_status(script):
    torch._dynamo.reset()
    with mock.patch.object(sys, "argv", [script]), pytest.raises(SystemExit) as end:
        runpy.run_path(str(script), run_name="__main__")
    return end.value.code


def with_backend(script, backend, monkeypatch):
    monkeypatch.setattr(wrong_compilers, "BACKEND", backend, raising=False)
    script.write_text(script.read_text().replace("BACKEND = None", "from helpers.wrong_compilers import BACKEND"))
    return script


@pytest.mark.parametrize("name", ["the scale is dropped", "a wrong last column", "gelu's gradient is 1% off"])
@pytest.mark.parametrize("max_bytes", [1 << 20, 0], ids=["with values", "with filler"])
def test_the_script_fails_with_the_wrong_backend_and_passes_with_a_right_one(name, max_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(evidence, "MAX_EVIDENCE_BYTES", max_bytes)
    write_program(script := tmp_path / "repro.py", wrong_call(FAULTS[name].backend), [])
    (marked,) = [line for line in script.read_text().splitlines() if "the first wrong value" in line]
    assert marked.startswith(f"    {FAULTS[name].node} = ")
    assert exit_status(script) == 2  # it cannot name this backend
    assert exit_status(with_backend(script, FAULTS[name].backend, monkeypatch)) == 1
    assert exit_status(with_backend(script, "aot_eager", monkeypatch)) == 0


def test_a_graph_that_ran_under_autocast_runs_so_again(tmp_path, monkeypatch):
    backend = FAULTS["softmax over another axis"].backend
    call = wrong_call(backend, torch.autocast("cpu")(lambda model: train(model, 1)))
    write_program(script := tmp_path / "repro.py", call, [])
    assert torch.load(script.with_suffix(".pt"))["autocast"] is torch.bfloat16
    assert exit_status(with_backend(script, backend, monkeypatch)) == 1


def test_the_bodies_of_two_checkpoints_keep_their_values_apart(tmp_path):
    def block(x):
        return x.sin()

    def function(x):
        first = checkpoint(block, x, use_reentrant=False)
        return first - checkpoint(block, 2 * x, use_reentrant=False)

    with capturing_everything() as calls:
        torch.compile(function, backend=lambda module, _: lambda x: [module(x)[0] + 1])(x := torch.randn(4))
    write_program(script := tmp_path / "repro.py", next(filter(has_program, calls)), [])
    assert torch.equal(runpy.run_path(str(script))["graph"](x)[0], function(x))


def test_a_fault_in_inductors_generated_code(tmp_path):
    with (fault := FAULTS["inductor's tanh clamps"]).context():
        write_program(script := tmp_path / "repro.py", wrong_call("inductor"), [])
    with fault.context():
        assert exit_status(script) == 1
    assert exit_status(script) == 0


@pytest.mark.e2e
def test_the_whole_way_from_a_run_to_a_script(tmp_path):
    with msprobe.attach(model := Model(), out=tmp_path) as session:
        train(torch.compile(model, backend=gelu_as_relu), 1)
    (finding,) = session.summary.findings
    assert (finding.operator, finding.module) == ("Compiled.Model", "block")
    done = run("msprobe-lite", "repro", tmp_path, "Compiled.Model", "--out", tmp_path / "repro.py")
    assert done.returncode == 0, done.stderr
    assert exit_status(tmp_path / "repro.py") == 1
    (page,) = tmp_path.glob("*.html")
    assert "the first wrong value is in the node" in page.read_text()


@pytest.mark.parametrize(
    "change",
    [
        {"target": "os.system"},
        {"target": "torch.load"},
        {"target": "torch.save"},
        {"target": "torch.ops.aten.from_file"},
        {"target": "_operator.methodcaller"},
        {"target": "getattr", "args": [{"node": 0}, "__class__"]},
        {"kind": "call_method", "target": "__reduce_ex__"},
        {"name": "x; print(1)"},
        {"kwargs": {"a=print(1), b": 1}},
        {"args": [{"torch": "hub"}]},
        {"args": [{"node": 10_000}]},
    ],
    ids=str,
)
def test_a_record_cannot_put_other_code_into_a_script(change, tmp_path):
    call = wrong_call(gelu_as_relu)
    program = decode_program(call.arguments[PROGRAM])
    write_program(tmp_path / "repro.py", call, [])
    (tmp_path := tmp_path / "changed").mkdir()
    program.nodes[-2] = msgspec.structs.replace(program.nodes[-2], **change)
    with pytest.raises(MsprobeError):
        write_program(
            tmp_path / "repro.py",
            replace(call, arguments=call.arguments | {PROGRAM: msgspec.json.encode(program).decode()}),
            [],
        )
    assert not [*tmp_path.iterdir()]
