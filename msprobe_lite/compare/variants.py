"""Checks each variant of a call, and keeps the best verdict.

Devices and releases differ in what some operators compute, and in how they store state for the backward call.
A call is correct if it matches any of these variants.
"""

import contextlib
from collections.abc import Callable, Iterator

from msgspec import structs

from msprobe_lite.compare.merging import as_warning, merge_outputs
from msprobe_lite.compare.rules.unchanged import check_out_of_bounds_writes
from msprobe_lite.compare.skips import SkippedOutput, collect_verdicts
from msprobe_lite.compare.slices import relabel_to_full
from msprobe_lite.errors import CannotCheck, SkipCause
from msprobe_lite.operators.foreach import split_foreach
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import find_overload, with_defaults
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import OutputResult, Result, Status
from msprobe_lite.records.tree import leaves
from msprobe_lite.util.memory import OutOfMemory

# A generator of the verdicts on a call, or on one position of a foreach call, as the named variant.
VariantCheck = Callable[[Call, str], Iterator[OutputResult]]


def variants_of(call: Call) -> list[tuple[Call, str]]:
    """Return each variant of the call, in torch's conventions, with its name. A single variant has no name."""
    spec = lookup(call.op)
    names = (spec.reference and spec.reference.variants(call.arguments)) or [""]
    return spec.npu.normalize_saved_state(call) or [(call, name) for name in names]


def check_variants(call: Call, check_variant: VariantCheck) -> Result:
    """Return the best verdict of the call's variants.

    If that is an error which a known deviation of the NPU explains, the message says so, and the error may become
    a Warning.
    """
    result = _best_result(call, check_variant)
    if result.status is not Status.ERROR:
        return result
    # A deviation is only a guess, so the error stands if the guess cannot be checked.
    with contextlib.suppress(Exception, OutOfMemory):
        deviation = lookup(call.op).npu.known_deviation(call)
        if deviation and (explained := _best_result(deviation.call, check_variant)).status is not Status.ERROR:
            message = f"{result.message}; {deviation.explanation}"
            if deviation.downgrades_error:
                return as_warning(explained, message)
            return structs.replace(result, message=message)
    return result


def _best_result(call: Call, check_variant: VariantCheck) -> Result:
    results = []
    for variant_call, variant in variants_of(call):
        results.append(merge_outputs(variant_call, _all_verdicts(variant_call, variant, check_variant), variant))
        if results[-1].status is Status.PASS:
            break
    return min(results, key=lambda result: result.status)


def _all_verdicts(call: Call, variant: str, check_variant: VariantCheck) -> list[OutputResult]:
    """Return the verdicts on every position of the call, under the labels of the full call."""
    verdicts = [
        relabel_to_full(call, structs.replace(verdict, label=relabel(verdict.label)))
        for position, relabel in split_foreach(call)
        for verdict in collect_verdicts(check_variant(position, variant))
    ]
    causes = {verdict.cause for verdict in verdicts if isinstance(verdict, SkippedOutput)}
    # Without a reference, nothing says which memory the operator may write.
    if causes.isdisjoint([SkipCause.NO_REFERENCE, SkipCause.DROPOUT]):
        verdicts += check_out_of_bounds_writes(call)
    if not verdicts and not _has_specified_values(call):
        raise CannotCheck("it has no output with a specified value", SkipCause.NO_VALUES)
    return verdicts


def _has_specified_values(call: Call) -> bool:
    overload = find_overload(call.op)
    arguments = with_defaults(overload, call.arguments) if overload else call.arguments
    returned = {position for position, (_, value) in enumerate(leaves(call.result)) if value is not None}
    specified = returned - lookup(call.op).unspecified_outputs(arguments)
    return bool(call.mutated or specified or (call.slices and not returned))
