"""Asks a device what it is and how it is set, through calls that CUDA and torch_npu have in common."""

import contextlib
import importlib
import os
import platform
import random
import re
import socket
import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import torch

from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.capture.torch_compat.versions import cuda_allows_tf32, device_module
from msprobe_lite.errors import MsprobeError
from msprobe_lite.records.call import torch_name
from msprobe_lite.records.metadata import REDUCED_CONVOLUTIONS, REDUCED_PRODUCTS, DeviceInfo
from msprobe_lite.util import interrupts
from msprobe_lite.util.text import first_line, to_halfwidth

CPU = torch.device("cpu")
_VISIBLE_DEVICES_VARIABLES = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
# What CUDA and torch_npu say of a kernel that failed after its launch, of a failed wait, and of a broken chip or link.
# They raise a plain RuntimeError, so the text is all there is to go by.
_EARLIER_FAILURE = re.compile(
    r"asynchronously|ACL stream synchronize failed|[Aa]clrtSynchronize|UCE ERROR|MULTI BIT ECC ERROR|FORCE STOP"
    r"|SUSPECT (MEM|REMOTE) ERROR|HCCS LINK ERROR|HCCL OP RETRY FAILED"
)
# NCHW, NHWC, ND and NCDHW. An NPU's other formats are padded and tiled.
_PLAIN_FORMATS = (0, 1, 2, 30)


# Which device it is.


def open_device(name: str, advice: str = "name another") -> torch.device:
    """Return the device that a user has named, after testing that a tensor can be made on it.

    Raises:
        MsprobeError: It cannot be used. The message ends with `advice`.
    """
    name = to_halfwidth(name).strip()
    if name.startswith("npu") and _npu() is None:
        with contextlib.suppress(ImportError):
            importlib.import_module("torch_npu")  # an old torch does not load it by itself
        if _npu() is None:
            raise MsprobeError(f"cannot use the device {name} (torch_npu is not installed); {advice}")
    try:
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        # For an unknown type, torch lists twenty that few users have.
        is_unknown = str(error).startswith("Expected one of")
        reason = "torch has no such type; write it as in npu:0, cuda or cpu" if is_unknown else first_line(error)[:120]
        raise MsprobeError(f"cannot use the device {name} ({reason}); {advice}") from None
    if device.type == "meta":
        raise MsprobeError("the device meta computes nothing; name another")
    return device


def device_of(tensors: Iterable[torch.Tensor], device_argument: Any) -> torch.device:
    """Return the accelerator among a call's tensors and its `device` argument, or else the CPU."""
    candidates = (*(tensor.device for tensor in tensors), device_argument)
    return next((each for each in candidates if isinstance(each, torch.device) and each.type != "cpu"), CPU)


def accelerator_may_be_present() -> bool:
    """Return whether there may be a GPU or an NPU. This initialises nothing, so the process can still fork."""
    return "torch_npu" in sys.modules or "npu" in vars(torch) or _has_gpu()


def physical_address(device: torch.device) -> str:
    """Return a name for the chip that is the same in every process, whichever devices each one can see."""
    visible = os.environ.get(_VISIBLE_DEVICES_VARIABLES.get(device.type, ""), "").split(",")
    index = device.index or 0
    number = visible[index].strip() if index < len(visible) and visible[index] else index
    return f"{device.type}:{number} on {socket.gethostname()}"


def _npu() -> Any:
    return device_module("npu")


@cache
def _has_gpu() -> bool:
    return torch.version.cuda is not None and torch.cuda.device_count() > 0


@cache
def _chip_name(device: torch.device) -> str:
    if device.type == "cpu":
        return platform.machine()
    return str(query_or_none(lambda: device_module(device.type).get_device_name(device)) or "")


@cache
def _versions() -> str:
    modules = (sys.modules.get(name) for name in ("torch", "torch_npu"))
    return ", ".join(f"{module.__name__} {getattr(module, '__version__', '?')}" for module in modules if module)


# How it is set.


class _Switch(NamedTuple):
    """A setting that changes what a correct kernel computes."""

    # The key in `DeviceInfo.modes`.
    mode: str
    # What a user would change, for messages.
    description: str
    is_on: Callable[[], bool]


def _cube_lowers_precision() -> bool:
    name = str(getattr(_npu().matmul.cube_math_type, "name", ""))
    return any(word in name for word in ("DOWN_PRECISION", "FP16", "HF32"))


def _is_first_generation() -> bool:
    return re.fullmatch(r"Ascend(310P\d*|910(Premium|Pro)?[AB]?)", _chip_name(torch.device("npu"))) is not None


def _has_only_tanh_gelu() -> bool:
    is_950 = "950" in _chip_name(torch.device("npu"))
    return not is_950 and not query_or_none(lambda: _npu().are_compatible_impl_enabled())


def _is_saturating() -> bool:
    return not _npu().utils.is_support_inf_nan()


_SWITCHES = {
    "cuda": [
        _Switch(
            REDUCED_PRODUCTS,
            "TF32 (torch.backends.cuda.matmul.allow_tf32)",
            lambda: cuda_allows_tf32("matmul", lambda: torch.backends.cuda.matmul.allow_tf32),
        ),
        _Switch(
            REDUCED_CONVOLUTIONS,
            "TF32 (torch.backends.cudnn.allow_tf32)",
            lambda: cuda_allows_tf32("conv", lambda: torch.backends.cudnn.allow_tf32),
        ),
    ],
    "npu": [
        _Switch(REDUCED_PRODUCTS, "HF32 (torch.npu.matmul.allow_hf32)", lambda: _npu().matmul.allow_hf32),
        _Switch(REDUCED_CONVOLUTIONS, "HF32 (torch.npu.conv.allow_hf32)", lambda: _npu().conv.allow_hf32),
        _Switch(REDUCED_PRODUCTS, "torch.npu.matmul.cube_math_type", _cube_lowers_precision),
        _Switch(REDUCED_PRODUCTS, "a first-generation chip, which multiplies fp32 in fp16", _is_first_generation),
        _Switch(
            "tanh gelu",
            "the NPU's gelu, which is always the tanh form unless TORCH_NPU_USE_COMPATIBLE_IMPL=1",
            _has_only_tanh_gelu,
        ),
        _Switch("saturation", "saturation (INF_NAN_MODE_FORCE_DISABLE=1, or a first-generation chip)", _is_saturating),
    ],
}


def describe(device: torch.device) -> DeviceInfo:
    """Return the device's chip, versions and current precision settings, to be stored with a call."""
    modes = {each.mode: each.description for each in _SWITCHES.get(device.type, []) if query_or_none(each.is_on)}
    return DeviceInfo(device.type, _chip_name(device), _versions(), torch_name(torch.get_default_dtype()), modes)


def saturates(device: torch.device) -> bool:
    """Return whether the device clamps an overflow. It then makes no NaN, and sets a flag for the loss scaler."""
    return device.type == "npu" and bool(query_or_none(_is_saturating))


def compiles_each_shape(device: torch.device) -> bool:
    """Return whether the device compiles a kernel for each new shape, as an NPU does under `jit_compile`."""
    return device.type == "npu" and query_or_none(lambda: _npu().is_jit_compile_false()) is False


def has_private_format(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has one of the NPU's tiled formats. Call this inside `no_modes`.

    Operators on such a tensor are compiled for each shape, or refused.
    """
    if tensor.is_cpu or tensor.device.type != "npu":
        return False
    return query_or_none(lambda: torch.ops.npu.get_npu_format(tensor)) not in (None, *_PLAIN_FORMATS)


def can_screen(tensor: torch.Tensor) -> bool:
    """Return whether a pass of ours over the whole tensor is cheap, and cannot disturb the loss scaler."""
    return not (saturates(tensor.device) or compiles_each_shape(tensor.device) or has_private_format(tensor))


# Streams, events and graphs.


def is_capturing_graph(device: torch.device) -> bool:
    """Return whether this thread's stream is capturing a graph."""
    query = graph_capture_query(device)
    return query is not None and query()


@cache
def graph_capture_query(device: torch.device) -> Callable[[], bool] | None:
    """Return the function behind `is_capturing_graph`, or None for a device that has no graphs."""
    query = getattr(device_module(device.type), "is_current_stream_capturing", None)
    return query if device.type != "cpu" and query and query_or_none(query) is not None else None


@cache
def has_events(device: torch.device) -> bool:
    """Return whether the device runs asynchronously, and has events that tell how far it has got."""
    backend = device_module(device.type)
    return device.type != "cpu" and hasattr(backend, "Event") and hasattr(backend, "current_stream")


def stream_id(device: torch.device) -> int | None:
    """Return a number for this thread's stream. Hashing the stream itself would wait for an NPU's task queue."""
    return device_module(device.type).current_stream(device).stream_id if has_events(device) else None


def record_event(device: torch.device, *, timed: bool = False) -> Any:
    """Return an event whose `query` tells whether the work that this thread has launched so far is done."""
    backend = device_module(device.type)
    event = backend.Event(enable_timing=timed)
    event.record(backend.current_stream(device))
    return event


def synchronize_stream(device: torch.device) -> None:
    """Wait for this thread's stream. This raises the error of any kernel that was still running."""
    if device.type == "cpu":
        return
    if (stream := query_or_none(lambda: device_module(device.type).current_stream(device))) is not None:
        stream.synchronize()


# Failures.


def is_earlier_failure(error: BaseException) -> bool:
    """Return whether the error reports a failure of the device, or of a kernel that was launched before this call.

    It must reach the user: torch_npu raises it only once, and then silently drops every launch.
    """
    return isinstance(error, RuntimeError) and _EARLIER_FAILURE.search(str(error)) is not None


def must_reach_user(error: BaseException) -> bool:
    """Return whether code that has caught this error has to raise it again."""
    return is_earlier_failure(error) or interrupts.is_from_signal_handler(error)


def repeats_failures() -> bool:
    """Return whether this process's accelerator raises a failure again at the user's next call.

    CUDA does. An NPU's task queue raises it only once.
    """
    return _npu() is None and bool(device_module("cuda").is_initialized())


def device_works(device: torch.device) -> bool:
    """Return whether the device gets a new sum right. After a failed kernel, an NPU silently drops every launch."""
    terms = random.Random().sample(range(1, 1 << 20), 4)
    try:
        with no_modes():
            return torch.tensor(terms, dtype=torch.float32, device="cpu").to(device).sum().item() == sum(terms)
    except RuntimeError:
        return False


def query_or_none(query: Callable[[], Any]) -> Any:
    """Return the result of a query, or None if this backend or release cannot answer it."""
    try:
        return query()
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
        if must_reach_user(error):
            raise
        return None
