"""Keeping a step's values disturbs nothing, is bounded, and gets them to the store once."""

import gc
import logging
import shutil
import signal
import sys
import weakref
from functools import partial

import msgspec
import pytest
import torch
from clients import Rank
from hypothesis import given
from hypothesis import strategies as st
from ports import MISTAKES, keeping, loss_of, model_of, setting, tokens_of, trained
from support import SAMPLES, ServerProcess, run, wait_until
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from typer.testing import CliRunner

import msprobe_lite
from msprobe_lite.capture import devices
from msprobe_lite.capture.values import probes, timeline
from msprobe_lite.cli.commands import app
from msprobe_lite.dispatch.segments import Ticket
from msprobe_lite.records.body import FormatError
from msprobe_lite.records.messages import Hello
from msprobe_lite.records.summary import Tally
from msprobe_lite.records.values import (
    ELEMENTS,
    MAX_VALUES_BYTES,
    MOST_STEPS,
    decode_values,
    encode_values,
    positions,
)
from msprobe_lite.report.reading import find_store, reading
from msprobe_lite.report.values.comparing import compare_values
from msprobe_lite.service.allowances import Allowance
from msprobe_lite.service.arrivals import read_arrival


def labels(kept, role):
    values = kept[0].values
    return [(values.visits[each.visit].module, each.label) for each in values.samples if each.role == role]


@given(st.lists(st.integers(1, 9), max_size=4), st.randoms(use_true_random=False))
def test_a_sample_is_of_the_same_elements_in_any_layout(shape, random):
    order = random.sample(range(len(shape)), len(shape))
    wide = torch.randn([2 * size + 1 for size in shape]).permute(order)
    tensor = wide[tuple(slice(1, None, random.choice([1, 2])) for _ in shape)]
    for each in (tensor, tensor[..., None].expand(*tensor.shape, 3), tensor.bfloat16(), tensor > 0):
        assert torch.equal(probes.Prober().probe(each).elements, each.flatten()[list(positions(each.numel()))])


@pytest.mark.parametrize("shape", [(300,), (17, 17), (4096, 4096), (8192, 32000), (2**20, 2**13)])
def test_a_sample_is_spread_over_rows_and_columns(shape):
    chosen = positions(numel := torch.Size(shape).numel())
    assert len(chosen) == ELEMENTS and min(chosen) >= 0 and max(chosen) < numel
    assert len({8 * place // numel for place in chosen}) == len({place % shape[-1] % 8 for place in chosen}) == 8


def _graph_of(loss):
    nodes = [loss.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each is not None and each not in nodes]
    return [node.name() for node in nodes]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_it_changes_no_bit_no_draw_and_no_graph(reentrant):
    def train(model):
        optimizer, graphs = torch.optim.AdamW(model.parameters()), []
        model.layers[0].attention.dropout, model.layers[1].mixer.act.inplace = 0.2, True
        if reentrant is not None:
            model.call = partial(checkpoint, use_reentrant=reentrant)
        for step in range(4):
            with torch.autocast("cpu"):
                loss = loss_of(model, tokens_of(step))
            graphs.append(_graph_of(loss))
            loss.backward()
            if step % 2:
                optimizer.step()
        return graphs, [*model.parameters(), *(each.grad for each in model.parameters()), torch.get_rng_state()]

    graphs, state = train(model_of(layers=2))
    model = model_of(layers=2)
    with keeping(model, steps=[0, 1]) as kept:
        watched_graphs, watched_state = train(model)
    assert len(kept) == 2 and ("layers.1.mixer.act", "input") in labels(kept, "input")
    assert watched_graphs == graphs and all(map(torch.equal, watched_state, state))


def test_a_tensor_costs_one_small_kernel_and_other_steps_nothing(monkeypatch):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.append((op, result := op(*args, **(kwargs or {}))))
            return result

    calls, prober, large = [], probes.Prober(), torch.ones(300, 400).T
    prober.probe(large)
    with Counting():
        prober.probe(large)
    assert [(str(op), out.numel()) for op, out in calls if not op.is_view] == [("aten.index_select.default", ELEMENTS)]

    model, probed = model_of(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with keeping(model) as kept:
        for step in range(12):
            loss_of(model, tokens_of(step)).backward()
            optimizer.step()
            monkeypatch.setattr(probes.Prober, "probe", probed.append)
    assert kept.watcher.tally().watched_steps <= 2 and [each.values.step for each in kept] == [0] and not probed


def test_no_graph_or_activation_is_kept_alive():
    model, seen = model_of(), []
    model.layers[0].norm1.register_forward_hook(lambda module, args, output: seen.append(weakref.ref(output)))
    gc.disable()
    try:
        with keeping(model):
            model(tokens_of())
            assert seen[0]() is None
    finally:
        gc.enable()


def test_nothing_is_issued_while_a_graph_is_captured(monkeypatch):
    monkeypatch.setattr(devices, "is_capturing_graph", lambda device: True)
    monkeypatch.setattr(probes, "_offsets_of", None)
    assert trained(model_of()) == []


def test_traced_and_transformed_code_is_left_alone():
    model, inputs, graphs = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4), []
    with keeping(model, steps=range(9)) as kept:
        torch.vmap(model)(inputs)
        assert "index_select" not in str(torch.jit.trace(model, inputs, check_trace=False).inlined_graph)
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
        compiled(inputs).sum().backward()
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    assert len(graphs) == 1 and "index_select" not in graphs[0]
    assert labels(kept, "output") == [("", "output")] and len(labels(kept, "weight gradient")) == 2


def test_odd_tensors_and_containers():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.lazy = nn.Embedding(9, 4, sparse=True), nn.LazyLinear(2)
            self.freed, self.meta = nn.Parameter(torch.ones(9)), nn.Parameter(torch.ones(9, device="meta"))
            self.freed.untyped_storage().resize_(0)

        def forward(self, ids, *rest, extra):
            hidden = self.lazy(self.table(ids))
            return [hidden, {"z": hidden * 1j, 3: (hidden.to_sparse(), None, torch.empty(0))}]

    model = Odd()
    with keeping(model) as kept:
        model(torch.tensor([1, 2]), "text", torch.ones(()), extra={"a": [torch.ones(2)]})[0].sum().backward()
    sampled = {each.label for each in kept[0].values.samples if each.start is not None}
    assert sampled >= {"ids", "args[2]", "extra.a[0]", "output[0]", "output[1].z", "table.weight"}
    assert not sampled & {"freed", "meta", "output[1].3[0]", "output[1].3[2]"}


def test_an_exception_passes_through_and_leaves_the_next_pass_whole():
    model = model_of(setting("layers.1.between", torch.linalg.inv))
    with keeping(model, steps=[0, 1]) as kept:
        with pytest.raises(RuntimeError, match="square"):
            model(tokens_of())
        model.layers[1].between = torch.positive
        model(tokens_of())
    assert len(labels(kept[1:], "output")) == len(labels(trained(model_of()), "output"))


@pytest.mark.parametrize("broken", ["enter", "leave", "see", "_tick", "take_gradients"])
def test_a_fault_of_ours_is_logged_once_and_training_goes_on(monkeypatch, caplog, broken):
    monkeypatch.setattr(timeline.Timeline, broken, None)
    model = model_of()
    with caplog.at_level(logging.WARNING), keeping(model, steps=[0, 1], faults=2) as kept:
        for step in range(2):
            loss_of(model, tokens_of(step)).backward()
            kept.watcher.mark_step(None)
    assert kept == [] and caplog.text.count("a fault in msprobe_lite") == 1


def test_steps_and_samples_are_bounded(monkeypatch):
    assert [each.values.step for each in trained(model_of(layers=0), steps=MOST_STEPS + 2)] == [*range(MOST_STEPS)]
    for name, limit in {"_MOST_OF_INNER": 30, "_MOST_OF_OUTER": 60, "MOST_WEIGHTS": 20, "MOST_SAMPLES": 130}.items():
        monkeypatch.setattr(timeline, name, limit)
    kept = trained(model_of(layers=12))
    assert len(kept[0].values.samples) <= 130 and kept[0].values.left_out
    assert ("", "output.logits") in labels(kept, "output")


def test_the_server_refuses_too_many_and_too_large_and_a_reader_what_is_damaged():
    (kept,) = trained(model_of(layers=0))
    with pytest.raises(FormatError, match="the limit is"):
        read_arrival(Ticket("", 0, MAX_VALUES_BYTES + 1), kept.body)
    allowance, arrival = Allowance(), read_arrival(Ticket("", 0, len(kept.body)), kept.body)
    for sequence in [*range(MOST_STEPS)] * 2:
        allowance.charge(Hello("client", "job"), arrival._replace(sequence=sequence), 1)
    with pytest.raises(FormatError, match="too many steps' values"):
        allowance.charge(Hello("client", "job"), arrival._replace(sequence=99), 1)
    for damaged in (kept.body[:-4], encode_values(msgspec.structs.replace(kept.values, visits=[]), b"", 1)):
        with pytest.raises(FormatError, match="parts that they do not have"):
            decode_values(damaged)


def test_they_are_stored_once_across_a_killed_server(tmp_path):
    def steps_stored():
        with reading(find_store(server.out)) as store:
            return [(each.step, store.values_body(each)[20:]) for each in store.kept_values()]

    def send(each):
        values, numbers = decode_values(each.body)
        rank.outlet.send_values(values, bytes(numbers))

    kept = trained(model_of(layers=1), steps=3)
    with ServerProcess(tmp_path) as server:
        rank = Rank(server)
        send(kept[0])
        wait_until(lambda: any(server.out.glob("*.sqlite")) and steps_stored())
        send(kept[1])
        rank.wait_for_answers()
        server.process.send_signal(signal.SIGSTOP)
        send(kept[2])
        server.stop(signal.SIGKILL)
    with ServerProcess(tmp_path, port=server.port) as server:
        assert not rank.outlet.finish(Tally()).incomplete
    assert steps_stored() == [(step, each.body[20:]) for step, each in enumerate(kept)]


def test_from_attach_and_run_to_the_command(server, tmp_path, capfd):
    def command(*words):
        return CliRunner().invoke(app, [*map(str, words)])

    def attached(name, change=None):
        model = model_of(change, layers=2)
        with msprobe_lite.attach(model, **server.options, run=name, include="Step.values,silu") as session:
            loss_of(model, tokens_of()).backward()
        assert session.summary.ok and session.summary.tally.steps_with_values == 1

    def diff(new):
        return command("diff", "--values", server.out, server.out, "--old-run", "values-gpu", "--new-run", new)

    attached("values-gpu")
    attached("values-npu", MISTAKES["missing mask"][0])
    pointer = "msprobe-lite diff --values GPU_RUN NPU_RUN"
    assert capfd.readouterr().err.count(pointer) == 2
    for form in ("html", "markdown"):
        command("report", server.out, "--run", "values-gpu", "--format", form, "--out", tmp_path / form)
        assert (tmp_path / form).read_text().count(pointer) == 1
    done = diff("values-npu")
    assert done.exit_code == 1 and "the runs part in the own code of layers.1.attention" in done.output

    script = "import ports; ports.loss_of(ports.model_of(layers=2), ports.tokens_of()).backward()"
    link = ("--server", server.address, "--tls", server.certs, "--run", "values-npu", "--include", "Step.values,silu")
    launched = run("msprobe-lite", "run", *link, "--", sys.executable, "-c", script, cwd=SAMPLES.parent)
    assert launched.returncode == 0 and pointer in launched.stdout + launched.stderr, launched.stderr
    done = diff("values-npu")
    assert done.exit_code == 0 and "the new run was started more than once" in done.output


def test_version_1_values_open_and_agree_with_todays(tmp_path):
    """The recording is of this very model, so this also pins which elements are sampled."""
    model = nn.Sequential(nn.Linear(20, 20), nn.Tanh())
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).view_as(parameter).sin() / 4
    with msprobe_lite.attach(model, record=tmp_path / "calls", run="today", include="Step.values"):
        model(torch.arange(300.0).view(15, 20).cos()).square().sum().backward()
    shutil.copy(SAMPLES / "v1" / "values.msprobe", tmp_path / "calls")
    run("msprobe-lite", "check", tmp_path / "calls", "--out", tmp_path)
    today = find_store(tmp_path, "today")
    for old in (find_store(tmp_path, "sample"), shutil.copy(SAMPLES / "v1" / "values.sqlite", tmp_path / "v1.sqlite")):
        verdict = compare_values(old, today)
        assert verdict.exit_status == 0 and "2 weights, 3 inputs, 3 outputs, 6 gradients" in verdict.text
    without = shutil.copy(SAMPLES / "v1" / "msprobe_20261225000000.sqlite", tmp_path / "without.sqlite")
    assert "the old run has no values" in compare_values(without, today).text
