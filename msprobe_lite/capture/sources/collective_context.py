"""Finds a collective's group and reduction, and whether its caller waits for it.

The dispatcher passes these as opaque objects, and an older torch cannot open them: the group on 2.1, and the
reduction before 2.10. They are then read from the frame of the `torch.distributed` function that made the call.
"""

from dataclasses import dataclass
from itertools import dropwhile
from types import FrameType
from typing import Any

import torch
import torch.distributed as distributed

from msprobe_lite.capture.context.frames import frames
from msprobe_lite.capture.torch_compat.state import current_autograd_node, in_backward
from msprobe_lite.errors import NotCapturable
from msprobe_lite.operators.collectives import UNKNOWN_REDUCTION

_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
_C10D_MODULE = "torch.distributed.distributed_c10d"
_DDP_MODULES = ("torch.nn.parallel.distributed", "torch.distributed.utils")
_ENGINE_MODULES = ("torch.autograd", "torch.autograd.graph")
# The modules whose frames lie between an operator's caller and a mode's `__torch_dispatch__`.
_WRAPPER_MODULES = ("msprobe_lite.", "torch._compile", "torch._dynamo.eval_frame", "torch._ops")


@dataclass(frozen=True)
class CollectiveContext:
    """The group and the reduction of one collective, and how its caller waits for it."""

    # None if only the members are known.
    group: Any
    name: str
    members: tuple[int, ...]
    reduction: str
    # Whether the caller waits for the collective as soon as it has started it.
    is_blocking: bool = False
    # Whether DistributedDataParallel made the call. It waits before it uses the output, and before it returns.
    is_from_ddp: bool = False


def context_of(arguments: dict[str, Any]) -> CollectiveContext:
    """Return the context of a collective. Call this from inside its dispatch, because it reads the callers' frames.

    Raises:
        NotCapturable: The members of its group cannot be found.
    """
    if "process_group" not in arguments:
        return _functional_context(arguments)
    boxed, reduce_op = arguments["process_group"], arguments.get("reduce_op")
    caller = _c10d_locals()
    is_from_ddp = caller is None and _is_called_by_ddp()
    # Inside a coalescing block, even a blocking call starts only at the block's end.
    is_async = (caller or {}).get("async_op", arguments.get("async_op", True)) or world().pg_coalesce_state
    if reduce_op is None:
        reduction = ""
    elif hasattr(reduce_op, "op"):
        reduction = _REDUCTIONS[reduce_op.op()]
    else:
        options = (value for value in (caller or {}).values() if type(value).__name__.endswith("Options"))
        named = (_REDUCTIONS[int(value.reduceOp.op)] for value in options if hasattr(value, "reduceOp"))
        reduction = next(named, "sum" if is_from_ddp else UNKNOWN_REDUCTION)
    if hasattr(distributed.ProcessGroup, "unbox"):
        unboxed = distributed.ProcessGroup.unbox(boxed)
        return CollectiveContext(unboxed, unboxed.group_name, members_of(unboxed), reduction, not is_async, is_from_ddp)
    if caller is None:
        return CollectiveContext(None, "", _members_of_every_group(), reduction, is_from_ddp=is_from_ddp)
    group: Any = caller["group"] or distributed.group.WORLD
    members = members_of(group)
    return CollectiveContext(group, f"{world().pg_names[group]} from {members[0]}", members, reduction, not is_async)


def _functional_context(arguments: dict[str, Any]) -> CollectiveContext:
    reduction = arguments.get("reduce_op", arguments.get("reduceOp", "")).lower()
    if "group_name" in arguments:
        named = arguments["group_name"]
        group = distributed.distributed_c10d._resolve_process_group(named) if isinstance(named, str) else named  # type: ignore[attr-defined,arg-type,unused-ignore]
        return CollectiveContext(group, group.group_name, members_of(group), reduction)
    # Before torch 2.3 a call lists the ranks of several groups of one size.
    ranks, size = arguments["ranks"], arguments["group_size"]
    start = ranks.index(distributed.get_rank()) // size * size
    members = tuple(sorted(ranks[start : start + size]))
    return CollectiveContext(None, f"{arguments['tag']} {members}", members, reduction)


def world() -> Any:
    """Return torch's registry of process groups."""
    return distributed.distributed_c10d._world


def members_of(group: Any) -> tuple[int, ...]:
    """Return the ranks in the job of a group's members, or raise NotCapturable."""
    if group not in world().pg_group_ranks:
        raise NotCapturable("its process group was not made by torch.distributed, so its members are unknown")
    return tuple(distributed.get_process_group_ranks(group))


def _members_of_every_group() -> tuple[int, ...]:
    """Return the members of a group that cannot be identified. That works only if all groups have the same ones."""
    candidates = {members_of(group) for group in world().pg_group_ranks}
    if len(candidates) != 1:
        raise NotCapturable(f"torch {torch.__version__} does not tell which process group it uses; torch 2.3 does")
    return candidates.pop()


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _c10d_locals() -> dict[str, Any] | None:
    """Return the local variables of the `torch.distributed` function that made the call, if one did."""
    callers = (frame for frame in frames() if _module_of(frame) == _C10D_MODULE)
    return next((frame.f_locals for frame in callers if "group" in frame.f_code.co_varnames), None)


def _is_called_by_ddp() -> bool:
    """Return whether DistributedDataParallel made the call.

    It calls from C++: in its constructor or forward pass, after a gradient is accumulated, or as backward ends.
    """

    def is_dispatch(frame: FrameType) -> bool:
        return frame.f_code.co_name == "__torch_dispatch__" or _module_of(frame).startswith(_WRAPPER_MODULES)

    caller = next(map(_module_of, dropwhile(is_dispatch, frames())), None)
    if caller in _DDP_MODULES:
        return True
    if not in_backward() or caller not in (None, *_ENGINE_MODULES):
        return False
    node = current_autograd_node()
    return node is None or node.name().endswith("AccumulateGrad")
