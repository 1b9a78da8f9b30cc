"""Defines `Rule`, the interface of a comparison rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch

from msprobe_lite.compare.batched_read import BatchedRead
from msprobe_lite.compare.context import CheckContext
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.rules.exports import ExpectedLayout, ExpectedValues
from msprobe_lite.records.result import OutputResult

# Reads the batch, and returns the verdict that `check` would give, or None if there is any doubt.
Deferred = Callable[[], OutputResult | None]

_FAST_PATH_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64, torch.bool}


class Rule(ABC):
    """One way to decide whether an output is correct.

    The full check, the fast path and reproducers all use the first rule in `RULES` that applies to an output.
    That rule replaces all later ones, so the outputs that it takes are no longer held to their error bound.
    A rule needs only `applies` and `check`. It has no fast path until it overrides `quick_check`, and until it
    overrides `export`, a reproducer can only test that the recorded output does not come again.

    Example:
        class ProbabilityRule(Rule):
            name = "probability"

            def applies(self, context, output):
                return context.replay.spec.has(OpFlag.PROBABILITIES)  # a new flag, which `define` would set

            def check(self, context, output):
                if ((output.got >= 0) & (output.got <= 1)).all():
                    return output.verdict(Status.PASS, self.name)
                return output.verdict(Status.ERROR, self.name, "some elements are not between 0 and 1")
    """

    # Shown in the "Rule" column of reports.
    name: ClassVar[str]

    @abstractmethod
    def applies(self, context: CheckContext, output: Output) -> bool:
        """Return whether this rule checks the output, given that no earlier rule in `RULES` does.

        The fast path asks too, so this should not read tensors on the checking device.
        """

    @abstractmethod
    def check(self, context: CheckContext, output: Output) -> OutputResult:
        """Return the verdict on the output. An exception makes this output a SKIP, and the others are still checked."""

    def quick_check(self, context: CheckContext, output: Output, batch: BatchedRead) -> Deferred | None:
        """Start a check that does not wait for the checking device.

        Args:
            context: The call.
            output: The output to check.
            batch: Takes every tensor that the verdict needs. It is read once, after all outputs have been started.

        Returns:
            A function that gives the verdict, or None if the call needs the full check.
        """
        return None

    def export(
        self, context: CheckContext, output: Output, *, allow_warnings: bool
    ) -> ExpectedLayout | ExpectedValues | None:
        """Describe every correct output in a form that a script can test without a reference.

        Args:
            context: The call, replayed on the CPU.
            output: The output to describe.
            allow_warnings: Whether an output that would get a Warning counts as correct.

        Returns:
            The description, or None if the rule cannot be put in this form.
        """
        return None


def suits_fast_path(context: CheckContext, output: Output) -> bool:
    """Return whether plain arithmetic can compare the output: it is real, of a common dtype, and fully specified."""
    replay = context.replay
    is_common = output.got.dtype in _FAST_PATH_DTYPES and output.ignored is None
    return is_common and not replay.value(replay.expected, output.label).is_complex()
