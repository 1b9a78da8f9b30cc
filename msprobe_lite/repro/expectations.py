"""Turns a failed call into the tests of its reproducer, which need no reference: each rule exports its bounds."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.compare.checking import check
from msprobe_lite.compare.context import CheckContext
from msprobe_lite.compare.floats import equal_nan
from msprobe_lite.compare.replay.meta import MetaReplay, to_meta_call
from msprobe_lite.compare.replay.operator import CPU, Replay, label_outputs, output_label
from msprobe_lite.compare.rules.exports import ExpectedDraw, ExpectedLayout, ExpectedValues
from msprobe_lite.compare.rules.layout import LayoutRule
from msprobe_lite.compare.rules.random.rule import export_random
from msprobe_lite.compare.rules.table import rule_for
from msprobe_lite.compare.slices import split_slices
from msprobe_lite.compare.variants import variants_of
from msprobe_lite.errors import CannotCheck
from msprobe_lite.operators.foreach import split_foreach
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import find_overload, with_defaults
from msprobe_lite.records.call import Call, TensorSnapshot, torch_name
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import OutputResult, Result, RuleName, Status
from msprobe_lite.records.tree import leaves, map_leaves
from msprobe_lite.repro.reproduction import Expectation, OutputTest, out_of_bounds_label
from msprobe_lite.repro.script_runtime import check_bounds, check_flips, check_gain, check_kept, check_layout

_MAX_OUTPUTS = 8


class CheckedCall(NamedTuple):
    """A whole call, or one slice as `split_slices` gives it, with a result that uses its own labels."""

    call: Call
    result: Result

    @property
    def faults(self) -> list[OutputResult]:
        """The worst outputs for which the kernel is at fault. An overflow of the model, for example, is not one."""
        worst = (each for each in self.result.outputs if each.status is self.result.status > Status.PASS)
        return [each for each in worst if each.status is Status.ERROR or each.plot_data][:_MAX_OUTPUTS]

    @property
    def has_wrong_layout(self) -> bool:
        """Whether this is a full sliced call, not one of its slices, and an output has a wrong layout."""
        is_full_call = bool(self.call.slices) and not self.call.arguments
        return is_full_call and any(fault.rule == RuleName.LAYOUT for fault in self.faults)


def worst_slice(call: Call, policy: Policy) -> CheckedCall:
    """Check the call again on the CPU, with only the user's tolerances, and return the slice that is most wrong."""
    policy = Policy(tolerances=policy.tolerances)
    if call.slices:
        full = CheckedCall(replace(call, slices=call.slices[:1]), check(call, CPU, policy))
        if full.has_wrong_layout:
            return full
    checked = []
    for sliced in split_slices(call):
        slices = tuple(replace(each, full_tensors={}) for each in sliced.slices)
        # Without the full call's layouts, which a slice under its own labels would not match.
        with_own_labels = replace(call, slices=slices, full_arguments={}, previous_draw=sliced.previous_draw)
        checked.append(CheckedCall(sliced, check(with_own_labels, CPU, policy)))
    return max(checked, key=lambda each: (bool(each.faults), each.result.status, sum(f.outside for f in each.faults)))


def expectations_of(checked: CheckedCall, policy: Policy) -> tuple[Expectation, ...]:
    """Return what must hold of each faulty output on a correct device."""
    call = checked.call
    if checked.has_wrong_layout:
        return tuple(_layout_expectations(checked, policy))
    before = _to_tensors(call.arguments)
    recorded = label_outputs(before, _to_tensors(call.result)) | _to_tensors(call.mutated)
    overload = find_overload(call.op)
    if lookup(call.op).is_random(with_defaults(overload, call.arguments) if overload else call.arguments):
        return tuple(_draw_expectations(call, recorded[output_label(0)]))
    expectations = []
    for fault in checked.faults:
        if fault.rule != RuleName.UNCHANGED:
            got = recorded[fault.label]
            expectations.append(Expectation(fault.label, got, _to_tests(_export_variants(call, fault, got, policy))))
        elif fault.label in call.out_of_bounds_writes:
            no_change = ExpectedValues.exactly(torch.tensor(False))
            expectations.append(Expectation(out_of_bounds_label(fault.label), None, _to_tests([no_change])))
        else:
            unchanged = ExpectedValues.exactly(dict(leaves(before))[fault.label])
            expectations.append(Expectation(fault.label, recorded[fault.label], _to_tests([unchanged])))
    return tuple(expectations)


def _layout_expectations(checked: CheckedCall, policy: Policy) -> Iterator[Expectation]:
    """Yield the expected layouts of a sliced call at its full size. Yield nothing if its shapes depend on values."""
    wrong = {fault.label for fault in checked.faults if fault.rule == RuleName.LAYOUT}
    with contextlib.suppress(CannotCheck):
        context = CheckContext(MetaReplay(to_meta_call(checked.call)), policy, declared_writes_only=True)
        for output in context.outputs:
            if output.label in wrong:
                exported = LayoutRule().export(context, output, allow_warnings=True)
                if isinstance(exported, ExpectedLayout):
                    yield Expectation(output.label, None, _to_tests([exported]))


def _draw_expectations(call: Call, got: Tensor) -> Iterator[Expectation]:
    if (draw := export_random(Replay(call, CPU))) is not None:
        yield Expectation(output_label(0), got, _draw_tests(draw), is_random=True)


def _export_variants(
    call: Call, fault: OutputResult, got: Any, policy: Policy
) -> list[ExpectedLayout | ExpectedValues | None]:
    """Return what the output's rule exports under each variant of the call that would be accepted."""
    is_error, variants = fault.status is Status.ERROR, variants_of(call)
    deviation = lookup(call.op).npu.known_deviation(call) if is_error else None
    if deviation and deviation.downgrades_error:
        variants += variants_of(deviation.call)
    return [
        _export(CheckContext(Replay(position, CPU, variant), policy), label, got, allow_warnings=is_error)
        for variant_call, variant in variants
        for position, relabel in split_foreach(variant_call)
        for label in label_outputs(_to_tensors(position.arguments), position.result)
        if relabel(label) == fault.label
    ]


def _export(
    context: CheckContext, label: str, got: Any, *, allow_warnings: bool
) -> ExpectedLayout | ExpectedValues | None:
    """Return None if the output is checked in another form than the one in which the device gives it."""
    if (output := next((each for each in context.outputs if each.label == label), None)) is None:
        return None
    if isinstance(got, Tensor) and not (got.shape == output.got.shape and equal_nan(got, output.got).all()):
        return None
    return rule_for(context, output).export(context, output, allow_warnings=allow_warnings)


def _to_tests(variants: list[ExpectedLayout | ExpectedValues | None]) -> list[OutputTest]:
    """Return the script's tests for an output that must match one of the variants. Of several, only values can."""
    match variants:
        case [ExpectedLayout(shape, dtype)]:
            return [OutputTest(check_layout, {"shape": list(shape), "dtype": dtype and torch_name(dtype)})]
        case [ExpectedValues(values, allowed, gain)] if gain:
            limits = {"nearest": gain.nearest, "limits": gain.limits, "sigmas": gain.sigmas}
            return [OutputTest(check_bounds, {"readings": [(values, allowed)]}), OutputTest(check_gain, limits)]
    bounds = [(each.values, each.allowed) for each in variants if isinstance(each, ExpectedValues)]
    return [OutputTest(check_bounds, {"readings": bounds})] if bounds and len(bounds) == len(variants) else []


def _draw_tests(draw: ExpectedDraw) -> list[OutputTest]:
    count = OutputTest(check_flips, {"counted": draw.counted, "due": draw.count, "limit": draw.margin})
    if draw.kept is None:
        return [count]
    return [OutputTest(check_kept, {"expected": draw.kept.values, "allowed": draw.kept.allowed}), count]


def _to_tensors(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.tensor() if isinstance(leaf, TensorSnapshot) else leaf, value)
