"""Graphs on the simulated NPU: their calls are checked, and so are their replays."""

import threading

import pytest
import torch
from helpers.calls import capturing_everything
from helpers.npu import DEVICE, randn, same_bits
from torch import nn

from msprobe_lite.capture.sources.graphs import source as graph_source
from msprobe_lite.records.result import Status
from msprobe_lite.testing.npu import registration

pytestmark = pytest.mark.npu_sim

npu = torch.npu
LIBRARY = torch.library.Library("graph_tests", "DEF")
LIBRARY.define("wrapped(Tensor x) -> Tensor")
LIBRARY.impl("wrapped", lambda x: x.tanh(), "PrivateUse1")


@pytest.fixture(autouse=True)
def large_allowance(monkeypatch):
    """The tests count checked replays, which must not depend on how busy the machine is."""
    monkeypatch.setattr("msprobe_lite.capture.options._ALLOWANCE_SECONDS", 1e4)


class Decoder(nn.Module):
    """One step of decoding, with a static cache."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.act, self.head = nn.Linear(8, 16), nn.Hardswish(), nn.Linear(16, 8)
        self.register_buffer("cache", torch.zeros(32, 16))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))
        self.to(DEVICE).requires_grad_(False)

    def forward(self, x):
        self.cache.index_copy_(0, self.position, torch.ops.graph_tests.wrapped(self.embed(x)))
        self.position += 1
        return self.head(self.act(self.cache.sum(0, keepdim=True)))


def captured(function, *args):
    with npu.graph(graph := npu.NPUGraph()):
        output = function(*args)
    return graph, output


def decode(tokens=6, before_token=lambda model, token: None):
    model, static_x, outputs = Decoder(), randn(1, 8), []
    graph, output = captured(model, static_x)
    for token in range(tokens):
        before_token(model, token)
        graph.replay()
        outputs.append(output.clone())
        static_x.copy_(output)
    return [*outputs, *model.buffers()]


def replays(calls):
    assert not calls.tally.capture_faults
    return calls.results("graph.")


def test_a_simulated_replay_equals_eager_code_and_a_capture_runs_nothing():
    model, x = Decoder(), randn(1, 8)
    expected = [x := model(x) for _ in range(6)]
    assert same_bits(decode(), [*expected, *model.buffers()])


@pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("sample_all", [False, True])
def test_healthy_decoding_is_clean_and_keeps_its_bits_and_its_cache(block, sample_all):
    expected = decode()
    with block(), capturing_everything(sample_all=sample_all) as calls:
        assert same_bits(decode(), expected)
    assert calls.is_clean() and len(replays(calls)) == 6 and calls.tally.steps == 6
    inside = {(call.op.split(".")[1], call.origin.module) for call in calls if call.origin.within}
    assert {("addmm", "embed"), ("tanh", "Decoder"), ("index_copy_", "Decoder"), ("hardswish", "act")} <= inside


def test_a_long_run_checks_few_replays():
    with capturing_everything(overhead=1e-9) as calls:
        decode(20)
    assert 1 <= len(replays(calls)) <= 2


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously")
def test_a_wrong_kernel_inside_is_named():
    op = torch.ops.aten.hardswish.default
    with capturing_everything() as calls:
        library = torch.library.Library("aten", "IMPL")
        library.impl(op, registration.on_host(op, lambda x: op(x) * 1.1), "PrivateUse1")
        decode(2)
        library._destroy()
    assert {(each.op, each.origin.module) for each in calls.errors()} == {("aten.hardswish.default", "act")}
    assert calls.errors()[0].message.endswith("called inside Graph.replay")


def test_a_replay_that_differs_from_its_calls_is_an_error():
    with capturing_everything() as calls:
        graph, _output = captured(model := Decoder(), x := randn(1, 8))
        del graph.steps[-2]  # the activation
        graph.replay()
    (error,) = calls.errors()
    assert error.op == "graph.replay.default" and "an eager run of its calls" in error.message
    del model, x


KEPT = []
CHANGES = {
    "a new parameter": (
        "head.weight",
        "replaced",
        lambda model: setattr(model.head, "weight", nn.Parameter(randn(8, 16))),
    ),
    "new data": ("head.weight", "replaced", lambda model: setattr(model.head.weight, "data", randn(8, 16))),
    "the old one is kept": (
        *("head.bias", "replaced"),
        lambda model: (KEPT.append(model.head.bias), setattr(model.head, "bias", nn.Parameter(randn(8)))),
    ),
    "a new cache": ("Decoder.cache", "freed", lambda model: setattr(model, "cache", model.cache * 0)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_tensor_that_was_replaced_after_the_capture_is_named(change):
    name, event, apply = CHANGES[change]
    with capturing_everything() as calls:
        decode(6, lambda model, token: token == 3 and apply(model))
    (error,) = calls.errors()
    assert error.message.startswith(f"the graph uses `{name}`, which was {event} after the capture")


def test_an_input_that_is_rebound_in_place_of_being_copied_into_is_named():
    with capturing_everything() as calls:
        model, static_x = Decoder(), randn(1, 8)
        with npu.graph(graph := npu.NPUGraph()):
            output = model(static_x)
        static_x = output + 1
        graph.replay()
    (error,) = calls.errors()
    assert error.message.startswith("the graph uses `static_x`, which was freed") and error.origin.module == "embed"


def test_a_freed_input_is_named_at_the_next_replay_also_between_turns(monkeypatch):
    monkeypatch.setattr(graph_source, "_REPLAYS_WITH_LOOKS", 1)
    monkeypatch.setattr(graph_source, "_SHARE_FOR_ADDRESSES", 1e-12)
    with capturing_everything(overhead=1e-9) as calls:
        model, static_x = Decoder(), randn(1, 8)
        with npu.graph(graph := npu.NPUGraph()):
            output = model(static_x)
        for _ in range(5):
            graph.replay()
        static_x = output + 1
        graph.replay()
    assert [each.message.partition(",")[0] for each in calls.errors()] == ["the graph uses `static_x`"]


def test_one_graph_may_read_what_another_has_freed_in_its_pool():
    with capturing_everything() as calls:
        first, hidden = captured(torch.tanh, x := randn(4, 4))
        second, output = captured(torch.exp, hidden)
        del hidden
        first.replay()
        second.replay()
    assert calls.is_clean() and len(replays(calls)) == 2
    assert same_bits([output], [x.tanh().exp()])


def test_a_backward_graph_may_free_what_its_forward_graph_has_saved():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).to(DEVICE)
    x, incoming = randn(4, 8), randn(4, 8)
    with capturing_everything(model) as calls:
        forward, output = captured(model, x)
        backward, _gradients = captured(torch.autograd.grad, output, [*model.parameters()], incoming)
        forward.replay()
        backward.replay()
    assert calls.is_clean() and [each.status for each in replays(calls)] == [Status.PASS] * 2


def test_a_training_step_in_a_graph():
    def run():
        torch.manual_seed(0)
        npu.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).to(DEVICE), randn(4, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with npu.graph(graph := npu.NPUGraph()):
            model(x).square().mean().backward()
            optimizer.step()
        for _ in range(3):
            graph.replay()
        return [*model.parameters()]

    expected = run()
    with capturing_everything() as calls:
        assert same_bits(run(), expected)
    assert calls.is_clean() and len(replays(calls)) == 3
    assert {call.origin.phase for call in calls if call.origin.within} == {"forward", "backward", "optimizer"}


def test_a_graph_that_draws_leaves_the_generator_alone():
    def run():
        npu.manual_seed(0)
        graph, output = captured(lambda: torch.rand(64, device=DEVICE) * 2)
        return [(graph.replay(), output.clone())[1] for _ in range(3)]

    expected = run()
    with capturing_everything() as calls:
        assert same_bits(run(), expected)
    assert calls.is_clean() and replays(calls)


def test_a_graph_from_before_the_start_is_a_gap():
    graph, _ = captured(torch.tanh, x := randn(4))
    with capturing_everything() as calls:
        graph.replay()
    assert calls.tally.unseen == ("graph replays",) and x.numel()


def test_a_kernel_outside_the_dispatcher_is_a_gap_and_no_error():
    with capturing_everything() as calls:
        graph, _output = captured(lambda x: torch.empty_like(x) + x, x := randn(4))
        graph.replay()
    assert [each.status for each in replays(calls)] == [Status.SKIP] and x.numel()
    assert "computes outside the dispatcher" in replays(calls)[0].message


class Attending:
    """Attention whose lengths a task update sets for each replay, as vllm-ascend and sglang do."""

    def __init__(self):
        torch.manual_seed(0)
        self.tensors = [randn(1, 2, length, 16, dtype=torch.float16) for length in (1, 32, 32)]
        self.event = npu.ExternalEvent()
        with npu.graph(graph := npu.NPUGraph()):
            self.event.wait(None)
            self.event.reset(None)
            npu.graph_task_group_begin(None)
            out = self.attend(1)
            self.handle = npu.graph_task_group_end(None)
            self.result = out * 2
        self.graph = graph

    def attend(self, length):
        options = {"num_heads": 2, "input_layout": "BNSD", "scale": 0.25, "actual_seq_lengths_kv": [length]}
        return torch.ops.npu.npu_fused_infer_attention_score(*self.tensors, **options)[0]

    def update(self, length):
        npu.graph_task_update_begin(None, self.handle)
        self.attend(length)
        npu.graph_task_update_end(None)
        self.event.record(None)

    def update_first(self, length):
        self.update(length)
        self.graph.replay()

    def replay_first(self, length):
        self.graph.replay()
        self.tensors[0].new_ones(2).exp()  # a call that must not be waited for
        self.update(length)

    def update_on_a_thread(self, length):
        (thread := threading.Thread(target=self.update, args=(length,))).start()
        self.graph.replay()
        thread.join()


@pytest.mark.parametrize("order", ["update_first", "replay_first", "update_on_a_thread"])
@pytest.mark.parametrize("sample_all", [False, True])
def test_a_task_update_is_no_call_and_its_lengths_are_used(order, sample_all):
    def run():
        attending = Attending()
        return [(getattr(attending, order)(length), attending.result.clone())[1] for length in range(5, 11)]

    expected = run()
    with capturing_everything(sample_all=sample_all) as calls:
        assert same_bits(run(), expected)
    assert calls.is_clean() and len(replays(calls)) >= 3
    attention = calls.named("npu_fused_infer_attention_score")
    assert all(call.origin.within for call in attention)
    assert {call.arguments["actual_seq_lengths_kv"][0] for call in attention} <= set(range(5, 11))


def test_the_simulated_device_notices_a_wait_that_would_never_end():
    attending = Attending()
    attending.graph.replay()
    with pytest.raises(RuntimeError, match="deadlock"):
        npu.synchronize()
    attending.update(3)
    npu.synchronize()
