"""Where a call came from."""

from typing import Literal

import msgspec

Phase = Literal["forward", "backward", "recompute", "optimizer"]


class Origin(msgspec.Struct, frozen=True):
    rank: int = 0
    step: int = 0
    phase: Phase = "forward"
    module: str = ""
    source: str = ""
    # Tells two kinds of process in one run apart, each with ranks of its own.
    role: str = ""


class Device(msgspec.Struct, frozen=True):
    """The device under test, and its numeric settings at the time of the call."""

    type: str = "cpu"
    chip: str = ""
    versions: str = ""
    default_dtype: str = "float32"
    # The declared modes that are on, each with the switch that controls it.
    modes: dict[str, str] = {}


class Rerun(msgspec.Struct, frozen=True):
    """How two further runs of a call, on copies of its inputs, differed from each other."""

    differing: int
    largest_gap: float


Pattern = Literal["all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"]


class Share(msgspec.Struct, frozen=True):
    """One rank's part in a collective."""

    # The same on every member, and for no other collective of the job.
    key: str
    # Their ranks in the job, in the group's order.
    members: tuple[int, ...]
    pattern: Pattern
    reduction: str = ""
    # A place among the members.
    root: int = 0
    # Of each segment, at most `count` elements are taken, at places that follow from `turn`.
    count: int = 0
    turn: int = 0


class Heading(msgspec.Struct, frozen=True):
    """The part of a call's header that can be read without torch."""

    op: str
    origin: Origin
    # Means something to the client alone, which is told it back if the call is wrong.
    signature: int = 0
    share: Share | None = None
