"""Holds what the rules share while they check the outputs of one call."""

from functools import cached_property

from msprobe_lite.compare.outputs import Output, outputs_of
from msprobe_lite.compare.policy import tolerance_for
from msprobe_lite.compare.replay.operator import Replay
from msprobe_lite.compare.tolerance.sensitivity import Sensitivities
from msprobe_lite.records.policy import Policy, Tolerance


class CheckContext:
    """A deterministic call under check: its replay, its outputs and the user's policy.

    Args:
        replay: Gives the call, its operator spec and its expected values.
        policy: The user's tolerances and choice of standard.
        declared_writes_only: Leave out arguments that the operator writes without declaring it. Finding those
            waits for the checking device.
    """

    def __init__(self, replay: Replay, policy: Policy, *, declared_writes_only: bool = False) -> None:
        self.replay, self.policy = replay, policy
        self.outputs = list(outputs_of(replay, replay.expected, declared_writes_only=declared_writes_only))

    @cached_property
    def sensitivities(self) -> Sensitivities:
        """The sensitivities of all outputs, which the same perturbed runs measure."""
        return Sensitivities(self.replay, [output.label for output in self.outputs])

    def tolerance_for(self, output: Output) -> Tolerance | None:
        """Return the user's tolerance for a tensor output, if there is one."""
        return tolerance_for(self.policy, self.replay.call.op, output.got)
