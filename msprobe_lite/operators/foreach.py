"""Splits a call on lists of tensors into one call for each position."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.records.call import Call, TensorSnapshot

Relabel = Callable[[str], str]


def split_foreach(call: Call) -> Iterator[tuple[Call, Relabel]]:
    """Yield the call for each position, with the function that turns its labels into those of the whole call.

    A call that cannot be split is yielded as it is.
    """
    tensors = call.arguments.get("self")
    lengths = {len(value) for value in (*call.arguments.values(), call.result) if isinstance(value, list) and value}
    splits = lookup(call.op).has(OpFlag.SPLITS_BY_POSITION)
    if not (splits and isinstance(tensors, list) and lengths == {len(tensors)}):
        yield call, lambda label: label
        return
    for position in range(len(tensors)):
        yield _call_at(call, position), _relabel(position)


def _call_at(call: Call, position: int) -> Call:
    def select(name: str, value: Any) -> Any:
        if name == "scalars" and isinstance(value, TensorSnapshot):
            return TensorSnapshot(
                value.tensor()[position : position + 1].clone(), (1,), (1,), storage=-1, device="host"
            )
        return value[position : position + 1] if isinstance(value, list) else value

    suffix = f"[{position}]"
    mutated = {
        label.replace(suffix, "[0]"): value
        for label, value in call.mutated.items()
        if label.endswith(suffix) or (position == 0 and not label.endswith("]"))
    }
    arguments = {name: select(name, value) for name, value in call.arguments.items()}
    return replace(call, arguments=arguments, result=select("", call.result), mutated=mutated)


def _relabel(position: int) -> Relabel:
    return lambda label: re.sub(r"(?<=\[)0(?=\]$)|(?<=^output )0$", str(position), label)
