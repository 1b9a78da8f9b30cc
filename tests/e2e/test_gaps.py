"""A run with something that computes and has no verdict is incomplete, and every report says so."""

import json
import math
import threading
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from helpers.calls import CapturedCalls, capturing_into
from helpers.files import PROGRAMS
from helpers.processes import ServerProcess, run
from torch import nn

import msprobe_lite as msprobe
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.snapshot.call import CallSnapshot
from msprobe_lite.records.summary import Summary
from msprobe_lite.report.aggregate import aggregate_run
from msprobe_lite.report.exports import as_json, as_junit, as_markdown
from msprobe_lite.report.formatting import escape_markdown
from msprobe_lite.report.html.page import render_page
from msprobe_lite.report.summary_text import headline
from msprobe_lite.testing import inject

pytestmark = pytest.mark.all_torch_versions


LIBRARY = torch.library.Library("gaps", "DEF")
LIBRARY.define("mystery(Tensor x) -> Tensor")
LIBRARY.impl("mystery", lambda x: torch.from_numpy(x.numpy() * 2), "CPU")


def small_model():
    return nn.Sequential(nn.Linear(8, 16), nn.Hardswish(), nn.Linear(16, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))


def train(model, steps=2, batch_of=lambda step: torch.randn(4, 8)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch_of(step)).square().mean().backward()
        optimizer.step()


def summary_of(server, work, **options):
    model = small_model()
    with msprobe.attach(model, **server.options, **options) as session:
        train(model)
        work(model)
    return session.summary


def on_a_thread(function, *args):
    thread = threading.Thread(target=function, args=args, name="worker")
    thread.start()
    thread.join()


class Graph:
    def replay(self):
        return "replayed"


@pytest.fixture(autouse=True)
def graphs_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)


def replay_unknown_graph(model):
    assert Graph().replay() == "replayed"


def nan_in_step_7(model):
    train(model, 9, lambda step: torch.full((4, 8), math.nan if step == 5 else 1.0))


GAPS = {
    "a graph from before attach": ("Unseen.graph_replay", replay_unknown_graph),
    "NaN in an unchecked step": ("Step.gradients", nan_in_step_7),
}


def open_names(summary):
    return [gap.name for gap in summary.open_gaps]


@pytest.mark.parametrize("case", GAPS)
def test_each_gap_makes_the_run_incomplete(server, case, capsys):
    name, work = GAPS[case]
    summary = summary_of(server, work)
    assert (summary.outcome, summary.exit_status, summary.ok, open_names(summary)) == ("incomplete", 2, False, [name])
    table = capsys.readouterr().err
    assert "msprobe_lite: incomplete: " in table
    assert summary.open_gaps[0].action in table
    assert "diff --values" not in table


@pytest.mark.parametrize("case", GAPS)
def test_exclude_accepts_a_gap_and_the_report_lists_it(server, case, capsys):
    name, work = GAPS[case]
    summary = summary_of(server, work, exclude=name)
    assert summary.ok
    assert [gap.accepted for gap in summary.gaps] == [True]
    assert "accepted gap: " in capsys.readouterr().err


def test_a_known_issue_accepts_a_gap_in_every_report(tmp_path):
    config = tmp_path / "server.toml"
    config.write_text(
        '[[known_issue]]\noperator = ["mystery", "Unseen.graph_replay", "Step.gradients"]\nreason = "known"\n'
    )

    def work(model):
        torch.ops.gaps.mystery(torch.ones(2))
        replay_unknown_graph(model)
        nan_in_step_7(model)

    with ServerProcess(tmp_path, "--config", config) as server:
        summary = summary_of(server, work, steps="0,2")
    (store,) = server.out.glob("*.sqlite")
    for each in (summary, aggregate_run(store).summary):
        assert each.ok
        assert {gap.name for gap in each.gaps} == {"Gaps.mystery", "Unseen.graph_replay", "Step.gradients"}


def test_all_reports_agree_on_an_incomplete_run(server):
    summary = summary_of(server, lambda model: torch.ops.gaps.mystery(torch.ones(2)), sample="all")
    (gap,) = summary.gaps
    assert (gap.name, summary.never_judged) == ("Gaps.mystery", ("Gaps.mystery",))
    assert "@msprobe_lite.bench" in gap.action
    timestamp = Path(summary.files[0]).name.removeprefix("api_precision_compare_result_").removesuffix("_rank0.csv")
    page, aggregate = render_page(server.out / f"msprobe_{timestamp}.sqlite")
    document = json.loads(as_json(aggregate))
    assert (document["outcome"], document["exit_status"], document["headline"]) == ("incomplete", 2, headline(summary))
    assert [each["action"] for each in document["gaps"]] == [gap.action]
    assert ElementTree.fromstring(as_junit(aggregate)).find("testsuite").get("errors") == "1"
    for report, action in ((page, gap.action), (as_markdown(aggregate), escape_markdown(gap.action))):
        assert "incomplete: the check has 1 gap" in report
        assert action in report


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_model_is_clean(server):
    model = torch.jit.script(small_model())
    with msprobe.attach(model, **server.options) as session:
        train(model)
    assert (session.summary.gaps, session.summary.tally.steps_with_values) == ((), 1)


def test_a_thread_that_only_prepares_batches_is_no_gap(server):
    def prepare():
        rows = torch.randn(8, 8)[torch.randperm(8)]
        torch.stack([rows[0], rows[1]]).to(torch.float64).contiguous().clone()

    assert summary_of(server, lambda model: on_a_thread(prepare)).gaps == ()


def test_code_compiled_before_attach_is_a_gap_only_if_it_runs(server):
    function = torch.compile(torch.cos, backend=lambda graph, inputs: graph)
    try:
        function(torch.ones(2))
        assert open_names(summary_of(server, lambda model: function(torch.ones(2)))) == ["Unseen.compiled_code"]
        assert summary_of(server, lambda model: None).ok
    finally:
        torch._dynamo.reset()


def test_the_name_of_a_gap_that_no_longer_occurs_is_still_a_valid_pattern(server):
    summary = summary_of(server, lambda model: on_a_thread(train, model), exclude="Unseen.thread")
    assert summary.ok and not summary.tally.unmatched_excludes


def test_child_processes_are_gaps_unless_they_attach_or_load_data(server):
    done = run("python", PROGRAMS / "children.py", server.address, server.certs)
    outcomes = dict(line.split(": ") for line in done.stdout.splitlines())
    gap = "['Unseen.process']"
    assert outcomes == {"fork": gap, "spawn": gap, "idle": "[]", "attaches": "[]", "loader": "[]"}, done.stderr


@pytest.mark.parametrize("exclude", [(), ("--exclude", "Unseen.process")])
def test_a_process_that_ignores_the_launcher_is_a_gap(server, exclude):
    code = "import time, torch; torch.ones(2).exp(); time.sleep(1)"
    script = f'python -c "import torch; torch.ones(2).exp()" & python -E -c "{code}"; wait'
    done = run(
        "msprobe-lite", "run", "--server", server.address, "--tls", server.certs, *exclude, "--", "sh", "-c", script
    )
    assert done.returncode == (0 if exclude else 2), done.stderr
    assert "gap: not seen: another process" in done.stderr
    assert "ignored our PYTHONPATH" in done.stderr


def test_a_command_that_fails_is_incomplete_in_the_store_too(server):
    connection = ("--server", server.address, "--tls", server.certs, "--run", "failing-command")
    done = run("msprobe-lite", "run", *connection, "--", "python", "-c", "import torch; torch.ones(2).exp(); exit(3)")
    assert done.returncode == 2
    assert "gap: the command ended with status 3" in done.stderr
    assert run("msprobe-lite", "report", server.out, "--run", "failing-command", "--format", "json").returncode == 2


def test_an_internal_error_is_a_gap(server, monkeypatch):
    monkeypatch.setattr(CallSnapshot, "__init__", lambda *args, **kwargs: 1 / 0)
    summary = summary_of(server, lambda model: None)
    assert summary.exit_status == 2
    assert any("internal error" in gap.description for gap in summary.open_gaps)


@pytest.mark.parametrize(
    ("include", "nearest"),
    [("addmm,hardswish_backwrd", "hardswish_backward"), ("addmm，Aten.rleu_", "Aten.relu_"), ("addmm,2,77", "")],  # noqa: RUF001
)
def test_an_include_pattern_that_matches_nothing_is_a_gap(server, include, nearest):
    summary = summary_of(server, lambda model: None, include=include)
    assert list(summary.tally.unmatched_includes.values()) == [nearest]
    assert [nearest in gap.action for gap in summary.open_gaps] == [True]


def test_an_exclude_pattern_that_matches_nothing_is_only_noted(server, capsys):
    assert summary_of(server, lambda model: None, exclude="hardswsh").ok
    assert "'hardswsh' matches nothing; the nearest name is 'hardswish'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({"include": ("hardswish",)}, {"hardswish", "hardswish_backward"}),
        ({"include": ("relu",)}, {"relu_", "threshold_backward"}),
        ({"include": ("addmm",)}, {"addmm", "mm", "sum"}),
        ({"include": ("1", "3"), "exclude": ("relu_",)}, {"hardswish", "hardswish_backward"}),
        ({"include": ("2",), "exclude": ("addmm",)}, {"mm", "sum"}),
    ],
)
def test_an_operators_pattern_also_matches_its_backward(selection, expected):
    model = small_model()
    with capturing_into(CapturedCalls(), [model], CaptureOptions(True, **selection)) as calls:
        model(torch.randn(4, 8)).sum().backward()
    assert {call.op.split(".")[1] for call in calls} == expected


def test_a_wrong_run_is_wrong_whatever_its_gaps(server):
    def work(model):
        x = torch.full((4,), 3.0, requires_grad=True)
        nn.functional.hardswish(x).mul(0.25).sum().backward()
        replay_unknown_graph(model)

    with inject("F01"):
        summary = summary_of(server, work, sample="all")
    assert (summary.outcome, summary.exit_status, open_names(summary)) == ("wrong", 1, ["Unseen.graph_replay"])


class IntermittentSink(CapturedCalls):
    is_down = False

    def has_room(self, nbytes):
        return not self.is_down


@pytest.mark.parametrize(("steps", "lost"), [(1, True), (3, False)])
def test_what_the_server_missed_is_captured_in_an_extra_step_or_is_a_gap(steps, lost):
    model, calls = small_model(), IntermittentSink()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with capturing_into(calls, [model], CaptureOptions()):
        for step in range(steps):
            loss = model(torch.randn(4, 8)).sum()
            calls.is_down = step == 0
            loss.backward()
            calls.is_down = False
            optimizer.step()
    assert ("Aten.hardswish_backward" in calls.tally.lost, not calls.named("hardswish_backward")) == (lost, lost)
    assert Summary(checked=calls.tally.sent, tally=calls.tally).ok != lost


def test_signatures_beyond_the_bytes_of_a_step_are_a_gap():
    with capturing_into(CapturedCalls(), [], CaptureOptions(step_bytes=1 << 14)) as calls:
        for rank in range(1, 30):
            torch.ones([1] * rank).exp()
    assert "Aten.exp" in calls.tally.over_budget
    assert [gap.action for gap in Summary(checked=calls.tally.sent, tally=calls.tally).gaps] == ["raise step_bytes="]
