"""Where an NPU behaves differently from a GPU, and how the checker reports it."""

import threading
from dataclasses import replace

import pytest
import torch
from helpers.calls import capturing
from helpers.files import read_csv
from helpers.npu import DEVICE, attached, findings, npu, randn, same_bits
from helpers.processes import wait_until
from msgspec import structs
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from msprobe_lite.compare.checking import check
from msprobe_lite.records.result import Status
from msprobe_lite.testing import inject

pytestmark = pytest.mark.npu_sim


FRACTAL_NZ = 29


class Forwarding(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def gradient_through_format_cast():
    x, weight = torch.ones(20, 20, device=DEVICE, requires_grad=True), randn(20, 20, grad=True)
    (npu.npu_format_cast(x, FRACTAL_NZ) * weight).sum().backward()
    return x.grad is not None and same_bits([x.grad], [weight])


@pytest.mark.filterwarnings("ignore:npu..npu_format_cast")
def test_no_gradient_is_lost_where_a_plain_mode_loses_it(server):
    assert gradient_through_format_cast()
    with Forwarding():
        assert not gradient_through_format_cast()
    with attached(server) as session:
        assert gradient_through_format_cast()
    assert findings(session) == {}
    with inject("N01"), attached(server, include="mul"):
        assert gradient_through_format_cast()


def adam_step(state, grad):
    npu.npu_apply_adam_w(0.9, 0.99, 0.01, 0.1, 0.9, 0.99, 1e-8, grad, None, False, False, out=state)


def test_a_write_that_the_schema_hides_is_recorded_before_and_after():
    state, grad = [randn(50), randn(50), randn(50).abs()], randn(50)
    before = [tensor.clone() for tensor in state]
    with capturing() as calls:
        adam_step(state, grad)
    call = calls.one("npu_apply_adam_w")
    assert not npu.npu_apply_adam_w.out._schema.is_mutable
    assert same_bits([snapshot.tensor() for snapshot in call.arguments["out"]], before)
    assert same_bits([snapshot.tensor() for snapshot in call.mutated.values()], state)
    assert calls.not_passing() == []


def test_a_rerun_does_not_repeat_a_hidden_write(server):
    def stepped(after_step):
        torch.manual_seed(0)
        state, grad = [randn(50), randn(50), randn(50).abs()], randn(50)
        for _ in range(3):
            adam_step(state, grad)
            after_step()
        return state

    def once_judged():
        wait_until(lambda: session.step() or session.summary.errors)

    with inject("N34"):
        expected = stepped(lambda: None)
        with attached(server) as session:
            state = stepped(once_judged)
    assert same_bits(state, expected)
    assert [(finding.operator, finding.repeats) for finding in session.summary.findings] == [
        ("NPU.npu_apply_adam_w", True)
    ]


def test_gelu_is_a_warning_that_names_the_cause(server):
    x = randn(8, 64, grad=True)
    with attached(server) as session:
        functional.gelu(x).sum().backward()
    found = findings(session)
    assert set(found) == {("Warning", "Aten.gelu"), ("Warning", "Aten.gelu_backward")}
    assert all("always the tanh form unless TORCH_NPU_USE_COMPATIBLE_IMPL=1" in message for message in found.values())
    with attached(server) as session:
        functional.gelu(x, approximate="tanh").sum().backward()
    assert findings(session) == {}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_double_is_a_warning_that_names_the_cause(server, mode):
    x = randn(8, dtype=torch.bfloat16)
    with attached(server) as session, mode(), pytest.warns(UserWarning, match="no float64"):
        assert x.double().dtype == torch.float32
    (((status, _), message),) = findings(session).items()
    assert (status, "an NPU casts to fp32 for fp64" in message) == ("Warning", True)


def products():
    (randn(24, 64, grad=True) @ randn(64, 24, grad=True)).backward(randn(24, 24))
    functional.linear(randn(24, 64), randn(24, 64), randn(24))


def convolutions():
    functional.conv2d(randn(2, 8, 9, 9, grad=True), randn(8, 8, 3, 3, grad=True)).backward(randn(2, 8, 7, 7))


@pytest.mark.parametrize(
    ("unit", "work", "operators"),
    [("matmul", products, "matmul matmul_backward addmm"), ("conv", convolutions, "convolution convolution_backward")],
)
def test_hf32_is_read_from_the_device_and_named(server, monkeypatch, unit, work, operators):
    monkeypatch.setattr(getattr(torch.npu, unit), "allow_hf32", False)
    with attached(server) as session:
        work()
    assert findings(session) == {}
    monkeypatch.setattr(getattr(torch.npu, unit), "allow_hf32", True)
    with attached(server) as session:
        work()
    found = findings(session)
    assert set(found) == {("Warning", f"Aten.{name}") for name in operators.split()}
    assert all(f"HF32 (torch.npu.{unit}.allow_hf32)" in message for message in found.values())
    with capturing() as calls:
        work()
    undeclared = [check(replace(call, device=structs.replace(call.device, modes={}))) for call in calls]
    assert {result.op.split(".")[1] for result in undeclared if result.status is Status.ERROR} == set(operators.split())


def test_hf32_explains_no_fault(server, monkeypatch):
    monkeypatch.setattr(torch.npu.matmul, "allow_hf32", True)
    with inject("N21"), attached(server) as session:
        products()
    assert session.summary.wrong_operators == ["Aten.matmul"]


def overflows():
    large = torch.tensor([[300.0, -300.0], [1.0, 0.0]], dtype=torch.float16).to(DEVICE)
    return [large * large, large @ large, large / large, (large.float() * 1000).half()]


def test_saturation_is_read_from_the_device_and_named(server, monkeypatch):
    assert not any(result.isfinite().all() for result in overflows())
    monkeypatch.setenv("INF_NAN_MODE_FORCE_DISABLE", "1")
    with attached(server) as session:
        results = overflows()
    assert all(result.isfinite().all() for result in results)
    found = findings(session)
    assert set(found) == {("Warning", f"Aten.{name}") for name in ("mul", "matmul", "div", "_to_copy")}
    assert all("saturation (INF_NAN_MODE_FORCE_DISABLE=1" in message for message in found.values())


def test_a_private_format_is_checked_by_its_values(server):
    plain = randn(20, 20, dtype=torch.float16)
    with attached(server) as session:
        tiled = npu.npu_format_cast(plain, FRACTAL_NZ)
        copy = tiled.clone()
        copy[3:7, 2:18].add_(1)
        product = tiled.mT @ copy
    assert findings(session) == {}
    assert session.summary.checked == 4
    assert (tiled.untyped_storage().nbytes(), tiled.stride(), npu.get_npu_format(copy)) == (2048, (20, 1), FRACTAL_NZ)
    assert not torch.equal(tiled.view(torch.uint8), plain.view(torch.uint8))
    changed = plain.clone()
    changed[3:7, 2:18] += 1
    assert same_bits([tiled, copy, product], [plain, changed, plain.mT @ changed])


def test_transfer_to_npu_changes_no_verdict(server, monkeypatch):
    class GeneratorProxy(torch.Generator):
        pass

    for name in ("is_available", "device_count", "current_device", "get_device_name", "current_stream", "Event"):
        monkeypatch.setattr(torch.cuda, name, getattr(torch.npu, name))
    monkeypatch.setattr(torch.Tensor, "is_cuda", torch.Tensor.is_npu, raising=False)
    monkeypatch.setattr(torch, "Generator", GeneratorProxy)
    x = randn(64, 64)
    assert x.is_cuda and torch.cuda.is_available()

    def work():
        return functional.gelu(x @ torch.empty_like(x).normal_(generator=torch.Generator().manual_seed(1)) / 8)

    expected = work()
    with attached(server) as session:
        result = work()
    assert same_bits([result], [expected])
    assert (set(findings(session)), session.summary.checked) == ({("Warning", "Aten.gelu")}, 4)
    with capturing() as calls:
        work()
    assert {(call.device.type, call.device.modes["reduced convolutions"][:4]) for call in calls} == {("npu", "HF32")}


class Gated(nn.Module):
    def forward(self, x):
        return npu.npu_swiglu(x)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.kept, self.recomputed = nn.Linear(8, 16, bias=False), Gated(), nn.Sequential(Gated())
        self.last = nn.Linear(4, 2, bias=False)

    def forward(self, x, reentrant):
        return self.last(checkpoint(self.recomputed, self.kept(self.first(x)), use_reentrant=reentrant))


@pytest.mark.parametrize("reentrant", [False, True])
def test_backward_on_its_own_thread_keeps_its_module_names(server, reentrant):
    model, threads = Network().to(DEVICE), []
    model.first.weight.register_hook(lambda _: threads.append(threading.get_ident()))
    with attached(server, model) as session:
        model(randn(3, 8), reentrant).sum().backward()
    assert len(threads) == 1 and threads != [threading.get_ident()]
    assert findings(session) == {}
    rows = read_csv(session.summary.files[0])
    assert [(row["Operator"].split(".")[1], row["Module"]) for row in rows if "_backward" in row["Operator"]] == [
        ("matmul_backward", "last"),
        ("npu_swiglu_backward", "recomputed.0"),
        ("npu_swiglu_backward", "kept"),
        ("matmul_backward", "first"),
    ]


def test_a_closure_whose_backward_runs_on_another_thread_keeps_its_steps(server):
    model = nn.Linear(8, 8).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attached(server, model) as session:
        for _ in range(3):
            optimizer.step(lambda: model(randn(2, 8)).sum().backward())
    rows = read_csv(session.summary.files[0])
    assert {row["Step"] for row in rows if row["Phase"] == "optimizer"} == {"0", "1", "2"}
