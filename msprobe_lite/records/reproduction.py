"""What a reproducer is made of."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from msprobe_lite.records.call import Call


class Patch(NamedTuple):
    """The values that are known of a blank: `tensor[at] = values`."""

    values: Tensor
    at: tuple[Tensor, ...]


@dataclass(frozen=True)
class Expectation:
    """What must hold of one output."""

    label: str
    # What the device gave. None if that tells nothing of another run.
    recorded: Any
    # By the name of a test in the script: its further arguments.
    tests: dict[str, dict[str, Any]]
    # Where the tested elements lie in the output, if they are not all of it.
    at: tuple[Tensor, ...] = ()
    is_drawn: bool = False


@dataclass(frozen=True)
class Reproduction:
    # Its arguments may hold blanks.
    call: Call
    # By the label of a blank.
    patches: dict[str, Patch] = field(default_factory=dict)
    expectations: tuple[Expectation, ...] = ()
