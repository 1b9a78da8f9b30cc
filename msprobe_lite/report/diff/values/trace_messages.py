"""Describes in words and as data what the comparison of two traces has found."""

import math

from msprobe_lite.records.trace import ALL_VECTORS, VECTORS, Reading, Series
from msprobe_lite.report.diff.values.messages import percent, short_list
from msprobe_lite.report.diff.values.pairing import Pairing
from msprobe_lite.report.diff.values.readings import INPUT_ROLES, has_squares
from msprobe_lite.report.diff.values.result import CANNOT_COMPARE, DIFFER, FirstDifference, MovedRole, ValuesDiff
from msprobe_lite.report.diff.values.trace_search import Cause, TraceDifference

# By cause: why the runs cannot be compared from there on, and what to do about it.
_LIMITS = {
    Cause.DRIFT: (
        "the runs have drifted apart",
        "training can enlarge rounding error that much, but it could hide a fault; compare in fp32",
    ),
    Cause.NOT_REPEATABLE: (
        "a run differs as much from its own repeat",
        "seed it, and turn on deterministic algorithms",
    ),
    Cause.FED_BACK: (
        "the runs give the model different tokens",
        "rounding may have changed a choice between two tokens; feed both runs the same ones",
    ),
    Cause.SKIPPED_UPDATE: (
        "only one run's loss scaler skips an update",
        "the runs then train on different batches; start both with a lower loss scale",
    ),
    Cause.BATCH_NOT_JOINED: (
        "the shards of the batch do not add up",
        "give both runs the same global batch, and pad all its shards to one length",
    ),
}
_ADVICE = {
    "batch": "give both runs the same data in the same order",
    "learning rate": "give both runs the same schedule",
    "weight": "give both runs the same checkpoint, and check how it is loaded",
    "update": "the steps before agree, so look at the optimizer, its groups and its weight decay",
}


def trace_diff(difference: TraceDifference, others: list[Series], pairing: Pairing, has_values: bool) -> ValuesDiff:
    """Return the result for a difference. `others` differ in the same step, and `has_values` is true of that step."""
    step, series, first = difference.step, difference.series, first_difference(difference, pairing)
    when = f"step {step}, {pairing.where}"
    if difference.cause is not Cause.RISE:
        why, advice = _LIMITS[difference.cause]
        found = [] if difference.cause is Cause.SKIPPED_UPDATE else [f"{subject(series)}: {evidence(difference)}"]
        return ValuesDiff(CANNOT_COMPARE, [f"could not compare: {why}: from {when}", *found, advice], first)
    lines = [f"the runs first differ in {subject(series)}: {when}", evidence(difference)]
    if modules := dict.fromkeys(each.module for each in others if each.module not in ("", series.module)):
        lines.append(f"so do those of {short_list(modules)}")
    if series.role == "gradient" and len(modules) > 2:
        lines.append("look at the backward pass, and at what scales, averages or clips gradients")
    if advice := _ADVICE.get(series.role if first.role == "setting" else first.role, ""):
        lines.append(advice)
    elif not (has_values or pairing.is_joined):
        steps = f"0,{step}" if step else "0"
        lines.append(f"to name the module, run both again with --steps {steps}")
    return ValuesDiff(DIFFER, lines, first)


def first_difference(difference: TraceDifference, pairing: Pairing) -> FirstDifference:
    """Return the difference as data."""
    role, module, label = difference.series
    roles: dict[str, MovedRole] = {"input": "batch", "learning rate": "setting", "loss scale": "update"}
    moved: MovedRole = "update" if role == "weight" and difference.is_trained else roles.get(role, role)  # type: ignore[arg-type]
    has_module = role in ("weight", "gradient", "output") and label != ALL_VECTORS
    is_integer = moved == "batch" and not has_squares(difference.series, difference.old)
    label = role if role in ("learning rate", "loss scale") else label if moved == "batch" else ""
    size = None if is_integer else difference.error
    return FirstDifference(difference.step, pairing.process, moved, module if has_module else None, "", label, size)


def subject(series: Series) -> str:
    """Return a phrase such as "the gradients of layers.3"."""
    role, module, label = series
    if role in INPUT_ROLES:
        return f"the batch{f' of {module}' if module else ''}{f' (`{label}`)' if label else ''}"
    if role == "output":
        return f"the output of {'a graph' if label else module or 'the model'}"
    if role in ("weight", "gradient"):
        if label == ALL_VECTORS:
            return "the gradients of the biases and norms"
        return f"the {role}s of {module or 'the model'}{' (biases and norms)' if label == VECTORS else ''}"
    return f"the {role}{f' of optimizer {label}' if label else ''}"


def evidence(difference: TraceDifference) -> str:
    """Say what each run has, and how far apart that is."""
    series, old, new, error = difference.series, difference.old, difference.new, difference.error
    if series.role in INPUT_ROLES and old.size != new.size:
        return f"it has {old.size:,} elements in the old run and {new.size:,} in the new"
    values = f"{_value(series, old)} in the old run and {_value(series, new)} in the new"
    if series.role == "learning rate":
        return f"it is {values}"
    if series.role in INPUT_ROLES:
        return f"it sums to {values}"
    values = f"the norm is {values}" if has_squares(series, old) else f"it is {values}"
    if error == math.inf:
        return values
    size = f"the elements differ by about {percent(error)}" if series.role == "output" else f"that is {percent(error)}"
    explained = f", and rounding explains at most {percent(difference.tolerance)}" * (error > difference.tolerance)
    return f"{values}; {size}{explained}"


def _value(series: Series, reading: Reading) -> str:
    first, last = reading.numbers[0], reading.numbers[-1]
    if series.role == "learning rate":
        return f"{first:.6g}" if first == last else f"from {first:.6g} to {last:.6g}"
    if series.role in INPUT_ROLES:
        return f"{last:.6g}" if has_squares(series, reading) else f"{last:,.0f}"
    return f"{math.sqrt(abs(first)) if has_squares(series, reading) else first:.6g}"
