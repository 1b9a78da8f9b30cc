"""Chooses the device under test, describes it, and tests that it still works."""

import importlib.metadata
import importlib.util
import os
import platform
import re
from pathlib import Path

import torch

from msprobe_lite._version import __version__
from msprobe_lite.capture import devices
from msprobe_lite.util.text import first_line

_PACKAGES = ("triton", "triton-ascend", "vllm", "vllm-ascend", "sglang", "sgl-kernel-npu", "mindspeed", "torchvision")
# The only variables that are reported. They are switches that change what kernels compute, or when they fail.
_VARIABLES = (
    "ASCEND_LAUNCH_BLOCKING",
    "INF_NAN_MODE_ENABLE",
    "INF_NAN_MODE_FORCE_DISABLE",
    "NVIDIA_TF32_OVERRIDE",
    "TASK_QUEUE_ENABLE",
    "TORCH_NPU_USE_COMPATIBLE_IMPL",
)
_NPU_DRIVER_VERSION = Path("/usr/local/Ascend/driver/version.info")


class DeviceFailure(BaseException):
    """The device no longer computes. It is no `Exception`, because those are results of a case."""


def choose_device(name: str | None) -> torch.device:
    """Open the named device, or else the NPU, the GPU or the CPU, whichever comes first.

    An NPU that is installed and does not work is an error, since a clean result on the CPU would hide that.
    """
    has_npu = "npu" in vars(torch) or importlib.util.find_spec("torch_npu") is not None
    default = "npu" if has_npu else "cuda" if torch.cuda.is_available() else "cpu"
    return devices.open_device(name or default, "name another with --device, or give --simulate")


def require_working(device: torch.device, error: Exception | None = None) -> None:
    """Raise `DeviceFailure` if the device has failed. `error` is what the last case raised."""
    if not devices.device_works(device):
        raise DeviceFailure(first_line(error) if error else "it gets a plain sum wrong")


def describe_environment(device: torch.device) -> dict[str, str]:
    """Return the versions, the chip and the switches that a bug report needs."""
    info = devices.describe(device)
    found = {
        "device": str(device),
        "chip": info.chip,
        "msprobe_lite": __version__,
        "python": platform.python_version(),
        "system": " ".join((platform.system(), platform.machine(), *platform.libc_ver())),
        "torch": torch.__version__,
        "torch_npu": _installed_version("torch_npu"),
        **(_npu_versions() if device.type == "npu" else {}),
        "CUDA": torch.version.cuda if device.type == "cuda" else "",
        **{package: _installed_version(package) for package in _PACKAGES},
        "modes": "; ".join(info.modes.values()),
        **{name: os.environ.get(name) for name in _VARIABLES},
    }
    return {name: str(value) for name, value in found.items() if value}


def _installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _npu_versions() -> dict[str, str]:
    toolkit = devices.query_or_none(lambda: vars(torch)["npu"].utils.get_cann_version())
    try:
        driver = re.search(r"^Version=(\S+)", _NPU_DRIVER_VERSION.read_text(errors="replace"), re.MULTILINE)
    except OSError:
        driver = None
    return {"CANN": toolkit or "", "driver": driver[1] if driver else ""}
