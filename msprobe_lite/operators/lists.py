"""Takes a call on lists of tensors apart, into one call for each position."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from msprobe_lite.operators.names import families, family, is_foreach
from msprobe_lite.records.call import Call, Snapshot

_ALSO_POSITIONWISE = families("_fused_adam _fused_adamw _fused_sgd _fused_adagrad")

Relabel = Callable[[str], str]


def positionwise(call: Call) -> Iterator[tuple[Call, Relabel]]:
    """Each part comes with the function that turns its labels into those of the whole call."""
    tensors = call.arguments.get("self")
    lengths = {len(value) for value in (*call.arguments.values(), call.result) if isinstance(value, list) and value}
    splits = is_foreach(call.op) or family(call.op) in _ALSO_POSITIONWISE
    if not (splits and isinstance(tensors, list) and lengths == {len(tensors)}):
        yield call, lambda label: label
        return
    for position in range(len(tensors)):
        yield _part(call, position), _relabel(position)


def _part(call: Call, position: int) -> Call:
    def pick(name: str, value: Any) -> Any:
        if name == "scalars" and isinstance(value, Snapshot):
            return Snapshot(value.tensor()[position : position + 1].clone(), (1,), (1,), storage=-1, device="host")
        return value[position : position + 1] if isinstance(value, list) else value

    suffix = f"[{position}]"
    changed = {
        label.replace(suffix, "[0]"): value
        for label, value in call.changed.items()
        if label.endswith(suffix) or (position == 0 and not label.endswith("]"))
    }
    arguments = {name: pick(name, value) for name, value in call.arguments.items()}
    return replace(call, arguments=arguments, result=pick("", call.result), changed=changed)


def _relabel(position: int) -> Relabel:
    return lambda label: re.sub(r"(?<=\[)0(?=\]$)|(?<=^output )0$", str(position), label)
