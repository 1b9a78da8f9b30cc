"""NaNs and infinities that a statistics dump recorded."""

import json
import math

import pytest
from helpers.files import read_csv
from helpers.processes import run

from msprobe_lite.records.result import Status
from msprobe_lite.service.offline.dumps import open_dumps
from msprobe_lite.upstream.api.check import check_api
from msprobe_lite.upstream.dumps.files import find_dumps

INF = math.inf


def tensor(low, high, dtype="float32", shape=(4, 4), **figures):
    record = {"type": "torch.Tensor", "dtype": f"torch.{dtype}", "shape": list(shape), "Min": low, "Max": high}
    return record | {"Mean": 0.0, "Norm": 1.0, "requires_grad": "float" in dtype} | figures


def number(value):
    return {"type": type(value).__name__, "value": value}


USUAL, NAN, MASK = tensor(-2.0, 2.0), tensor(math.nan, math.nan), tensor(False, True, "bool")
LARGE_HALF = tensor(-1.0, 130.0, "float16")


def write_dump(folder, name, inputs, output, gradients=None):
    data = {f"{name}.0.forward": {"input_args": inputs, "input_kwargs": {}, "output": [output]}}
    if gradients:
        data[f"{name}.0.backward"] = {"input": gradients[:1], "output": gradients[1:]}
    (folder / "dump.json").write_text(json.dumps({"task": "statistics", "framework": "pytorch", "data": data}))


def results(folder, *call):
    write_dump(folder, *call)
    return [check_api(each) for each in open_dumps("cpu").read_calls(*find_dumps(folder))]


@pytest.mark.parametrize(
    ("name", "inputs", "output"),
    [
        ("Functional.gelu", [USUAL], NAN),
        ("Functional.gelu", [USUAL], tensor(-0.2, INF)),
        ("Functional.gelu", [USUAL], tensor(-0.2, 2.0, Norm=math.nan)),
        ("Torch.matmul", [USUAL, USUAL], tensor(-INF, 3.0)),
        ("Torch.log", [tensor(0.5, 2.0)], tensor(-INF, 0.7)),
        ("Torch.div", [USUAL, tensor(1.0, 2.0)], NAN),
        ("Torch.softmax", [USUAL, number(-1)], NAN),
        ("Functional.dropout", [USUAL, number(0.1)], NAN),
        ("NPU.npu_rms_norm", [USUAL, tensor(0.5, 1.0, shape=[4])], NAN),
    ],
)
def test_a_value_that_the_ranges_rule_out_is_an_error(tmp_path, name, inputs, output):
    (result,) = results(tmp_path, name, inputs, output)
    assert result.status is Status.ERROR and "from finite inputs" in result.message


@pytest.mark.parametrize(
    ("name", "inputs", "output"),
    [
        ("Torch.log", [USUAL], NAN),
        ("Torch.log", [tensor(0.0, 1.0)], tensor(-INF, 0.0)),
        ("Torch.exp", [tensor(0.0, 200.0)], tensor(1.0, INF)),
        ("Tensor.masked_fill", [USUAL, MASK, number(-INF)], tensor(-INF, 2.0)),
        ("Torch.softmax", [tensor(-INF, 2.0), number(-1)], NAN),
        ("Functional.gelu", [NAN], NAN),
        ("Functional.cross_entropy", [USUAL, tensor(-100, -100, "int64", [4])], NAN | {"shape": []}),
        ("Functional.gelu", [USUAL], tensor(-0.2, 2.0, Mean=INF, Norm=INF)),
    ],
)
def test_a_value_that_the_inputs_explain_blames_no_kernel(tmp_path, name, inputs, output):
    (result,) = results(tmp_path, name, inputs, output)
    assert result.status in (Status.PASS, Status.WARNING) and "the dump recorded" not in result.message


@pytest.mark.parametrize(
    ("name", "inputs", "output"),
    [
        ("Torch.div", [USUAL, USUAL], tensor(-9.0, INF)),
        ("Torch.matmul", [LARGE_HALF, LARGE_HALF], tensor(0.0, INF, "float16")),
        ("Functional.cross_entropy", [USUAL, tensor(-100, 3, "int64", [4])], NAN | {"shape": []}),
    ],
)
def test_a_value_that_some_inputs_in_the_ranges_give_is_a_warning(tmp_path, name, inputs, output):
    (result,) = results(tmp_path, name, inputs, output)
    assert result.status is Status.WARNING and "the dump recorded" in result.message


@pytest.mark.parametrize(
    ("call", "blamed"),
    [
        (("Functional.gelu", [USUAL], USUAL, [USUAL, NAN]), ["backward"]),
        (("Functional.gelu", [USUAL], USUAL, [NAN, NAN]), []),
        (("Torch.tanh", [USUAL], NAN, [USUAL, NAN]), ["forward"]),
        (("Torch.sqrt", [tensor(0.0, 4.0)], tensor(0.0, 2.0), [USUAL, tensor(-1.0, INF)]), []),
    ],
)
def test_backward_is_blamed_only_for_what_begins_in_it(tmp_path, call, blamed):
    assert [each.origin.phase for each in results(tmp_path, *call) if each.status is Status.ERROR] == blamed


def test_an_infinite_integer_is_reported_as_damage(tmp_path):
    (result,) = results(tmp_path, "Torch.abs", [tensor(0, INF, "int64")], tensor(0, 3, "int64"))
    assert result.status is Status.SKIP and "malformed" in result.message


@pytest.mark.e2e
def test_an_undecided_value_is_not_clean_and_the_first_line_names_the_device(tmp_path):
    write_dump(tmp_path, "Torch.div", [USUAL, USUAL], NAN | {"Min": -INF, "Max": INF})
    done = run("msprobe-lite", "check", tmp_path, "--out", tmp_path / "out", "--device", "cpu", "--devices", "cpu")
    assert done.returncode == 2 and "this host's cpu, not on an NPU" in done.stdout.splitlines()[0], done.stdout
    (row,) = read_csv(*(tmp_path / "out").glob("*_result_*.csv"))
    assert row["Forward Test Success"] == "Warning"
