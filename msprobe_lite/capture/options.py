"""Defines what the user has asked to be checked, and at what cost."""

from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property

from msprobe_lite.operators.patterns import any_match, operator_spellings
from msprobe_lite.records.policy import DEFAULT_OVERHEAD, DEFAULT_STEP_BYTES

_ALLOWANCE_SECONDS = 10.0
# The bias tests need some thousands of elements.
_MIN_REPEAT_SLICE_BYTES = 64 << 10


@dataclass(frozen=True)
class CaptureOptions:
    """The options of `attach` that concern capture, and the limits that follow from them."""

    sample_all: bool = False
    steps: Container[int] | None = None
    ranks: Container[int] | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    overhead: float = DEFAULT_OVERHEAD
    step_bytes: int = DEFAULT_STEP_BYTES
    # The fraction of `step_bytes` that may go to signatures which have been checked before.
    repeat_share: float = 0.6
    # Sampling stops after this many calls, for programs in which nothing ends a step.
    max_step_calls: int = 200_000

    def includes(self, op: str) -> bool:
        """Return whether the patterns leave one of our own checks on, such as `Step.values`.

        Calls are filtered by `CallFilter` instead.
        """
        return (not self.include or any_match(operator_spellings(op), self.include)) and not self.excludes(op)

    def excludes(self, op: str) -> bool:
        """Return whether `exclude` names one of our own checks. Use this for those that `include` does not turn off."""
        return any_match(operator_spellings(op), self.exclude)

    @cached_property
    def slice_bytes(self) -> int:
        """The size to which a larger call is sliced, so that a step has room for hundreds of signatures."""
        return self.step_bytes // 512

    @cached_property
    def repeat_slice_bytes(self) -> int:
        """The size to which a call is sliced once its signature has been checked, so that thousands of calls fit."""
        return min(max(self.step_bytes // 8192, _MIN_REPEAT_SLICE_BYTES), self.slice_bytes)

    @cached_property
    def allowance_seconds(self) -> float:
        """The time that checking may take beside `overhead`, early in a run. It shrinks with a lower `overhead`."""
        return _ALLOWANCE_SECONDS * min(self.overhead / DEFAULT_OVERHEAD, 1.0)

    @cached_property
    def call_bytes(self) -> int:
        """The limit for a call that cannot be sliced down to `slice_bytes`."""
        return self.step_bytes // 16

    @cached_property
    def repeat_bytes(self) -> float:
        """The bytes of one step that may go to signatures which have been checked before."""
        return self.repeat_share * self.step_bytes
