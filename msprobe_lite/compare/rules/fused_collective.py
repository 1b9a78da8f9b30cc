"""Checks a fused operator that computes and communicates: each member's slice, given the operands of all members."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from msgspec import structs

from msprobe_lite.bench_functions.parallel.group import MEMBER, OF_MEMBERS
from msprobe_lite.compare.replay.operator import output_label
from msprobe_lite.errors import CannotCheck
from msprobe_lite.operators.collectives import Collective
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import Result, RuleName, Status


def check_fused_members(calls: Sequence[Call], collective: Collective, check: Callable[[Call], Result]) -> list[Result]:
    """Return the verdict on each member. The calls and the verdicts are in the group's order.

    Args:
        calls: Each has one slice.
        collective: From their operator's spec.
        check: Checks a call that needs no other.

    Raises:
        CannotCheck: The calls may not belong together.
    """
    if any(call.op != calls[0].op or len(call.slices) != 1 for call in calls):
        raise CannotCheck("its members disagree on what it does")
    shared = {
        OF_MEMBERS.format(name): [call.slices[0].arguments.get(name) for call in calls] for name in collective.shared
    }
    results = [_as_collective(check(_joined(call, shared | {MEMBER: place}))) for place, call in enumerate(calls)]
    if len(calls) > 1 and any(result.status is Status.ERROR for result in results):
        _require_one_collective(calls, collective, results)
    return results


def _joined(call: Call, added: dict[str, object]) -> Call:
    (own,) = call.slices
    return replace(call, collective=None, arguments={}, slices=(replace(own, arguments=own.arguments | added),))


def _as_collective(result: Result) -> Result:
    outputs = tuple(structs.replace(each, rule=RuleName.COLLECTIVE) for each in result.outputs)
    return structs.replace(result, outputs=outputs)


def _require_one_collective(calls: Sequence[Call], collective: Collective, results: list[Result]) -> None:
    """Raise `CannotCheck` if an error may come from joining different calls.

    The ranks' calls are matched by counting within a step, which fails if the ranks disagree on their steps.
    """
    if collective.receipt is not None:
        verdicts = (verdict for result in results for verdict in result.outputs)
        if any(each.label == output_label(collective.receipt) and each.status is Status.ERROR for each in verdicts):
            raise CannotCheck(
                "the counts that its members received do not fit what they sent: "
                "either those counts are wrong, or the records are of different calls"
            )
    elif len({call.arguments.get("sequence") for call in calls}) > 1 and all(
        each.status is Status.ERROR for each in results
    ):
        raise CannotCheck("its members' records do not fit each other, and may be of different collectives")
