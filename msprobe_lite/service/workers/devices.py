"""Chooses how many workers there are, and the device of each."""

import os
import subprocess
import sys
from collections.abc import Sequence

from msprobe_lite.dispatch.pool import RAY, RAY_CPU
from msprobe_lite.errors import MsprobeError
from msprobe_lite.util.memory import total_memory

_GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_CORES_PER_CPU_WORKER = 4
_MAX_CPU_WORKERS = 4
# Beside GPUs: the limit on CPU workers, which is more than one server process can keep busy, the cores that are left
# to that process, and the share of the host's memory for each.
_MAX_SMALL_CALL_WORKERS, _SERVER_CORES, _BYTES_PER_SMALL_CALL_WORKER = 12, 3, 4 << 30


def worker_devices(requested: Sequence[str], ray: str | None = None, *, needs_gpu_peer: bool = False) -> list[str]:
    """Return the devices for a `WorkerPool`, from `--devices` and `--ray`.

    The default is every GPU and `cpu`, or with `needs_gpu_peer` only the GPUs if there are any. A single `cpu` stands
    for one worker for every few cores, and beside GPUs for one on each free core. It also sets `OMP_NUM_THREADS`, if
    that is unset, so that the workers divide the cores between them.
    """
    if ray:
        if set(requested) - {"cpu"}:
            raise MsprobeError("with --ray, the cluster hands out the GPUs; leave --devices out, or give cpu")
        return [f"{RAY_CPU if requested else RAY}:{ray}"]
    devices = list(requested) or _local_gpus()
    if not devices or not (requested or needs_gpu_peer):
        devices.append("cpu")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if devices == ["cpu"]:
        devices *= max(1, min(cores // _CORES_PER_CPU_WORKER, _MAX_CPU_WORKERS))
    elif devices.count("cpu") == 1:
        gpus = [name for name in devices if name != "cpu"]
        limits = (cores - _SERVER_CORES - len(gpus), total_memory() // _BYTES_PER_SMALL_CALL_WORKER)
        devices = gpus + ["cpu"] * max(min(*limits, _MAX_SMALL_CALL_WORKERS), 1)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // len(devices))))
    return devices


def _local_gpus() -> list[str]:
    if not any(map(os.path.exists, _GPU_DRIVER_FILES)):
        return []  # without loading torch, which takes seconds
    # In a process of its own, because the server's main process does not load torch.
    command = [sys.executable, "-c", "import torch; print(); print(torch.cuda.device_count())"]
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "PYTHONSAFEPATH": "1"}
    counted = subprocess.run(command, env=environment, capture_output=True, text=True)
    if counted.returncode:
        reason = counted.stderr.strip().rpartition("\n")[2]
        raise MsprobeError(f"cannot count the GPUs ({reason}); name them with --devices")
    return [f"cuda:{index}" for index in range(int(counted.stdout.split()[-1]))]
