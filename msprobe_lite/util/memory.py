"""Measures and limits host memory, and recognises out-of-memory errors. It does not import torch."""

import contextlib
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
# The files that hold the limit and the usage, in cgroup v2 and in v1.
_CGROUP_FILES = (("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"))
# For most failed allocations torch raises a plain RuntimeError, so its text is the only sign.
_ALLOCATOR_MESSAGES = ("out of memory", "can't allocate memory", "bad_alloc")


class OutOfMemory(BaseException):
    """Raised when a check cannot allocate memory.

    It is not an `Exception`, so handlers for a kernel that rejects its arguments do not catch it. If they did, a term
    of the error bound would be left out silently, and a correct result could be called wrong.
    """


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error is a failed allocation, on the host or on a device."""
    return isinstance(error, MemoryError | OutOfMemory) or any(text in str(error) for text in _ALLOCATOR_MESSAGES)


def total_memory(cgroup_root: Path = CGROUP_ROOT) -> int:
    """Return the bytes of memory that this host has, or its container's limit if that is lower."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_limits(cgroup_root))])


def available_memory(cgroup_root: Path = CGROUP_ROOT) -> int:
    """Return the bytes of memory that are free now, both on this host and in its container."""
    free = (max(limit - used, 0) for limit, used in _cgroup_limits(cgroup_root))
    return min([psutil.virtual_memory().available, *free])


def cap_memory(nbytes: int) -> None:
    """Make an allocation fail if it would grow this process by more than `nbytes` from now. Linux only."""
    if sys.platform == "linux":
        # Not RLIMIT_AS, because CUDA reserves terabytes of address space.
        limits = resource.getrlimit(resource.RLIMIT_DATA)
        cap = min([psutil.Process().memory_info().data + nbytes, *(limit for limit in limits if limit >= 0)])
        resource.setrlimit(resource.RLIMIT_DATA, (cap, limits[1]))


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yield the limit and the usage in bytes. Without a limit, the file is missing or holds "max"."""
    for limit_file, usage_file in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):
            yield int((root / limit_file).read_text()), int((root / usage_file).read_text())
