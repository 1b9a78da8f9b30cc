"""Keeps our threads and processes off the single core that the training thread may be pinned to.

With `CPU_AFFINITY_CONF`, torch_npu pins the main thread, and whatever that thread starts later inherits the pin.
"""

import contextlib
import os
import sys

_allowed: set[int] = set()


def remember_allowed_cpus() -> None:
    """Record the cores that the process may use. Call it when a session starts, so that the user's limit is kept."""
    global _allowed
    if sys.platform != "linux":
        return
    cpus = os.sched_getaffinity(0)
    if os.environ.get("CPU_AFFINITY_CONF", "0") not in ("", "0"):
        # This thread may be pinned already. The other threads show which cores the process has.
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                cpus |= os.sched_getaffinity(int(thread))
    _allowed = cpus


def widen_affinity(pid: int = 0) -> None:
    """Let the calling thread, or a process that has just started, use the cores that the session started with."""
    if _allowed:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.sched_setaffinity(pid, _allowed | os.sched_getaffinity(pid))
