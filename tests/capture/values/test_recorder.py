"""Recording a step's values does not disturb the run, and its cost is bounded."""

import gc
import logging
import weakref
from functools import partial

import pytest
import torch
from helpers.ported_model import loss_of, model_of, recording_values, setting, tokens_of, trained
from torch import nn
from torch.utils.checkpoint import checkpoint

from msprobe_lite.capture import devices
from msprobe_lite.capture.values import sampling, timeline
from msprobe_lite.records.module_values import (
    DEFAULT_VALUE_STEPS,
)

pytestmark = pytest.mark.slow


def labels(recorded, role):
    values = recorded[0].values
    return [(values.calls[each.call].module, each.label) for each in values.samples if each.role == role]


def _graph_of(loss):
    nodes = [loss.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each is not None and each not in nodes]
    return [node.name() for node in nodes]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_recording_changes_no_value_random_number_or_autograd_graph(reentrant):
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
    with recording_values(model, steps=[0, 1]) as recorded:
        recorded_graphs, recorded_state = train(model)
    assert len(recorded) == 2 and ("layers.1.mixer.act", "input") in labels(recorded, "input")
    assert recorded_graphs == graphs and all(map(torch.equal, recorded_state, state))


def test_later_steps_sample_nothing(monkeypatch):
    model, sampled = model_of(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recording_values(model) as recorded:
        for step in range(12):
            loss_of(model, tokens_of(step)).backward()
            optimizer.step()
            monkeypatch.setattr(sampling.ElementSampler, "sample", sampled.append)
    assert [each.values.step for each in recorded] == [0] and not sampled


def test_no_graph_or_activation_is_kept_alive():
    model, seen = model_of(), []
    model.layers[0].norm1.register_forward_hook(lambda module, args, output: seen.append(weakref.ref(output)))
    gc.disable()
    try:
        with recording_values(model):
            model(tokens_of())
            assert seen[0]() is None
    finally:
        gc.enable()


def test_nothing_is_launched_while_a_graph_is_captured(monkeypatch):
    monkeypatch.setattr(devices, "is_capturing_graph", lambda device: True)
    monkeypatch.setattr(sampling, "_offsets_of", None)
    assert trained(model_of()) == []


def test_traced_and_transformed_code_is_left_alone():
    model, inputs, graphs = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4), []
    with recording_values(model, steps=range(9)) as recorded:
        torch.vmap(model)(inputs)
        assert "index_select" not in str(torch.jit.trace(model, inputs, check_trace=False).inlined_graph)
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
        compiled(inputs).sum().backward()
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    assert len(graphs) == 1 and "index_select" not in graphs[0]
    assert labels(recorded, "output") == [("", "output")] and len(labels(recorded, "weight gradient")) == 2


def test_unusual_tensors_and_containers_are_sampled_or_left_out():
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
    with recording_values(model) as recorded:
        model(torch.tensor([1, 2]), "text", torch.ones(()), extra={"a": [torch.ones(2)]})[0].sum().backward()
    sampled = {each.label for each in recorded[0].values.samples if each.start is not None}
    assert sampled >= {"ids", "args[2]", "extra.a[0]", "output[0]", "output[1].z", "table.weight"}
    assert not sampled & {"freed", "meta", "output[1].3[0]", "output[1].3[2]"}


def test_the_pass_after_an_exception_is_recorded_completely():
    model = model_of(setting("layers.1.between", torch.linalg.inv))
    with recording_values(model, steps=[0, 1]) as recorded:
        with pytest.raises(RuntimeError, match="square"):
            model(tokens_of())
        model.layers[1].between = torch.positive
        model(tokens_of())
    assert len(labels(recorded[1:], "output")) == len(labels(trained(model_of()), "output"))


@pytest.mark.parametrize(
    "broken", ["enter_module", "leave_module", "add_operator", "_next_position", "sample_weight_gradients"]
)
def test_an_internal_error_is_logged_once_and_training_goes_on(monkeypatch, caplog, broken):
    monkeypatch.setattr(timeline.Timeline, broken, None)
    model = model_of()
    with caplog.at_level(logging.WARNING), recording_values(model, steps=[0, 1], faults=2) as recorded:
        for step in range(2):
            loss_of(model, tokens_of(step)).backward()
            recorded.controller.mark_step(None)
    assert recorded == [] and len([record for record in caplog.records if record.exc_info]) == 1


def test_steps_and_samples_are_bounded(monkeypatch):
    assert [each.values.step for each in trained(model_of(layers=0), steps=DEFAULT_VALUE_STEPS + 2)] == [
        *range(DEFAULT_VALUE_STEPS)
    ]
    limits = {"_MAX_INNER_SAMPLES": 30, "_MAX_OUTER_SAMPLES": 60, "MAX_WEIGHTS": 20, "MAX_SAMPLES": 130}
    for name, limit in limits.items():
        monkeypatch.setattr(timeline, name, limit)
    recorded = trained(model_of(layers=12))
    assert len(recorded[0].values.samples) <= 130 and recorded[0].values.left_out
    assert ("", "output.logits") in labels(recorded, "output")
