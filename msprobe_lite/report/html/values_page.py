"""Compares two runs as `diff --values` does, and writes the page that shows both."""

import math
import shlex
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from msprobe_lite.records.metadata import RoleRank
from msprobe_lite.records.trace import CurvePoint, Trace
from msprobe_lite.report.diff.values import readings
from msprobe_lite.report.diff.values.compare import compare_run_values
from msprobe_lite.report.diff.values.pairing import Pairing, joined_trace
from msprobe_lite.report.diff.values.process_comparison import ProcessComparison
from msprobe_lite.report.diff.values.result import AGREE, CANNOT_COMPARE, DIFFER, ValuesDiff
from msprobe_lite.report.diff.values.run_values import RunValues
from msprobe_lite.report.diff.values.tensor_gaps import TensorGap, tensor_gaps
from msprobe_lite.report.html.saved import PageOverview, save_page
from msprobe_lite.report.html.shell import number
from msprobe_lite.report.store.paths import timestamp_of
from msprobe_lite.report.store.reader import open_run

_OUTCOMES = {AGREE: "clean", DIFFER: "wrong", CANNOT_COMPARE: "incomplete"}
_GAP_ROLES = ("loss", "output", "gradient", "weight")
# A longer run is divided into this many parts. Of each, the page has the step in which the runs are furthest apart.
_MAX_STEPS = 1000
# It also has this many steps on each side of the first difference.
_STEPS_AROUND = 50


def compare_and_save(old_store: Path, new_store: Path, out: Path | None = None) -> tuple[ValuesDiff, str]:
    """Return the comparison of two runs, and a line that says where its page is: at `out`, or beside the new run."""
    with open_run(old_store) as old, open_run(new_store) as new:
        diff, data = compare_for_page(RunValues.from_store(old), RunValues.from_store(new))
    stores = [path.absolute() for path in (old_store, new_store)]
    names = [run.name or f"{path.parent.name}/{run.timestamp}" for run, path in zip((old, new), stores, strict=True)]
    data["runs"] = [{"name": name, "store": str(path)} for name, path in zip(names, stores, strict=True)]
    data["diagnose"] = shlex.join(["msprobe-lite", "diagnose", "--against", str(stores[0]), "--", "python", "train.py"])
    overview = PageOverview("diff", _OUTCOMES[diff.exit_status], diff.lines[0], " \N{RIGHTWARDS ARROW} ".join(names))
    path = out or new_store.with_name(f"diff_{timestamp_of(old_store)}_{timestamp_of(new_store)}.html")
    return diff, save_page(path, overview, data)


def compare_for_page(old: RunValues, new: RunValues) -> tuple[ValuesDiff, dict[str, Any]]:
    """Return the comparison, and what the page shows of it: the process that differs first, or else the first one."""
    compared: list[ProcessComparison] = []
    diff = compare_run_values(old, new, on_process=compared.append)
    shown = next((each for each in compared if each.finding and each.finding.diff is diff), None)
    shown = shown or next(iter(compared), None)
    return diff, _verdict(diff) | (_evidence((old, new), shown, diff) if shown else {})


def _verdict(diff: ValuesDiff) -> dict[str, Any]:
    first = diff.first and diff.first._asdict() | {"size": number(diff.first.size)}
    return {
        "lines": diff.lines[1:],
        "first": first,
        "settings": diff.settings,
        "notes": list(dict.fromkeys(diff.notes)),
    }


def _evidence(runs: tuple[RunValues, RunValues], shown: ProcessComparison, diff: ValuesDiff) -> dict[str, Any]:
    steps = {each.matching.old.values.step: each for each in (shown.first_step, shown.last_step) if each}
    return {
        "where": shown.pairing.where,
        "timeline": _timeline(runs, shown.pairing, diff.first.step if diff.first else None),
        "tensor_fields": TensorGap._fields,
        "value_steps": [
            {
                "step": step,
                "tensors": [
                    gap._replace(error=number(gap.error), tolerance=number(gap.tolerance))  # type: ignore[arg-type]
                    for gap in tensor_gaps(comparison, only_weights=shown.pairing.is_joined)
                ],
            }
            for step, comparison in steps.items()
        ],
    }


def _timeline(runs: tuple[RunValues, RunValues], pairing: Pairing, first_step: int | None) -> dict[str, Any]:
    processes: tuple[list[RoleRank], list[RoleRank]] = (pairing.old, pairing.new)
    old, new = traces = [joined_trace(run, keys) for run, keys in zip(runs, processes, strict=True)]
    ranks = (len(pairing.old), len(pairing.new)) if pairing.is_joined else None
    common = old.steps.keys() & new.steps.keys()
    if ranks:
        traces = _without_copies(old, new, ranks, common)
    curves = [{point.step: point for point in trace.curve()} for trace in traces]
    steps = _steps_to_show(curves[0], curves[1], first_step)
    gaps = {step: _gaps(old, new, step, ranks) for step in steps if step in common}
    return {
        "steps": steps,
        "is_thinned": len(steps) < len(curves[0].keys() | curves[1].keys()),
        **{
            name: [[number(getattr(curve.get(step), name, None)) for step in steps] for curve in curves]
            for name in CurvePoint._fields[1:]
        },
        "gaps": {role: [number(gaps.get(step, {}).get(role)) for step in steps] for role in _GAP_ROLES},
    }


def _without_copies(old: Trace, new: Trace, ranks: tuple[int, int], steps: Iterable[int]) -> list[Trace]:
    """Return joined traces in which what several ranks hold alike counts once, so that their curves can be overlaid."""
    traces = [Trace(), Trace()]
    for step in steps:
        for series, *both in readings.comparable_readings(old, new, step, ranks, may_scale=False):
            for trace, reading in zip(traces, both, strict=True):
                trace.steps.setdefault(step, {})[series] = reading._replace(parts=1)
    return traces


def _gaps(old: Trace, new: Trace, step: int, ranks: readings.Ranks) -> dict[str, float]:
    """Return the relative difference of each role, over all its modules together."""
    gaps = {}
    pairs = readings.comparable_readings(old, new, step, ranks, may_scale=False)
    for role, group in groupby(pairs, lambda pair: pair[0].role):
        members = list(group)
        error = math.hypot(*(readings.distance(*pair) for pair in members))
        sizes = (max(readings.magnitude(series, a), readings.magnitude(series, b)) for series, a, b in members)
        gaps[role] = error / (math.hypot(*filter(math.isfinite, sizes)) or 1.0)
    return gaps


def _steps_to_show(old: dict[int, CurvePoint], new: dict[int, CurvePoint], first_step: int | None) -> list[int]:
    steps = sorted(old.keys() | new.keys())
    size = max(1, math.ceil(len(steps) / _MAX_STEPS))

    def differences(step: int) -> Iterator[float]:
        for a, b in zip(old.get(step, ())[1:], new.get(step, ())[1:], strict=False):
            if a is not None and b is not None and a != b:
                yield abs(a - b) / max(abs(a), abs(b)) if math.isfinite(a - b) else math.inf

    parts = (steps[start : start + size] for start in range(0, len(steps), size))
    worst = {max(part, key=lambda step: max(differences(step), default=0.0)) for part in parts}
    near = (step for step in steps if first_step is not None and abs(step - first_step) <= _STEPS_AROUND)
    return sorted({*worst, *near, *steps[:1], *steps[-1:]})
