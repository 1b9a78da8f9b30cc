"""The entry points that check a call, a collective or a function. None of them raises.

A call is taken apart in this order, and the verdicts are merged on the way back:

1. into slices, if it was too large to send whole (`slices.py`);
2. into variants, if devices differ in what they compute, and a foreach call into its positions (`variants.py`);
3. into outputs, each of which gets the first rule that applies (`rules/table.py`).
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from msgspec import structs

from msprobe_lite.compare.addresses import check_addresses
from msprobe_lite.compare.context import CheckContext
from msprobe_lite.compare.diagnosis.overflow import describe_overflow
from msprobe_lite.compare.fast_path import try_fast_path
from msprobe_lite.compare.merging import as_warning, merge_outputs, merge_slices
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.policy import apply_known_issues, skip_if_out_of_scope
from msprobe_lite.compare.replay.function import FunctionReplay, ReferenceFunction
from msprobe_lite.compare.replay.meta import MetaReplay, layout_digest, to_meta_call
from msprobe_lite.compare.replay.operator import Replay, count_outputs, output_label
from msprobe_lite.compare.replay.size_limit import size_limit_exceeded
from msprobe_lite.compare.rules.collective import check_members
from msprobe_lite.compare.rules.fused_collective import check_fused_members
from msprobe_lite.compare.rules.layout import check_layouts_only, check_output_count
from msprobe_lite.compare.rules.random.rule import check_random, dropout_scaling_call
from msprobe_lite.compare.rules.recovered_mask import with_mask_verdict
from msprobe_lite.compare.rules.table import rule_for
from msprobe_lite.compare.rules.unchanged import check_read_only_inputs
from msprobe_lite.compare.skips import collect_verdicts, skip_on_error
from msprobe_lite.compare.slices import split_slices
from msprobe_lite.compare.variants import check_variants
from msprobe_lite.errors import CannotCheck, SkipCause
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.spec import OpFlag, OpSpec
from msprobe_lite.records.call import Call, CallForm
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.programs import PROGRAM
from msprobe_lite.records.result import OutputResult, Result, RuleName, Status, api_name
from msprobe_lite.records.tree import leaves

_DEFAULT_POLICY = Policy()
# The calls in whose layouts no error was found, by `layout_digest`, each with the spec that it was checked by.
_checked_layouts: dict[bytes, OpSpec] = {}
_MAX_CHECKED_LAYOUTS = 4096


def check(call: Call, device: torch.device | str = "cpu", policy: Policy = _DEFAULT_POLICY) -> Result:
    """Check one operator call against its fp64 reference.

    Args:
        call: The captured call, in any form.
        device: Where the call is replayed.
        policy: The user's scope, tolerances and known issues.

    Returns:
        The verdict. A call that cannot be checked is a SKIP, with a message and a `skip_cause`.

    Example:
        >>> result = check(call, "cuda")
        >>> result.status, result.message
        (<Status.ERROR: 3>, '1 of 1,200 elements is off, at [7, 12]: got 4.5, expected 0.5, allowed error 0.00031')
    """
    if excluded := skip_if_out_of_scope(call, policy.scope):
        return excluded
    has_inputs = (call.arguments or call.slices) and PROGRAM not in call.arguments
    if call.verdict and has_inputs and lookup(call.op).reference:
        call = replace(call, verdict=None)  # the training host gave its verdict for want of this reference
    slices = list(split_slices(call))
    match call.form:
        case CallForm.COLLECTIVE:
            return _check_single_member(call, policy)
        case CallForm.CHECKED:
            assert call.verdict is not None
            result = call.verdict
        case CallForm.SKIPPED:
            result = Result.skipped(call.op, call.origin, call.skip_reason)
        case _:
            device = torch.device(device)
            result = merge_slices(
                [skip_on_error(each, partial(_check_values, each, device, policy)) for each in slices]
            )
    result = check_addresses(call, slices) or _add_layout_errors(result, call)
    result = _add_argument_warnings(result, call, slices)
    if call.origin.within and result.status is not Status.PASS:
        result = structs.replace(result, message=f"{result.message}; called inside {api_name(call.origin.within)}")
    return apply_known_issues(result, policy, call)


def check_collective(calls: Sequence[Call], policy: Policy = _DEFAULT_POLICY) -> list[Result]:
    """Check a collective, from the calls of all its members.

    Args:
        calls: One call for each member, in the group's order.
        policy: The user's scope and known issues.

    Returns:
        One verdict for each member, in the same order.
    """
    verdicts, described = cache(partial(check_members, calls)), lookup(calls[0].op).collective

    @cache
    def fused_results() -> list[Result]:
        assert described is not None
        return check_fused_members(calls, described, partial(check, policy=structs.replace(policy, known_issues=())))

    def check_member(position: int) -> Result:
        if described and described.shared:
            return fused_results()[position]
        return merge_outputs(calls[position], [verdicts()[position]])

    results = []
    for position, call in enumerate(calls):
        result = skip_if_out_of_scope(call, policy.scope) or skip_on_error(call, partial(check_member, position))
        results.append(apply_known_issues(result, policy, call))
    return results


def check_function(
    call: Call,
    reference: ReferenceFunction,
    autocast: torch.dtype | None,
    policy: Policy,
    names: list[str],
    *,
    exact: bool = False,
) -> Result:
    """Check a call of a function of many kernels against its Python reference, on the CPU.

    Args:
        call: Holds the function's tensors by name, and its flattened results.
        reference: Computes the same results in plain torch.
        autocast: The autocast dtype under which the function ran, if any.
        policy: The user's tolerances.
        names: A label for each result.
        exact: Whether the function only moves data, so that every element must equal the reference's.

    Returns:
        The verdict, as from `check`. The caller applies the scope and the known issues.
    """

    def check_results() -> Result:
        replay = FunctionReplay(call, reference, autocast, exact=exact)
        if (expected := count_outputs(replay.fp64)) != len(names):
            message = f"it returns {len(names)} values, and its reference {expected}"
            return merge_outputs(call, [OutputResult("", Status.ERROR, RuleName.LAYOUT, message)])
        labels = {output_label(position): name for position, name in enumerate(names)}
        verdicts = collect_verdicts(_apply_rules(replay, policy))
        return merge_outputs(
            call, [structs.replace(each, label=labels.get(each.label, each.label)) for each in verdicts]
        )

    return skip_on_error(call, check_results)


def _check_single_member(call: Call, policy: Policy) -> Result:
    assert call.collective is not None
    if len(call.collective.members) > 1:
        return Result.skipped(call.op, call.origin, "it needs its other members")
    return check_collective([call], policy)[0]


def _check_values(call: Call, device: torch.device, policy: Policy) -> Result:
    """Check a whole call, or one slice. Raise `CannotCheck` if it must not be replayed."""
    if reason := size_limit_exceeded(call):
        raise CannotCheck(reason, SkipCause.TOO_LARGE)
    updated = call.arguments.get("self")
    if isinstance(updated, list) and lookup(call.op).has(OpFlag.IN_PLACE) and len(set(updated)) < len(updated):
        raise CannotCheck("it updates one tensor twice, in an order that the device chooses")
    return check_variants(call, partial(_check_variant, device=device, policy=policy))


def _check_variant(call: Call, variant: str, device: torch.device, policy: Policy) -> Iterator[OutputResult]:
    replay = Replay(call, device, variant)
    if not replay.is_random:
        yield from with_mask_verdict(replay, _apply_rules(replay, policy))
        return
    if scaling := dropout_scaling_call(replay):
        yield from collect_verdicts(_check_variant(scaling, "", device, policy))
    yield from check_random(replay)


def _apply_rules(replay: Replay, policy: Policy) -> Iterator[OutputResult]:
    """Yield the verdicts on the outputs of a deterministic call, and on the inputs that it must not change."""
    yield from check_output_count(replay)
    if verdicts := try_fast_path(replay, policy):
        yield from verdicts
        return
    context = CheckContext(replay, policy)
    for output in context.outputs:
        yield from collect_verdicts(_check_output(context, output), output.label)
    yield from check_read_only_inputs(replay, replay.expected)


def _check_output(context: CheckContext, output: Output) -> Iterator[OutputResult]:
    """Yield the verdict of the output's rule, or a Warning if the output is correct but overflows."""
    verdict = rule_for(context, output).check(context, output)
    may_warn = verdict.status is Status.PASS and not context.policy.upstream_decides
    if may_warn and (message := describe_overflow(context.replay, output)):
        verdict = structs.replace(verdict, status=Status.WARNING, message=message)
    yield verdict


def _add_layout_errors(result: Result, call: Call) -> Result:
    """Check the shapes and dtypes of outputs whose values were not checked."""
    if not _has_unchecked_layouts(call, result):
        return result
    digest, spec = layout_digest(call), lookup(call.op)
    if _checked_layouts.get(digest) is spec:
        return result

    def check_layouts(meta_call: Call, variant: str) -> Iterator[OutputResult]:
        yield from check_layouts_only(MetaReplay(meta_call, variant))

    layouts = skip_on_error(call, lambda: check_variants(to_meta_call(call), check_layouts))
    # A correct layout says nothing about the values, so only an error counts.
    if layouts.status is Status.ERROR:
        return merge_slices([layouts, result])
    if len(_checked_layouts) >= _MAX_CHECKED_LAYOUTS:
        _checked_layouts.clear()
    _checked_layouts[digest] = spec
    return result


def _has_unchecked_layouts(call: Call, result: Result) -> bool:
    has_layouts = call.full_arguments or (call.arguments and call.result is not None)
    if result.status is Status.ERROR or not has_layouts:
        return False
    if result.status is Status.SKIP:
        return True
    if not call.slices or call.result is None:
        return False
    sliced = {tensor.label for each in call.slices for tensor in each.full_tensors.values()}
    return any(output_label(position) not in sliced for position, _ in enumerate(leaves(call.result)))


def _add_argument_warnings(result: Result, call: Call, slices: list[Call]) -> Result:
    """Add the probable mistakes of the caller that show in the arguments."""
    npu = lookup(call.op).npu
    if not npu.argument_checks:
        return result
    # These checks read values, so for a call that is too large to replay they get only the layouts.
    readable = [] if result.skip_cause is SkipCause.TOO_LARGE else slices
    misuse = npu.argument_warnings(*readable, replace(call, arguments=call.full_arguments))
    if not misuse:
        return result
    result = structs.replace(result, misuse=misuse)
    if result.status in (Status.SKIP, Status.ERROR):
        return structs.replace(result, message=f"{result.message}; besides, {misuse}")
    return as_warning(result, "; ".join(filter(None, [f"the kernel is right, but {misuse}", result.message])))
