"""One case for each signature of a recorded run."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from msprobe_lite.operators.patterns import any_match, operator_spellings
from msprobe_lite.operators.schemas import call_by_name
from msprobe_lite.records.call import Call, Snapshot, Whole
from msprobe_lite.sweep import fills
from msprobe_lite.sweep.cases import Case, Operand, in_dtypes
from msprobe_lite.sweep.grid import Grid
from msprobe_lite.sweep.names import computing_operator


def cases_of_calls(calls: Iterable[Call], patterns: Sequence[str], grid: Grid) -> Iterator[Case]:
    """Gradients are operators of their own here, so no case has a backward pass."""
    seen = set()
    for call in calls:
        if call.share or call.verdict or call.unrecorded:
            continue
        if patterns and not any_match(operator_spellings(call.op), patterns):
            continue
        case = _case_of(call)
        key = call.op, repr(case.with_operands(lambda _, each: (each.shape, each.dtype, each.strides)).kwargs)
        if key not in seen:
            seen.add(key)
            yield from [in_dtypes(case, dtypes) for dtypes in grid.dtypes] or [case]


def _case_of(call: Call) -> Case:
    piece = call.pieces[0] if call.pieces else None
    arguments, wholes = (piece.arguments, piece.wholes) if piece else (call.arguments, {})
    kwargs = {name: _value(call, value, name, wholes) for name, value in arguments.items()}
    name = call.op.removeprefix("aten.").rpartition(".")[0]
    return Case(name, lambda **named: call_by_name(computing_operator(call.op), named), (), kwargs, "recorded")


def _value(call: Call, value: Any, label: str, wholes: dict[str, Whole]) -> Any:
    if isinstance(value, list | tuple):
        return [_value(call, item, f"{label}[{position}]", wholes) for position, item in enumerate(value)]
    if not isinstance(value, Snapshot):
        return value
    on_host = value.device == "cpu" != call.device.type
    operand = Operand(value.shape, value.dtype, fills.repeating(value.values), on_host=on_host)
    if label in wholes and wholes[label].shape != value.shape and wholes[label].shape:
        return replace(operand, shape=wholes[label].shape)
    return replace(operand, strides=value.strides, offset=value.offset % 256)
