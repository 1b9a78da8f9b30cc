"""The device that a command runs operators on."""

import contextlib
import importlib

import torch

from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.util.text import halfwidth


def open_device(name: str, advice: str = "name another") -> torch.device:
    name = halfwidth(name).strip()
    if name.startswith("npu") and "npu" not in vars(torch):
        with contextlib.suppress(ImportError):
            importlib.import_module("torch_npu")  # an old torch does not load it by itself
    try:
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = "torch_npu is not installed" if "Expected one of" in str(error) and name.startswith("npu") else error
        reason = str(cause).partition("\n")[0][:120]
        raise MsprobeError(f"cannot use the device {name} ({reason}); {advice}") from None
    if device.type == "meta":
        raise MsprobeError("the device meta computes nothing; name another")
    return device
