"""The rank of this process."""

import os

import torch.distributed as distributed


def has_peers() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def current_rank() -> int:
    """Asked anew each time, because a process may attach before it joins its group."""
    if has_peers():
        return distributed.get_rank()
    named = os.environ.get("RANK", "")
    return int(named) if named.isdecimal() else 0


def world_size() -> int:
    return distributed.get_world_size() if has_peers() else 1
