"""Defines the facts that accompany a call's tensors: where it ran, on which device, and in which collective."""

from typing import Literal

import msgspec

Phase = Literal["forward", "backward", "recompute", "optimizer"]
# Identifies a process within a run. The role may be empty.
RoleRank = tuple[str, int]
# Keys of `DeviceInfo.modes`: the device may round the fp32 operands of these operators.
REDUCED_PRODUCTS, REDUCED_CONVOLUTIONS = "reduced products", "reduced convolutions"


class Origin(msgspec.Struct, frozen=True):
    """The place in the job where a call was made."""

    rank: int = 0
    step: int = 0
    phase: Phase = "forward"
    module: str = ""
    # The user's file and line, as in `train.py:9`.
    source: str = ""
    # Distinguishes two kinds of process in one run, each with its own ranks.
    role: str = ""
    # The `op` of the wrapper or the graph replay that made the call, if any.
    within: str = ""

    @property
    def role_rank(self) -> RoleRank:
        """The process that made the call."""
        return self.role, self.rank


class DeviceInfo(msgspec.Struct, frozen=True):
    """The device under test, and its numeric settings at the time of the call."""

    type: str = "cpu"
    chip: str = ""
    versions: str = ""
    default_dtype: str = "float32"
    # The numeric modes that are on, each with the switch that controls it.
    modes: dict[str, str] = {}


class RerunResult(msgspec.Struct, frozen=True):
    """The difference between two reruns of a call on copies of its inputs."""

    # The number of elements that differ.
    differing: int
    max_difference: float = msgspec.field(name="largest_gap")


CollectivePattern = Literal["all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"]


class CollectivePart(msgspec.Struct, frozen=True):
    """One rank's part in a collective."""

    # The same on every member, and different for every other collective of the job.
    key: str
    # The members' ranks in the job, in the group's order.
    members: tuple[int, ...]
    pattern: CollectivePattern
    reduction: str = ""
    # An index into `members`.
    root: int = 0
    # At most `count` elements of each segment are sampled, at positions that are derived from `seed`.
    count: int = 0
    seed: int = msgspec.field(default=0, name="turn")


class RoutingHeader(msgspec.Struct, frozen=True):
    """The part of a call's header that the server reads, without torch, to route the call."""

    op: str
    origin: Origin
    # The client's number for the call's signature. The server sends it back if the call is wrong.
    signature: int = 0
    collective: CollectivePart | None = msgspec.field(default=None, name="share")
