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


class Heading(msgspec.Struct, frozen=True):
    """The part of a call's header that can be read without torch."""

    op: str
    origin: Origin
    # Means something to the client alone, which is told it back if the call is wrong.
    signature: int = 0
