"""The trace on a device with a queue: it never waits, launches little, and follows graph replays."""

import pytest
import torch
from helpers.npu import DEVICE, randn
from helpers.ported_model import recording_values, trace_of
from torch import nn

from msprobe_lite.capture.trace import readback
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.trace import Series
from msprobe_lite.session.sources import default_sources
from msprobe_lite.testing.npu.task_queue import QUEUE

pytestmark = pytest.mark.npu_sim

ONLY_VALUES = {"steps": [0], "include": ("Step.values",)}


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(64, 8), nn.Linear(8, 64)).requires_grad_(False)


def test_a_decoded_token_takes_four_kernels_and_no_copy_event_or_wait(monkeypatch):
    monkeypatch.setattr(readback, "_COPY_SECONDS", 3600)
    model, tokens, seen = small_model().to(DEVICE), torch.arange(15).view(15, 1).to(DEVICE).unbind(), []
    with recording_values(model, **ONLY_VALUES) as recorded, torch.no_grad():
        model(tokens[0])
        model(tokens[1])
        with monkeypatch.context() as patch:
            launches = QUEUE.launches
            patch.setattr(QUEUE, "launches", lambda op, *rest: seen.append(op) or launches(op, *rest))
            patch.setattr(QUEUE, "wait", lambda: seen.append("wait"))
            patch.setattr(torch.npu.Event, "record", lambda *_: seen.append("event"))
            for token in tokens[2:]:
                model(token)
    assert not {"wait", "event"} & set(seen)
    ours = [
        op._schema.name
        for op in seen
        if not op.is_view and op._schema.name not in ("aten::index_select", "aten::addmm")
    ]
    assert ours == ["aten::sum", "aten::linalg_vector_norm", "aten::mul", "aten::sum"] * 13
    steps = trace_of(recorded).steps
    assert [steps[step][Series("input")].numbers for step in range(15)] == [(step,) for step in range(15)]
    expected = small_model()(torch.arange(15)).square().sum(1).tolist()
    assert [steps[step][Series("output")].numbers[0] for step in range(15)] == pytest.approx(expected, rel=1e-5)


def test_a_replay_is_traced_like_the_model_in_it():
    model, x, expected = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(DEVICE), randn(2, 8), []
    with recording_values(model, sources=default_sources(Policy()), **ONLY_VALUES) as recorded, torch.no_grad():
        with torch.npu.graph(graph := torch.npu.NPUGraph()):
            output = model(x)
            doubled = 2 * output
        for _ in range(17):
            graph.replay()
            expected.append(output.cpu().square().sum().item())
            x.copy_(doubled)
    steps = trace_of(recorded).steps
    assert [steps[step][Series("output")].numbers[0] for step in range(17)] == pytest.approx(expected, rel=1e-5)
    assert Series("weight", "0") in steps[16]
