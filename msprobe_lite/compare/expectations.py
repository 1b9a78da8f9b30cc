"""Turns the rules into values and bounds that a script can test a device against, without a reference of its own."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.compare import ties
from msprobe_lite.compare.bound import OUTPUT_ULPS
from msprobe_lite.compare.checking import check, readings_of
from msprobe_lite.compare.distributions import ones_due
from msprobe_lite.compare.draws import DROPOUTS
from msprobe_lite.compare.exact import exact_bounds
from msprobe_lite.compare.floating import widest_bounds
from msprobe_lite.compare.habits import habit_in
from msprobe_lite.compare.layouts import MetaReplay, due_dtype, without_values
from msprobe_lite.compare.numbers import same, ulp, widen
from msprobe_lite.compare.outputs import Output, outputs_of
from msprobe_lite.compare.pieces import parts_of
from msprobe_lite.compare.policy import tolerance_for
from msprobe_lite.compare.pooled import SIGNIFICANT, gain_limits
from msprobe_lite.compare.replay import CPU, CannotJudge, Replay, outcome_of, output_label
from msprobe_lite.compare.sensitivity import Sensitivities
from msprobe_lite.operators import kinds
from msprobe_lite.operators.lists import positionwise
from msprobe_lite.operators.names import family
from msprobe_lite.operators.schemas import find, with_defaults
from msprobe_lite.records.call import Call, Snapshot, leaves, map_leaves, short_name
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.reproduction import Expectation
from msprobe_lite.records.result import OutputResult, Result, Status

_MOST_OUTPUTS = 8

Tests = dict[str, dict[str, Any]]


class Judged(NamedTuple):
    """A whole call, or one piece as `parts_of` gives it. The labels of its result are its own."""

    call: Call
    result: Result

    @property
    def faults(self) -> list[OutputResult]:
        """The outputs for which the kernel is to blame: not an overflow of the model's, say."""
        worst = (each for each in self.result.outputs if each.status is self.result.status > Status.PASS)
        return [each for each in worst if each.status is Status.ERROR or each.picture][:_MOST_OUTPUTS]

    @property
    def is_misshapen(self) -> bool:
        """Whether this is a whole sliced call with a wrong layout. Its labels are then those of the whole call."""
        is_whole = bool(self.call.pieces) and not self.call.arguments
        return is_whole and any(fault.rule == "layout" for fault in self.faults)


def worst_part(call: Call, policy: Policy) -> Judged:
    policy = Policy(tolerances=policy.tolerances)
    if call.pieces and (whole := Judged(replace(call, pieces=call.pieces[:1]), check(call, CPU, policy))).is_misshapen:
        return whole
    parts = []
    for part in parts_of(call):
        unnamed = tuple(replace(piece, wholes={}) for piece in part.pieces)
        parts.append(Judged(part, check(replace(part, pieces=unnamed), CPU, policy)))
    return max(parts, key=lambda part: (bool(part.faults), part.result.status, sum(f.outside for f in part.faults)))


def expectations_of(judged: Judged, policy: Policy) -> tuple[Expectation, ...]:
    call = judged.call
    if judged.is_misshapen:
        return tuple(_of_layouts(judged))
    arguments = with_defaults(overload, call.arguments) if (overload := find(call.op)) else call.arguments
    before = _tensors(call.arguments)
    recorded = outcome_of(before, _tensors(call.result)) | _tensors(call.changed)
    if kinds.is_random(call.op, arguments):
        return tuple(_of_a_draw(call, _tensors(arguments), recorded[output_label(0)]))
    found = []
    for fault in judged.faults:
        if fault.rule != "unchanged":
            found.append(Expectation(fault.label, got := recorded[fault.label], _tests(call, fault, got, policy)))
        elif fault.label in call.trampled:
            found.append(Expectation(f"changes beside {fault.label}", None, _equal_to(torch.tensor(False))))
        else:
            found.append(Expectation(fault.label, recorded[fault.label], _equal_to(dict(leaves(before))[fault.label])))
    return tuple(found)


def _of_layouts(judged: Judged) -> Iterator[Expectation]:
    """Yield nothing where the shapes depend on values."""
    wrong = {fault.label for fault in judged.faults if fault.rule == "layout"}
    with contextlib.suppress(CannotJudge):
        replay = MetaReplay(without_values(judged.call), "")
        for output in outputs_of(replay, replay.wide, as_declared=True):
            if output.label in wrong and isinstance(due := replay.value(replay.wide, output.label), Tensor):
                yield Expectation(output.label, None, _layout_test(replay, output, due))


def _layout_test(replay: Replay, output: Output, expected: Tensor) -> Tests:
    dtype = due_dtype(replay, output, expected)
    return {"layout": {"shape": list(expected.shape), "dtype": dtype and short_name(dtype)}}


def _tensors(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.tensor() if isinstance(leaf, Snapshot) else leaf, value)


def _equal_to(expected: Tensor) -> Tests:
    return {"bounds": {"readings": [(expected, torch.zeros(()))]}}


def _tests(call: Call, fault: OutputResult, got: Any, policy: Policy) -> Tests:
    """Empty where the output is judged in another form than the device gives it."""
    habit = habit_in(call) if fault.status is Status.ERROR else None
    readings = readings_of(call) + (readings_of(habit.call) if habit and habit.excuses else [])
    found = [
        _tests_as(Replay(part, CPU, reading), label, fault, got, policy)
        for restated, reading in readings
        for part, relabel in positionwise(restated)
        for label in outcome_of(_tensors(part.arguments), part.result)
        if relabel(label) == fault.label
    ]
    if len(found) == 1:
        return found[0]
    if not found or not all("bounds" in tests for tests in found):
        return {}
    return {"bounds": {"readings": [each for tests in found for each in tests["bounds"]["readings"]]}}


def _tests_as(replay: Replay, label: str, fault: OutputResult, got: Any, policy: Policy) -> Tests:
    op = replay.call.op
    outcome = replay.peer if kinds.is_exact(op, replay.arguments) else replay.wide
    outputs = {output.label: output for output in outputs_of(replay, outcome)}
    output, expected = outputs.get(label), replay.value(outcome, label)
    if output is None or expected is None:
        return {}
    if not isinstance(expected, Tensor):
        return _equal_to(torch.tensor(expected))
    if isinstance(got, Tensor) and not (got.shape == output.got.shape and same(got, output.got).all()):
        return {}
    if fault.rule == "layout":
        return _layout_test(replay, output, expected)
    if fault.rule == ties.RULE and family(op) != "mode":
        return {"bounds": {"readings": [ties.index_bounds(replay, output)]}}
    if fault.rule == "exact" and not ties.in_any_order(replay):
        return {"bounds": {"readings": [exact_bounds(replay, output)]}}
    if fault.rule != "bound":
        return {}
    sensitivities, tolerance = Sensitivities(replay, list(outputs)), tolerance_for(policy, op, got)
    pool, due = widest_bounds(replay, output, sensitivities, tolerance, excusing=fault.status is Status.ERROR)
    tests: Tests = {"bounds": {"readings": [(due, pool.allowed)]}}
    if not got.is_complex() and ((pool.got - due).abs().nan_to_num(0) <= pool.allowed).all():
        tests["gain"] = {"nearest": due.to(got.dtype), "limits": list(gain_limits(pool)), "sigmas": SIGNIFICANT}
    return tests


def _of_a_draw(call: Call, given: dict[str, Any], got: Tensor) -> Iterator[Expectation]:
    """Of coin flips. An output of dropout shows them too, whatever form its mask has."""
    name, tests = family(call.op), {}
    if name in DROPOUTS and given["p"] < 1:
        source = widen(next(value for value in given.values() if isinstance(value, Tensor)))
        counted, chance = source.isfinite() & (source != 0), 1 - given["p"]
        kept = source / chance
        tests["kept"] = {"expected": kept, "allowed": 2 * OUTPUT_ULPS * ulp(kept.abs().nan_to_num(0), got.dtype)}
        tests["kept"]["allowed"][~kept.to(got.dtype).isfinite()] = torch.inf
    elif name == "bernoulli":
        counted, chance = torch.ones(got.shape, dtype=torch.bool), given["p"] if "p" in given else given["self"]
    else:
        return
    due, limit = ones_due(torch.as_tensor(chance, dtype=torch.float64) * counted, got.dtype)
    tests["flips"] = {"counted": counted, "due": due, "limit": limit}
    yield Expectation(output_label(0), got, tests, is_drawn=True)
