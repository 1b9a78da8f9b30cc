"""Tells the rank of this process, and whether its calls are checked at all."""

import multiprocessing
import os
from collections.abc import Container

import torch.distributed as distributed
from torch.utils.data import get_worker_info

_IMPORTING_PID = os.getpid()


def is_distributed() -> bool:
    """Return whether this process has joined a process group."""
    return distributed.is_available() and distributed.is_initialized()


def current_rank() -> int:
    """Return the rank of this process. It is not cached, because a process may attach before it joins its group."""
    if is_distributed():
        return distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def world_size() -> int:
    """Return the size of the default process group, or 1 without one."""
    return distributed.get_world_size() if is_distributed() else 1


def is_worker_process() -> bool:
    """Return whether this is a DataLoader worker, or a spawned process that is still importing its parent's script."""
    return get_worker_info() is not None or getattr(multiprocessing.current_process(), "_inheriting", False)


def is_child_process() -> bool:
    """Return whether this process was forked, or started by multiprocessing. Only such a process can be a worker."""
    return multiprocessing.parent_process() is not None or is_worker_process() or os.getpid() != _IMPORTING_PID


def is_rank_selected(ranks: Container[int] | None) -> bool:
    """Return whether `ranks` has the rank of this process. None selects every rank."""
    return ranks is None or current_rank() in ranks


def is_process_checked(ranks: Container[int] | None) -> bool:
    """Return whether this process has a selected rank and is not a worker process."""
    return is_rank_selected(ranks) and not is_worker_process()
