"""Implements mindstudio-probe's `seed_all`, which sglang imports together with the debugger."""

import contextlib
import importlib
import os
import random

import torch

from msprobe_lite.errors import MsprobeError

# These make CANN's collectives and matmuls, and cuBLAS, repeat their results.
_DETERMINISM_VARIABLES = {
    "HCCL_DETERMINISTIC": "True",
    "LCCL_DETERMINISTIC": "1",
    "CLOSE_MATMUL_K_SHIFT": "1",
    "ATB_LLM_LCOC_ENABLE": "0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
}


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False) -> None:
    """Seed the generators of Python, NumPy and torch. The check does not need this, and never calls it.

    Args:
        seed: The seed.
        mode: Whether torch and the device's libraries must use deterministic kernels.
        rm_dropout: Must be False.

    Raises:
        MsprobeError: `rm_dropout` is set.
    """
    if rm_dropout:
        raise MsprobeError("rm_dropout is not supported; leave it out, since dropout is checked as it is")
    random.seed(seed)
    os.environ["PYTHONHASHSEED"] = str(seed)
    with contextlib.suppress(ImportError):
        importlib.import_module("numpy").random.seed(seed)
    torch.manual_seed(seed)
    torch.use_deterministic_algorithms(mode)
    if mode:
        os.environ.update(_DETERMINISM_VARIABLES)
