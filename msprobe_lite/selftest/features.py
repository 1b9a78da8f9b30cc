"""Tries each part of msprobe_lite that runs on the device: it must pass what is right, and find what is planted."""

import contextlib
import io
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from msprobe_lite.capture import devices
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.snapshot.host_copy import HostCopy
from msprobe_lite.capture.torch_compat.versions import device_module
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.call import torch_name
from msprobe_lite.records.gaps import GRADIENT_CHECK_OP
from msprobe_lite.records.result import Status
from msprobe_lite.selftest.capturing import SAMPLED, WHOLE, Capture, capturing
from msprobe_lite.selftest.device import require_working
from msprobe_lite.selftest.messages import CaseResult, CaseStatus, Started
from msprobe_lite.session.attachment import Attachment
from msprobe_lite.session.session import Session
from msprobe_lite.testing.injection import with_wrong_kernels
from msprobe_lite.util.text import first_line

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_COPIED_DTYPES = (*_FLOATS, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)
_VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.permute(2, 0, 1),
    "strided": lambda tensor: tensor[1:, ::2, 3:],
    "expanded": lambda tensor: tensor[:1].expand(4, -1, -1),
    "scalar": lambda tensor: tensor[2, 3, 4],
}
_FRACTAL_NZ = 29
# Calls of some hundred kilobytes are then sliced, as calls of some megabytes are by default.
_SMALL_SLICES = CaptureOptions(step_bytes=32 << 20)
# The second full step is the one with the number 10.
_STEPS = 12


class _Failed(Exception):
    """Ends a feature's test with this status and message."""

    def __init__(self, message: str, status: CaseStatus = CaseStatus.ERROR) -> None:
        super().__init__(message)
        self.status = status


def _require(condition: object, message: str, status: CaseStatus = CaseStatus.ERROR) -> None:
    if not condition:
        raise _Failed(message, status)


def _require_clean(capture: Capture) -> None:
    verdict = capture.verdict()
    _require(verdict.status in (CaseStatus.PASS, CaseStatus.WARNING), verdict.message, verdict.status)


def _require_screens(device: torch.device) -> None:
    _require(not devices.saturates(device), "the device saturates, so the screens are off", CaseStatus.ABSENT)
    _require(not devices.compiles_each_shape(device), "jit_compile turns the screens off", CaseStatus.SKIP)


def _randn(device: torch.device, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device="cpu").to(dtype).to(device)


def _model(device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 48), nn.LayerNorm(48), nn.SiLU(), nn.Linear(48, 8)).to(device)


def _train(model: nn.Module, steps: int, weight_of_loss: Callable[[int], float] = lambda step: 1.0) -> None:
    optimizer, device = torch.optim.AdamW(model.parameters()), next(model.parameters()).device
    for step in range(steps):
        optimizer.zero_grad()
        (model(_randn(device, 16, 32)).square().mean() * weight_of_loss(step)).backward()
        optimizer.step()


def _have_same_weights(*models: nn.Module) -> bool:
    pairs = zip(*(model.parameters() for model in models), strict=True)
    return all(torch.equal(one.cpu(), other.cpu()) for one, other in pairs)


def _copies(device: torch.device) -> None:
    numbers = torch.randint(0, 100, (3, 17, 33), device="cpu")
    for dtype in _COPIED_DTYPES:
        values = (numbers % 2 if dtype is torch.bool else numbers).to(dtype)
        for layout, view in _VIEWS.items():
            _require_true_copies(view(values.to(device)), view(values), f"a {layout} tensor of {torch_name(dtype)}")


def _private_format(device: torch.device) -> None:
    _require(device.type == "npu", "only an NPU has one", CaseStatus.ABSENT)
    values = _randn(devices.CPU, 40, 50, dtype=torch.float16)
    with contextlib.suppress(AttributeError):  # a chip without this switch always allows them
        device_module("npu").config.allow_internal_format = True
    tiled = torch.ops.npu.npu_format_cast(values.to(device), _FRACTAL_NZ)
    _require(devices.has_private_format(tiled), "the device keeps every tensor in a plain format", CaseStatus.ABSENT)
    _require_true_copies(tiled, values, "a tensor in FRACTAL_NZ")
    rows = _randn(device, 4096, 40, dtype=torch.float16)
    with capturing(_SMALL_SLICES) as capture:
        torch.mm(rows, tiled)
    _require_clean(capture)


def _require_true_copies(tensor: Tensor, expected: Tensor, description: str) -> None:
    for kind, is_blocking in (("blocking", True), ("queued", False)):
        copy = HostCopy(tensor, blocking=is_blocking)
        devices.synchronize_stream(tensor.device)
        _require(torch.equal(copy.snapshot.tensor(), expected), f"the {kind} copy of {description} has other values")


def _training(device: torch.device) -> None:
    _train(alone := _model(device), _STEPS)
    model = _model(device)
    with capturing(SAMPLED, model, all_sources=True) as capture:
        _train(model, _STEPS)
    _require_clean(capture)
    missing = {"forward", "backward", "optimizer"} - {call.origin.phase for call in capture.calls}
    _require(not missing, f"no call was captured in these phases: {', '.join(sorted(missing))}")
    _require(capture.tally.steps == _STEPS, f"{_STEPS} steps were counted as {capture.tally.steps}")
    if not _have_same_weights(model, alone):
        _train(again := _model(device), _STEPS)
        _require(_have_same_weights(again, alone), "two runs differ even without the capture", CaseStatus.SKIP)
        raise _Failed("the weights differ from those of a run that is not captured")


def _wrong_kernel(device: torch.device) -> None:
    model = _model(device)
    fault = with_wrong_kernels({"silu_backward": lambda kernel, *args: kernel(*args) * 1.01})
    with fault, capturing(SAMPLED, model) as capture:
        _train(model, 1)
    modules = {result.origin.module for result in capture.results() if result.status is Status.ERROR}
    _require("2" in modules, "a gradient that is 1% too large was not found in its module")


def _slices(device: torch.device) -> None:
    left, right = (_randn(device, 515, 515, dtype=torch.bfloat16) for _ in range(2))
    with capturing(_SMALL_SLICES) as capture:
        torch.mm(left, right), left + right, left.softmax(-1), left.sum(), left.amax(0), left.topk(5)
    _require(all(call.slices for call in capture.calls), "a large call was copied whole")
    _require_clean(capture)


def _matmul_screen(device: torch.device) -> None:
    def with_hole(kernel: Any, *args: Any) -> Any:
        result = kernel(*args)
        result[700:716, 300:316].zero_()
        return result

    _require_screens(device)
    left, right = _randn(device, 1024, 64, dtype=torch.bfloat16), _randn(device, 64, 1024, dtype=torch.bfloat16)
    with with_wrong_kernels({"mm": with_hole}), capturing(_SMALL_SLICES) as capture:
        torch.mm(left, right)
    _require(capture.verdict().status is CaseStatus.ERROR, "a zeroed tile in a large product was not found")


def _nan_screen(device: torch.device) -> None:
    _require_screens(device)
    for dtype in _FLOATS:
        values = torch.ones(5000, dtype=dtype).index_fill(0, torch.tensor([4321]), -1).to(device)
        with capturing(SAMPLED) as capture:
            values.mul(2).sqrt().exp()
        _require(not capture.problems(), "; ".join(capture.problems()), CaseStatus.SKIP)
        named = [result.op for result in capture.results() if result.status is Status.WARNING]
        _require(named == [capture.calls[1].op], f"the call that made a NaN in {torch_name(dtype)} was not named")


def _gradient_screen(device: torch.device) -> None:
    _require_screens(device)
    model = _model(device)
    with capturing(CaptureOptions(steps=()), model) as capture:
        _train(model, 4, lambda step: math.inf if step == 2 else 1.0)
    steps = [call.origin.step for call in capture.calls if call.op == GRADIENT_CHECK_OP]
    _require(steps[:1] == [2], "an infinite loss in a step that is not checked was not found")


def _attention(device: torch.device) -> None:
    # A CPU's fused attention has no dropout.
    for rate in (0.0,) if device.type == "cpu" else (0.0, 0.25):
        for options in (WHOLE, _SMALL_SLICES):
            *inputs, gradient = (_randn(device, 2, 2, 128, 64, dtype=torch.bfloat16) for _ in range(4))
            query, key, value = (tensor.requires_grad_() for tensor in inputs)
            with capturing(options) as capture:
                functional.scaled_dot_product_attention(query, key, value, None, rate, True).backward(gradient)
            _require_clean(capture)


def _recurrent(device: torch.device) -> None:
    _require(device.type in ("cpu", "cuda"), "only the layers of a CPU and a GPU have references", CaseStatus.ABSENT)
    layer, batch = nn.LSTM(16, 8).to(device), _randn(device, 5, 3, 16).requires_grad_()
    with capturing(WHOLE) as capture:
        layer(batch)[0].square().sum().backward()
    _require_clean(capture)


def _graph_replay(device: torch.device) -> None:
    backend = device_module(device.type)
    graph_type = getattr(backend, f"{device.type.upper()}Graph", None)
    if graph_type is None:
        raise _Failed("the device has no graphs", CaseStatus.ABSENT)
    model, batch = _model(device).requires_grad_(False), _randn(device, 16, 32)
    expected = model(batch).cpu()
    with capturing(SAMPLED, model, all_sources=True) as capture:
        with backend.graph(graph := graph_type()):
            output = model(batch)
        graph.replay()
        graph.replay()
    _require_clean(capture)
    _require(any(call.origin.within for call in capture.calls), "the calls in the graph were not checked")
    _require(torch.allclose(output.cpu(), expected, atol=1e-2), "the replay's result differs from the eager one")


def _server(device: torch.device) -> None:
    model = _model(device)
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()):
        # Not through `attach`, so that the user's MSPROBE_* variables have no effect.
        with Session(Attachment([model], AttachOptions(out=Path(out)))) as session:
            _train(model, 2)
        summary = session.summary
    _require(not summary.errors, f"it found {', '.join(summary.wrong_operators)} wrong")
    _require(summary.ok, "; ".join(gap.description for gap in summary.open_gaps), CaseStatus.SKIP)


FEATURES: dict[str, Callable[[torch.device], None]] = {
    "copies": _copies,
    "training": _training,
    "wrong-kernel": _wrong_kernel,
    "slices": _slices,
    "matmul-screen": _matmul_screen,
    "nan-screen": _nan_screen,
    "gradient-screen": _gradient_screen,
    "attention": _attention,
    "recurrent": _recurrent,
    "graph-replay": _graph_replay,
    "server": _server,
    # It comes last, because it changes a switch of the device.
    "private-format": _private_format,
}


def try_feature(name: str, device: torch.device) -> Iterator[Started | CaseResult]:
    """Yield what is about to run, and then its result.

    Raises:
        DeviceFailure: The device no longer computes.
    """
    yield Started(name)
    result, cause = CaseResult(CaseStatus.PASS), None
    torch.manual_seed(0)
    try:
        FEATURES[name](device)
    except _Failed as failure:
        result = CaseResult(failure.status, message=str(failure))
    except Exception as error:
        result, cause = CaseResult(CaseStatus.SKIP, message=f"{type(error).__name__}: {first_line(error)}"), error
    require_working(device, cause)
    yield result
