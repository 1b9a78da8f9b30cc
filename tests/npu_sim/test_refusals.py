"""What an NPU rejects, and how its task queue fails. Capture must neither cause nor hide a failure."""

import math

import pytest
import torch
from helpers.calls import capturing
from helpers.npu import DEVICE, npu, randn
from torch import nn

from msprobe_lite.capture import devices
from msprobe_lite.capture.monitors import determinism
from msprobe_lite.capture.snapshot.copy_queue import CopyQueue
from msprobe_lite.capture.values.sampling import ElementSampler
from msprobe_lite.records.gaps import GRADIENT_CHECK_OP
from msprobe_lite.testing.injection import _FaultyDevice
from msprobe_lite.testing.npu import backend
from msprobe_lite.testing.npu.formats import FRACTAL_NZ
from msprobe_lite.testing.npu.task_queue import QUEUE

pytestmark = pytest.mark.npu_sim


aten = torch.ops.aten
SMALL = {"sample_all": False, "step_bytes": 8_000_000}
SCREENS = {"aten::aminmax", "aten::_foreach_norm", "aten::linalg_vector_norm", "aten::topk"}


@pytest.fixture(autouse=True)
def asynchronous_refusals(monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    yield
    QUEUE.restart()
    torch.npu.set_compile_mode(jit_compile=False)


@pytest.fixture
def launched(monkeypatch):
    """The name and the arguments of each kernel, ours included."""
    kernels, launches = [], QUEUE.launches
    monkeypatch.setattr(
        QUEUE, "launches", lambda op, args, *rest: kernels.append((op._schema.name, args)) or launches(op, args, *rest)
    )
    return kernels


def train(steps=2, dtype=torch.float32, loss_of=torch.sum, width=8):
    model = nn.Sequential(nn.Linear(width, width), nn.Tanh()).to(DEVICE, dtype)
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.0), randn(width, width, dtype=dtype)
    with capturing(model, **SMALL) as calls:
        for _ in range(steps):
            loss_of(model(batch)).backward()
            optimizer.step()
    assert not (QUEUE.is_stopped or calls.tally.capture_faults)
    return calls


def test_the_queue_raises_once_and_then_drops_every_launch(monkeypatch):
    x, index = randn(4).to(torch.complex64), torch.tensor([0]).to(DEVICE)
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "1")
    with pytest.raises(RuntimeError, match="complex64"):
        x[index]
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    x[index]
    with pytest.raises(RuntimeError, match="asynchronously"):
        index + 1
    assert (index + 1).tolist() == [0]


def test_the_legacy_amax_refuses_to_have_no_axes():
    tiled = npu.npu_format_cast(randn(4, 4), FRACTAL_NZ)
    tiled.amax((0, 1))
    assert not QUEUE.is_stopped
    tiled.amax()
    assert QUEUE.is_stopped


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128, torch.uint16, torch.uint32, torch.uint64])
def test_a_large_call_is_sliced_in_any_dtype(dtype):
    x = torch.randint(100, (200, 300)).to(dtype).to(DEVICE)
    with capturing(**SMALL) as calls:
        x * x if x.is_complex() else x.clone()
    assert not (QUEUE.is_stopped or calls.tally.capture_faults)
    assert calls[0].slices and calls.not_passing() == []


def test_a_rerun_raises_an_earlier_failure():
    x = randn(4)
    QUEUE.fail("a user's kernel")
    with pytest.raises(RuntimeError, match="asynchronously"):
        determinism.rerun_twice(aten.sin.default, (x,), {}, "output 0")


def test_closing_the_session_raises_a_failure_and_checks_no_dropped_copy():
    def raise_again(error):
        raise error

    courier, ran = CopyQueue(raise_again), []
    courier.on_complete([DEVICE], lambda: ran.append(1), 1)
    QUEUE.fail("a user's kernel")
    with pytest.raises(RuntimeError, match="asynchronously"):
        courier.finish(1)
    assert (courier.finish(1), ran) == (1, [])


def test_torch_npus_scaler_is_followed():
    def run(gain):
        model, scaler = nn.Linear(8, 1).to(DEVICE), torch.npu.amp.GradScaler()
        optimizer, batch = torch.optim.SGD(model.parameters(), 0.0), torch.ones(8).to(DEVICE)
        with capturing(model, sample_all=False, steps=()) as calls:
            for _ in range(20):
                optimizer.zero_grad()
                (loss := model(batch).half()).register_hook(lambda grad: grad * gain)
                scaler.scale(loss.float()).backward()
                scaler.step(optimizer)
                scaler.update()
        assert scaler.get_scale() < 1000
        return [call.verdict.message for call in calls]

    (message,) = run(math.nan)
    assert "even at a loss scale of 1" in message and run(100.0) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_gradient_check_uses_a_norm_that_is_fused_and_cannot_overflow(dtype, monkeypatch):
    orders, norm = set(), torch._foreach_norm
    monkeypatch.setattr(torch, "_foreach_norm", lambda each, p: orders.add((each[0].dtype, p)) or norm(each, p))
    calls = train(1, dtype, lambda y: y[0].float().sum() * 4000)
    assert ((dtype, 2) in orders) == (dtype is not torch.float16)
    assert GRADIENT_CHECK_OP not in {call.op for call in calls}


def test_the_screen_reduces_no_strided_tensor(launched):
    train()
    reduced = [args[0] for name, args in launched if name == "aten::aminmax"]
    assert len(reduced) > 5 and all(tensor.is_contiguous() for tensor in reduced)


def test_a_nan_is_named_on_the_device():
    x, times = randn(4), []

    def kernel(right, x):
        times.append(None)
        return right(x) * (math.nan if len(times) == 2 else 1)

    with _FaultyDevice({"tanh": kernel}), capturing(sample_all=False, steps={0, 1}) as calls:
        for step in range(2):
            calls.controller._pipeline._sampler.should_capture = lambda *_: False
            x.tanh().sin()
            calls.controller.mark_step(step + 1)
    assert [(call.op, call.origin.step) for call in calls] == [("aten.tanh.default", 1)]


def test_under_jit_compile_no_screen_runs_and_the_loss_is_still_checked(launched):
    torch.npu.set_compile_mode(jit_compile=True)
    calls = train(loss_of=lambda y: y.sum() + math.nan, width=200)
    assert SCREENS.isdisjoint(name for name, _ in launched)
    assert "jit_compile" in calls.tally.problems[0] and GRADIENT_CHECK_OP in {call.op for call in calls}


def test_on_a_saturating_chip_no_screen_runs(launched, monkeypatch):
    monkeypatch.setenv("INF_NAN_MODE_FORCE_DISABLE", "1")
    calls = train(width=200)
    assert SCREENS.isdisjoint(name for name, _ in launched)
    assert "saturates" in calls.tally.notes[0] and not calls.tally.problems


def test_a_private_format_is_not_screened(launched):
    x = randn(20, 20)
    with capturing(**SMALL) as calls:
        npu.npu_format_cast(x, FRACTAL_NZ).clone()
    assert [args[0].shape for name, args in launched if name == "aten::aminmax"].count((20, 20)) == 1
    assert "private" in calls.tally.notes[0] and not QUEUE.is_stopped


def test_a_reduction_that_loses_a_nan_is_reported(monkeypatch):
    assert train().tally.problems == ()
    aminmax = torch.aminmax
    monkeypatch.setattr(torch, "aminmax", lambda tensor, out: aminmax(tensor.nan_to_num(), out=out))
    (problem,) = train().tally.problems
    assert problem.startswith("A NaN in float32 could not be seen")


def test_nothing_is_launched_on_swapped_memory():
    ordinary, swapped = randn(300, 200), randn(200, 300)
    QUEUE.swapped.add(swapped.untyped_storage())
    with capturing(**SMALL) as calls:
        ordinary.mul_(2)
        swapped.mul_(2)
    assert not (QUEUE.is_stopped or calls.tally.capture_faults)
    assert calls[0].slices and "swapped memory" in calls[1].skip_reason


def test_a_probe_does_not_wait_for_the_queue(monkeypatch):
    x, waits, pinned = randn(50), [], []
    monkeypatch.setattr(backend.Stream, "synchronize", lambda self: waits.append(1))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: pinned.append(1) or self)
    assert ElementSampler().sample(x).elements is not None
    assert (waits, pinned) == ([], [1])


def test_no_event_is_queried_while_a_graph_is_captured(monkeypatch):
    courier, ran = CopyQueue(pytest.fail), []
    courier.on_complete((), lambda: None)
    courier.on_complete([DEVICE], lambda: ran.append(1))
    monkeypatch.setattr(devices, "is_capturing_graph", lambda device: True)
    courier.poll()
    assert ran == []


def test_a_slice_of_several_dtypes_comes_back_in_one_transfer_with_its_bits(launched):
    x, y = randn(300, 200), randn(300, 200)
    condition = x > 0
    with capturing(**SMALL) as calls:
        launched.clear()
        torch.where(condition, x, y)
    buffers = [args[0] for name, args in launched if name == "aten::_to_copy" and args[0].dtype == torch.uint8]
    assert len(buffers) == len(calls.one("where").slices) > 0
    assert calls.not_passing() == []


def test_a_tiled_tensor_is_not_gathered_into_a_transfer(launched):
    tiled = npu.npu_format_cast(randn(320, 208), FRACTAL_NZ)
    with capturing(**SMALL) as calls:
        tiled.clone()
    assert calls.one("clone").slices and calls.not_passing() == []
    assert not any(args[0].dtype == torch.uint8 for name, args in launched if name == "aten::_to_copy")
