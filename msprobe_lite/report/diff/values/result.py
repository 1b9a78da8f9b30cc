"""Defines what `diff --values` returns."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msprobe_lite.records.metadata import RoleRank
from msprobe_lite.util.text import escape_controls

# The exit statuses.
AGREE, DIFFER, CANNOT_COMPARE = 0, 1, 2

MovedRole = Literal["setting", "batch", "weight", "input", "output", "loss", "gradient", "update"]


class FirstDifference(NamedTuple):
    """Where two runs first differ, or from where on they cannot be compared."""

    step: int
    # None if the shards of all ranks were joined.
    process: RoleRank | None
    role: MovedRole
    # The path of the module to blame. It is empty for the model itself, and None for the code outside all modules.
    module: str | None = None
    # That module's class in the new run. Only module values have it.
    class_name: str = ""
    # The name of the weight, argument, output or setting.
    label: str = ""
    # The relative difference. It is infinite for a NaN, and None for shapes, integers and settings.
    size: float | None = None
    # Whether module values have shown that all before it agrees. The trace tells only where it was first seen.
    is_exact: bool = False


class SettingDifference(NamedTuple):
    """A setting that is not the same in both runs. A value is None if the run does not have it."""

    name: str
    old: str | None
    new: str | None


@dataclass
class ValuesDiff:
    """The result of `diff --values`."""

    exit_status: int
    # The first is the headline.
    lines: list[str]
    # None if the runs agree, or if the reason why they cannot be compared belongs to no step.
    first: FirstDifference | None = None
    settings: list[SettingDifference] = field(default_factory=list)
    # The steps that were compared, and in which the runs agree.
    agreed_steps: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The text for a terminal, with control characters escaped."""
        lines = [self.lines[0], *(f"  {line}" for line in self.lines[1:])]
        if self.settings:
            rows = [("settings that differ", "old", "new")]
            rows += [(f"  {name}", old or "-", new or "-") for name, old, new in self.settings]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
        lines += ["", "notes", *(f"  {note}" for note in dict.fromkeys(self.notes))] if self.notes else []
        return "".join(f"{escape_controls(line)}\n" for line in lines)
