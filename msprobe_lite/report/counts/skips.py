"""Decides which skipped calls are gaps, and which are made up for by a checked call of the same signature."""

from msgspec.structs import replace

from msprobe_lite.errors import SkipCause
from msprobe_lite.records.findings import UncheckedCalls
from msprobe_lite.records.result import Result, RuleName, Status

# A checked call of the same signature makes up for these. The other causes depend on the call's own arguments.
_REPLACEABLE_CAUSES = (SkipCause.OTHER, SkipCause.TOO_LARGE, SkipCause.NOT_SAMPLED_BY_ALL)

# A client, an operator, that client's number for a signature, and the phase.
_Signature = tuple[str, str, int, str]


class SkipCounts:
    """Counts the skipped calls by signature and cause, and remembers which signatures were checked."""

    def __init__(self) -> None:
        self._checked: set[_Signature] = set()
        # By signature, cause, and whether the gap is accepted.
        self._skipped: dict[tuple[_Signature, SkipCause, bool], UncheckedCalls] = {}
        self._clients_with_checked_collectives: set[str] = set()

    def add(self, client: str, operator: str, result: Result) -> None:
        """Count a call, whatever its status."""
        signature, cause = (client, operator, result.signature, result.origin.phase), result.skip_cause
        if result.status is not Status.SKIP:
            self._checked.add(signature)
            if result.outputs and result.outputs[0].rule == RuleName.COLLECTIVE:
                self._clients_with_checked_collectives.add(client)
        # A call with a verdict has a cause too if one of its outputs or slices has no verdict.
        if cause is not SkipCause.NO_VALUES and (result.status is Status.SKIP or cause is not SkipCause.OTHER):
            accepted = result.accepted or cause is SkipCause.EXCLUDED
            row = self._skipped.get(key := (signature, cause, accepted))
            row = row or UncheckedCalls(operator, cause, 0, result.origin.module, result.message, accepted)
            self._skipped[key] = replace(row, calls=row.calls + 1)

    def unchecked_calls(self) -> tuple[UncheckedCalls, ...]:
        """Return the skipped calls that are gaps, grouped by operator and cause."""
        groups: dict[tuple[str, SkipCause, bool], UncheckedCalls] = {}
        for (signature, cause, accepted), row in self._skipped.items():
            if self._is_gap(signature, cause):
                group = groups.get(key := (row.operator, cause, accepted))
                groups[key] = replace(group, calls=group.calls + row.calls) if group else row
        return tuple(groups.values())

    def _is_gap(self, signature: _Signature, cause: SkipCause) -> bool:
        # Each rank chooses its own steps, so a collective that only some ranks sampled is like any unsampled call.
        if cause is SkipCause.NOT_SAMPLED_BY_ALL and signature[0] in self._clients_with_checked_collectives:
            return False
        return cause not in _REPLACEABLE_CAUSES or signature not in self._checked
