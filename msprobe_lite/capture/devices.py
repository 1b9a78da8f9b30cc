"""Asks a device what it is and how it is set, through calls that CUDA and torch_npu have in common."""

import os
import platform
import re
import socket
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from msprobe_lite.records.call import short_name
from msprobe_lite.records.origin import Device
from msprobe_lite.util import interrupts

_VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
# What CUDA and torch_npu say of a kernel that failed after its launch, of a failed wait, and of a broken chip or link.
_EARLIER_FAILURE = re.compile(
    r"asynchronously|ACL stream synchronize failed|[Aa]clrtSynchronize|UCE ERROR|MULTI BIT ECC ERROR|FORCE STOP"
    r"|SUSPECT (MEM|REMOTE) ERROR|HCCS LINK ERROR|HCCL OP RETRY FAILED"
)
# NCHW, NHWC, ND and NCDHW. An NPU's other formats are padded and tiled.
_PLAIN_FORMATS = (0, 1, 2, 30)


def _reduced(backend: str, operation: str, older: Callable[[], bool]) -> Callable[[], bool]:
    """From torch 2.9 on, the older switches raise once `fp32_precision` has been used."""

    def is_on() -> bool:
        getter = getattr(torch._C, "_get_fp32_precision_getter", None)
        return getter(backend, operation) in ("tf32", "bf16") if getter else older()

    return is_on


def _npu() -> Any:
    return torch.npu  # type: ignore[attr-defined]


def _is_reducing(cube_math_type: Any) -> bool:
    return any(word in str(getattr(cube_math_type, "name", "")) for word in ("DOWN_PRECISION", "FP16", "HF32"))


def _is_first_generation() -> bool:
    return re.fullmatch(r"Ascend(310P\d*|910(Premium|Pro)?[AB]?)", _chip(torch.device("npu"))) is not None


def _has_only_tanh_gelu() -> bool:
    return "950" not in _chip(torch.device("npu")) and not _ask(lambda: _npu().are_compatible_impl_enabled())


def _is_saturating() -> bool:
    return not _npu().utils.is_support_inf_nan()


# By device type: the mode, the switch that a user would change, and whether it is on.
_MODES: dict[str, list[tuple[str, str, Callable[[], bool]]]] = {
    "cuda": [
        (
            "reduced products",
            "TF32 (torch.backends.cuda.matmul.allow_tf32)",
            _reduced("cuda", "matmul", lambda: torch.backends.cuda.matmul.allow_tf32),
        ),
        (
            "reduced convolutions",
            "TF32 (torch.backends.cudnn.allow_tf32)",
            _reduced("cuda", "conv", lambda: torch.backends.cudnn.allow_tf32),
        ),
    ],
    "npu": [
        ("reduced products", "HF32 (torch.npu.matmul.allow_hf32)", lambda: _npu().matmul.allow_hf32),
        ("reduced convolutions", "HF32 (torch.npu.conv.allow_hf32)", lambda: _npu().conv.allow_hf32),
        ("reduced products", "torch.npu.matmul.cube_math_type", lambda: _is_reducing(_npu().matmul.cube_math_type)),
        ("reduced products", "a first-generation chip, which multiplies fp32 in fp16", _is_first_generation),
        (
            "tanh gelu",
            "the NPU's gelu, which is always the tanh form unless TORCH_NPU_USE_COMPATIBLE_IMPL=1",
            _has_only_tanh_gelu,
        ),
        ("saturation", "saturation (INF_NAN_MODE_FORCE_DISABLE=1, or a first-generation chip)", _is_saturating),
    ],
}


def describe(device: torch.device) -> Device:
    modes = {mode: switch for mode, switch, is_on in _MODES.get(device.type, []) if _ask(is_on)}
    return Device(device.type, _chip(device), _versions(), short_name(torch.get_default_dtype()), modes)


def saturates(device: torch.device) -> bool:
    """Returns whether the device clamps an overflow. It then makes no NaN, and sets a flag for the loss scaler."""
    return device.type == "npu" and bool(_ask(_is_saturating))


def compiles_each_shape(device: torch.device) -> bool:
    """Returns whether the device compiles a kernel for each new shape, as an NPU does under `jit_compile`."""
    return device.type == "npu" and _ask(lambda: _npu().is_jit_compile_false()) is False


def has_private_format(tensor: torch.Tensor) -> bool:
    """Operators on such a tensor are compiled for each shape, or refused. The caller hides this call from modes."""
    if tensor.is_cpu or tensor.device.type != "npu":
        return False
    return _ask(lambda: torch.ops.npu.get_npu_format(tensor)) not in (None, *_PLAIN_FORMATS)


def may_screen(tensor: torch.Tensor) -> bool:
    """Returns whether a pass of ours over the whole tensor is cheap and leaves the loss scaler alone."""
    return not (saturates(tensor.device) or compiles_each_shape(tensor.device) or has_private_format(tensor))


def accelerator_may_be_present() -> bool:
    """Initialises nothing, so the process can still fork."""
    return "torch_npu" in sys.modules or "npu" in vars(torch) or _has_gpu()


@cache
def _has_gpu() -> bool:
    return torch.version.cuda is not None and torch.cuda.device_count() > 0


def autocast_dtype(device_type: str) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    if device_type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    if device_type == "cuda":
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    backend: Any = getattr(torch, device_type)
    return backend.get_autocast_dtype() if backend.is_autocast_enabled() else None


def is_capturing_graph(device: torch.device) -> bool:
    question = capture_question(device)
    return question is not None and question()


@cache
def capture_question(device: torch.device) -> Callable[[], bool] | None:
    """Tells whether this thread's stream is capturing a graph. None for a device that has no graphs."""
    question = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return question if device.type != "cpu" and question and _ask(question) is not None else None


@cache
def has_events(device: torch.device) -> bool:
    backend = getattr(torch, device.type, None)
    return device.type != "cpu" and hasattr(backend, "Event") and hasattr(backend, "current_stream")


def stream_id(device: torch.device) -> int | None:
    """Identifies this thread's stream. Hashing the stream itself would wait for an NPU's task queue."""
    return getattr(torch, device.type).current_stream(device).stream_id if has_events(device) else None


def event_on(device: torch.device) -> Any:
    """Its `query` says whether all that this thread has so far asked of the device is done."""
    backend: Any = getattr(torch, device.type)
    event = backend.Event()
    event.record(backend.current_stream(device))
    return event


def is_earlier_failure(error: BaseException) -> bool:
    """Returns whether the error reports a failure of the device, or of a kernel that was launched before this call.

    It must reach the user: torch_npu raises it only once, and then drops every launch in silence.
    """
    return isinstance(error, RuntimeError) and _EARLIER_FAILURE.search(str(error)) is not None


def must_reach_user(error: BaseException) -> bool:
    """Returns whether code that caught this error has to raise it again."""
    return is_earlier_failure(error) or interrupts.is_users(error)


def wait_for(device: torch.device) -> None:
    """Raises the error of any kernel that was still running."""
    backend: Any = getattr(torch, device.type, None)
    if device.type != "cpu" and (stream := _ask(lambda: backend.current_stream(device))) is not None:
        stream.synchronize()


def _ask(question: Callable[[], Any]) -> Any:
    """Backends and their releases differ in what they can answer."""
    try:
        return question()
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
        if must_reach_user(error):
            raise
        return None


@cache
def _chip(device: torch.device) -> str:
    if device.type == "cpu":
        return platform.machine()
    return str(_ask(lambda: getattr(torch, device.type).get_device_name(device)) or "")


@cache
def _versions() -> str:
    modules = (sys.modules.get(name) for name in ("torch", "torch_npu"))
    return ", ".join(f"{module.__name__} {getattr(module, '__version__', '?')}" for module in modules if module)


def address_of(device: torch.device) -> str:
    """The same for a chip whichever process has it, though each may be shown other numbers."""
    shown = os.environ.get(_VISIBLE.get(device.type, ""), "").split(",")
    index = device.index or 0
    number = shown[index].strip() if index < len(shown) and shown[index] else index
    return f"{device.type}:{number} on {socket.gethostname()}"
