"""What the user has asked to be checked, and at what cost."""

from collections.abc import Container
from dataclasses import dataclass

from msprobe_lite.operators.patterns import any_match, operator_spellings
from msprobe_lite.records.policy import DEFAULT_OVERHEAD, DEFAULT_STEP_BYTES


@dataclass(frozen=True)
class Selection:
    everything: bool = False
    steps: Container[int] | None = None
    ranks: Container[int] | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    overhead: float = DEFAULT_OVERHEAD
    step_bytes: int = DEFAULT_STEP_BYTES

    def admits(self, op: str) -> bool:
        """For a check of our own, such as `Step.values`. `CallFilter` decides on calls."""
        return (not self.include or any_match(operator_spellings(op), self.include)) and not self.excludes(op)

    def excludes(self, op: str) -> bool:
        """For a check of our own that `include` does not turn off."""
        return any_match(operator_spellings(op), self.exclude)

    @property
    def piece_bytes(self) -> int:
        """A larger call is cut down to this, so that a step has room for some hundreds of signatures."""
        return self.step_bytes // 512

    @property
    def call_bytes(self) -> int:
        """The most that a call may take if it cannot be cut down so far."""
        return self.step_bytes // 16
