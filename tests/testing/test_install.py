"""When `simulate_npu` works. The tests on the device itself are in `npu_sim/`."""

import re
import sys
from types import ModuleType

import pytest
import torch
from helpers.files import ROOT
from helpers.processes import run
from operators.test_npu_schemas import schemas  # noqa: F401 (a fixture)

from msprobe_lite.cli.demo import _simulated_device
from msprobe_lite.testing import simulate_npu

WITHOUT_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_the_simulated_schemas_are_those_of_the_real_wheel(schemas):  # noqa: F811
    lines = (ROOT / "msprobe_lite" / "testing" / "npu" / "schemas.txt").read_text().splitlines()
    # A line with a namespace is an operator of another library.
    ours = [torch._C.parse_schema(f"npu::{line}") for line in lines if re.match(r"\w+[.(]", line)]
    assert ours and [schema.name for schema in ours if str(schema) not in map(str, schemas[schema.name])] == []


@pytest.mark.e2e
def test_the_compatible_operators_and_a_start_after_a_backward_pass():
    script = """if True:
        import torch
        from msprobe_lite.testing import simulate_npu
        x = torch.randn(8, 8, requires_grad=True)
        x.sum().backward()
        y = x.to(simulate_npu())
        torch.nn.functional.gelu(y).sum().backward()
        exact = torch.ops.aten.gelu_backward(torch.ones(8, 8), x)
        print((y @ y).grad_fn.name(), torch.allclose(x.grad - 1, exact, atol=1e-5))"""
    done = run(sys.executable, "-c", script, env=WITHOUT_GPU | {"TORCH_NPU_USE_COMPATIBLE_IMPL": "1"})
    assert (done.stdout, done.stderr) == ("MmBackward0 True\n", "")


@pytest.mark.parametrize(
    ("obstacle", "words"),
    [
        (lambda patch: patch.setitem(sys.modules, "torch_npu", ModuleType("torch_npu")), "real torch_npu is loaded"),
        (lambda patch: patch.delattr(torch._C, "_acc"), "is too old"),
        (lambda patch: patch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "mlu"), "`mlu` has taken it"),
        (lambda patch: patch.setattr(torch.accelerator, "is_available", lambda: True), "one kind of accelerator"),
    ],
)
def test_simulate_npu_raises_and_changes_nothing_where_it_cannot_work(monkeypatch, obstacle, words):
    obstacle(monkeypatch)
    with pytest.raises(RuntimeError, match=words):
        simulate_npu()
    assert not hasattr(torch, "npu")


def test_the_demo_falls_back_to_the_cpu_and_says_why(monkeypatch, capsys):
    monkeypatch.delattr(torch._C, "_acc")
    assert _simulated_device() == "cpu"
    assert re.match(r".*plain CPU, because an NPU cannot be simulated: torch \S+ is too old", capsys.readouterr().out)
