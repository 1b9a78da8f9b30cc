"""Which device each worker gets."""

import os
from collections.abc import Sequence

from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.dispatch.pool import RAY, RAY_CPU

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_CORES_PER_WORKER = 4
_MOST_CPU_WORKERS = 4


def worker_devices(asked: Sequence[str], ray: str | None = None) -> list[str]:
    """Every GPU by default. A lone `cpu` stands for as many workers as the cores can feed."""
    if ray:
        if set(asked) - {"cpu"}:
            raise MsprobeError("with --ray, the cluster hands out the GPUs; leave --devices out, or give cpu")
        return [f"{RAY_CPU if asked else RAY}:{ray}"]
    devices = list(asked) or _gpus() or ["cpu"]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if devices == ["cpu"]:
        devices *= max(1, min(cores // _CORES_PER_WORKER, _MOST_CPU_WORKERS))
    # The workers inherit it.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // len(devices))))
    return devices


def _gpus() -> list[str]:
    if not any(map(os.path.exists, _GPU_DRIVERS)):
        return []  # and the seconds that torch takes to load are saved
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    import torch

    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
