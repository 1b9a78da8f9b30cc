"""`msprobe-lite check` on mindstudio-probe's dumps."""

import json
import math
import shutil

import pytest
import torch
from helpers.files import DATA, read_csv
from helpers.processes import run

from msprobe_lite.errors import FormatError
from msprobe_lite.records.result import Status
from msprobe_lite.service.offline.dumps import open_dumps
from msprobe_lite.testing.injection import _FaultyDevice
from msprobe_lite.upstream.api.check import check_api
from msprobe_lite.upstream.dumps.files import find_dumps
from msprobe_lite.upstream.dumps.synthesize import synthesize_tensor

DUMPS = DATA / "upstream_dumps"


@pytest.fixture
def rank(tmp_path):
    """The tensor dump, moved."""
    return shutil.copytree(DUMPS / "tensor" / "step0" / "rank0", tmp_path / "moved here" / "step7" / "rank2")


def verdicts(path, dumps=None):
    (file,) = find_dumps(path)
    calls = list((dumps or open_dumps("cpu")).read_calls(file))
    return {f"{call.origin.source}.{call.origin.phase}": check_api(call) for call in calls}


def with_status(results, status):
    return sorted(name for name, result in results.items() if result.status is status)


def tamper(path):
    tensor = torch.load(path)
    tensor.view(-1)[-1] += tensor.abs().max()
    torch.save(tensor, path)


@pytest.mark.parametrize(("task", "skipped"), [("tensor", ["Tensor.add_.0.backward"]), ("statistics", [])])
def test_a_healthy_dump_passes(task, skipped):
    results = verdicts(DUMPS / task)
    assert (with_status(results, Status.SKIP), len(with_status(results, Status.PASS))) == (skipped, 29 - len(skipped))
    assert all("last autograd node" in results[name].message for name in skipped)


@pytest.mark.slow
def test_each_tampered_result_is_blamed_or_else_a_skip(rank):
    (file,), missed = find_dumps(rank), {}
    for position, name in enumerate(verdicts(rank)):
        path = min((rank / "dump_tensor_data").glob(f"{name}.output.*"))
        tamper(path)
        verdict = check_api(list(open_dumps(None).read_calls(file))[position])
        missed |= {} if verdict.status is Status.ERROR else {name: verdict}
    assert {verdict.status for verdict in missed.values()} == {Status.SKIP}
    assert missed.keys() <= {"Tensor.add_.0.backward", "Torch.topk.0.backward"}
    assert "equal elements" in missed["Torch.topk.0.backward"].message


def test_a_statistics_dump_is_run_on_the_device():
    (file,) = find_dumps(DUMPS / "statistics")
    with _FaultyDevice({"gelu_backward": lambda right, *args, **kwargs: right(*args, **kwargs) * 1.1}):
        calls = list(open_dumps("cpu").read_calls(file))
    wrong = [(call.origin.source, call.origin.phase) for call in calls if check_api(call).status is Status.ERROR]
    assert wrong == [("Functional.gelu.0", "backward")]


@pytest.mark.parametrize(
    ("record", "dtype"),
    [
        ({"Min": -1.5, "Max": 4.0}, torch.bfloat16),
        ({"Min": 3, "Max": 9}, torch.int64),
        ({"Min": False, "Max": True}, torch.bool),
        ({"Min": -math.inf, "Max": 2.0, "Min_except_inf_nan": -1.0, "Max_except_inf_nan": 2.0}, torch.float32),
    ],
)
def test_random_inputs_lie_between_min_and_max_and_include_both(record, dtype):
    values = synthesize_tensor(record | {"shape": [10, 50]}, dtype, torch.Generator()).flatten()
    inner, low = values[1:-1].double(), record.get("Min_except_inf_nan", record["Min"])
    assert (values.dtype, values[0].item(), values[-1].item()) == (dtype, record["Min"], record["Max"])
    assert low <= inner.min() < inner.max() <= record["Max"]
    assert inner.mean().item() == pytest.approx((low + record["Max"]) / 2, abs=0.3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_dump_that_an_editor_saved_again_gives_the_same_result(rank, encoding):
    clean, file = verdicts(rank), rank / "dump.json"
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    assert verdicts(file) == clean


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "cut short"),
        (lambda path: torch.save(torch.ones(1), path), "another tensor"),
        (lambda path: torch.save(path, path), "pathlib"),
    ],
)
def test_a_damaged_tensor_is_named_and_the_rest_is_checked(rank, damage, words):
    damage(rank / "dump_tensor_data" / "Functional.gelu.0.forward.output.0.pt")
    results = verdicts(rank, dumps := open_dumps(None))
    message = results["Functional.gelu.0.forward"].message
    assert words in message and "Functional.gelu.0.forward.output.0.pt" in message
    assert not dumps.intact and results["Functional.linear.0.forward"].status is Status.PASS


def test_a_name_in_the_dump_cannot_lead_out_of_it(rank):
    name, file = "Functional.gelu.0.forward.output.0.pt", rank / "dump.json"
    (rank / "dump_tensor_data" / name).rename(rank / name)
    file.write_text(file.read_text().replace(name, f"../{name}"))
    assert "No such file" in verdicts(rank)["Functional.gelu.0.forward"].message


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda file: file.write_text(file.read_text()[:500]), "not valid JSON"),
        (lambda file: file.write_text("[]"), "has no `data`"),
        (lambda file: file.write_text(json.dumps({"data": {}, "framework": "mindspore"})), "a dump of mindspore"),
        (lambda file: shutil.rmtree(file.with_name("dump_tensor_data")), "dump_tensor_data is not beside it"),
    ],
)
def test_an_incomplete_dump_is_refused_with_the_cause(rank, damage, words):
    damage(rank / "dump.json")
    with pytest.raises(FormatError, match=words):
        verdicts(rank)


@pytest.mark.e2e
def test_the_command_checks_dumps_beside_recordings(rank, tmp_path):
    tamper(rank / "dump_tensor_data" / "Functional.linear.0.backward.output.1.pt")
    shutil.copy(DATA / "v1" / "calls.msprobe", rank.parents[1])
    done = run("msprobe-lite", "check", rank.parents[1], "--out", tmp_path / "out", "--two-way")
    assert done.returncode == 1 and "Aten.abs" in done.stdout, done.stderr
    for kind in ("api_precision_compare", "accuracy_checking"):
        rows = read_csv(next((tmp_path / "out").glob(f"{kind}_result_*_rank2.csv")))
        wrong = [(row["Source"], row["Step"]) for row in rows if row["Backward Test Success"] == "error"]
        assert (len(rows), wrong) == (29, [("Functional.linear.0", "7")])
