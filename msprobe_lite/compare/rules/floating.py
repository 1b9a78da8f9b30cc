"""The rule for floating-point outputs: every element is within its error bound, and the elements have no bias."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import Copied
from msprobe_lite.compare.batched_read import BatchedRead
from msprobe_lite.compare.context import CheckContext
from msprobe_lite.compare.diagnosis.messages import describe_mismatch, worst_index
from msprobe_lite.compare.diagnosis.patterns import Mismatch, append_likely_cause
from msprobe_lite.compare.diagnosis.plot_data import plot_data_for
from msprobe_lite.compare.floats import all_finite, equal_nan, is_float_or_complex, max_finite, round_to, to_fp64
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay.operator import Replay
from msprobe_lite.compare.rules.base import Deferred, Rule, suits_fast_path
from msprobe_lite.compare.rules.exports import ExpectedValues, GainLimits
from msprobe_lite.compare.standards.verdict import defer_standard, with_standard
from msprobe_lite.compare.tolerance.bias import SIGNIFICANCE, ComparedOutput, check_bias, gain_limits, may_be_biased
from msprobe_lite.compare.tolerance.bound import FIRST_DRAWS, Bound
from msprobe_lite.compare.tolerance.device_modes import SATURATION, reduced_precision_switch, saturation_switch
from msprobe_lite.compare.tolerance.nonfinite import correct_nonfinite_mismatches, nonfinite_inputs
from msprobe_lite.records.policy import Tolerance
from msprobe_lite.records.result import OutputResult, RuleName, Status

# An element that uses more than this share of its bound is in doubt.
NEAR_BOUND = 0.8
# The sensitivity is a random estimate. It is refined with these numbers of draws while any element is in doubt.
_DRAWS = (0, FIRST_DRAWS, 6, 16)
# Two runs of one kernel that sum in different orders make errors of similar size, but in different elements. This
# factor between their norms leaves room for that, and no more.
_SAME_KERNEL_ERROR_RATIO = 3
# If torch's own kernel is off by more than one part in this many, its result is of no use, and explains nothing.
_USABLE_PEER_RATIO = 10


class BoundRule(Rule):
    """Compares a floating-point output with the fp64 reference. docs/verdict.md derives the bound."""

    name = RuleName.BOUND

    def applies(self, context: CheckContext, output: Output) -> bool:
        """Return whether the output is floating, and either is computed or has a tolerance from the user."""
        is_floating = is_float_or_complex(output.got.dtype)
        is_exact = context.replay.is_exact or isinstance(context.replay.expected.get(output.label), Copied)
        return is_floating and (not is_exact or context.tolerance_for(output) is not None)

    def check(self, context: CheckContext, output: Output) -> OutputResult:
        """Return the verdict, with the figures of upstream's standard."""
        return with_standard(context, output, _compare(context, output))

    def quick_check(self, context: CheckContext, output: Output, batch: BatchedRead) -> Deferred | None:
        """Pass the output if it is well within the terms of the bound that need no further run, and looks unbiased."""
        replay = context.replay
        if not suits_fast_path(context, output) or context.tolerance_for(output) or _kink_gradient_varies(replay):
            return None
        got, reference = _values(replay, output)
        bound = Bound(replay, output, reference, context.sensitivities)
        error, allowed = (got - reference).abs_(), bound.allowed(0)
        max_error, bound_used = batch.defer(error.max()), batch.defer((error / allowed).max())
        is_suspect = may_be_biased(ComparedOutput(replay, output, got, reference, error, allowed, bound), batch)
        add_standard = defer_standard(context, output, batch)

        def verdict() -> OutputResult | None:
            if not bound_used() <= NEAR_BOUND or is_suspect():  # NaN is in doubt too
                return None
            return add_standard(output.verdict(Status.PASS, self.name, max_error=max_error(), bound_used=bound_used()))

        return verdict

    def export(self, context: CheckContext, output: Output, *, allow_warnings: bool) -> ExpectedValues:
        """Return the reference with the widest bound that `check` could use, whatever the device gives."""
        replay, dtype = context.replay, output.got.dtype
        got, reference = _values(replay, output)
        bound = Bound(replay, output, reference, context.sensitivities)
        allowed = _widest_bound(context, output, reference, bound, allow_warnings=allow_warnings)
        expected = _with_overflows(reference, dtype)
        # An element this close to the largest finite value may overflow or not.
        unspecified = (reference.abs() - max_finite(dtype)).abs() <= allowed
        may_saturate = allow_warnings and SATURATION in replay.call.device.modes
        if may_saturate or got.is_complex() or (nonfinite_inputs(replay) and not replay.spec.is_elementwise):
            unspecified |= ~expected.isfinite()
        if output.ignored is not None:
            unspecified |= output.ignored
        allowed = allowed.masked_fill(unspecified, math.inf)
        if got.is_complex() or not ((got - expected).abs().nan_to_num(0) <= allowed).all():
            return ExpectedValues(expected, allowed)
        # No single element shows the fault, so the reproducer has to test them together.
        limits = gain_limits(ComparedOutput(replay, output, got, reference, (got - reference).abs(), allowed, bound))
        return ExpectedValues(expected, allowed, GainLimits(expected.to(dtype), limits, SIGNIFICANCE))


class _Downgrade(NamedTuple):
    """The reason why elements beyond their bound are a Warning and not an error."""

    message: str
    # A numeric mode of the device also explains a bias. Any other reason explains only single elements.
    explains_bias: bool = False


def _compare(context: CheckContext, output: Output) -> OutputResult:
    replay, tolerance = context.replay, context.tolerance_for(output)
    got, reference = _values(replay, output)
    if _kink_gradient_varies(replay):
        for side in _both_sides(replay, output.label):
            reference = torch.where((got - side).abs() < (got - reference).abs(), side, reference)
    bound = Bound(replay, output, reference, context.sensitivities)
    error = _smallest_error(replay, output, got, reference, bound)
    if tolerance is None:
        allowed, tolerance_only = _refine_bound(bound, error), False
    else:
        allowed = _tolerated_error(tolerance, reference, bound)
        tolerance_only = tolerance.strict or replay.is_exact or bool((error <= allowed).all())
        allowed = allowed if tolerance_only else torch.maximum(allowed, _refine_bound(bound, error))
    compared, used = ComparedOutput(replay, output, got, reference, error, allowed, bound), error / allowed
    figures: dict[str, Any] = {"max_error": float(error.max()), "bound_used": float(used.max())}
    if outside := int((used > 1).sum()):
        status, message = _beyond_bound(compared, used, may_downgrade=not tolerance_only)
        plot_data = plot_data_for(replay, output, reference, used, allowed)
    elif tolerance_only or (tolerance is not None and not (error <= _refine_bound(bound, error)).all()):
        return output.verdict(Status.PASS, RuleName.TOLERANCE, **figures)
    else:
        status, message = _within_bound(compared, used)
        has_plots = status is not Status.PASS
        plot_data = plot_data_for(replay, output, reference, used, allowed, NEAR_BOUND) if has_plots else None
    return output.verdict(status, RuleName.BOUND, message, outside=outside, plot_data=plot_data, **figures)


def _within_bound(compared: ComparedOutput, used: Tensor) -> tuple[Status, str]:
    """Return the status and the message for an output of which no element is beyond its bound."""
    if bias := check_bias(compared):
        return bias
    if not used.max() > NEAR_BOUND:
        return Status.PASS, ""
    values = (compared.got, compared.reference, compared.allowed)
    nearest = describe_mismatch(compared.output, used > NEAR_BOUND, worst_index(used), *values, state="near it")
    return Status.WARNING, f"within its bound, but only just: {nearest}"


def _beyond_bound(compared: ComparedOutput, used: Tensor, *, may_downgrade: bool) -> tuple[Status, str]:
    """Return the status and the message for an output of which some elements are beyond their bound."""
    output, wrong = compared.output, used > 1
    expected = _with_overflows(compared.reference, output.got.dtype)
    message = describe_mismatch(output, wrong, worst_index(used), compared.got, expected, compared.allowed)
    if not (may_downgrade and (downgrade := _downgrade_reason(compared))):
        return Status.ERROR, append_likely_cause(message, Mismatch(compared.replay, output, compared.reference, wrong))
    if not downgrade.explains_bias:
        bias = check_bias(replace(compared, allowed=torch.maximum(compared.allowed, compared.error)))
        if bias and bias.status is Status.ERROR:
            return Status.ERROR, f"{message}; {bias.message}"
    return Status.WARNING, f"{message}; {downgrade.message}"


def _downgrade_reason(compared: ComparedOutput) -> _Downgrade | None:
    replay, output, error, allowed = compared.replay, compared.output, compared.error, compared.allowed
    if switch := saturation_switch(replay.call, output.got, compared.reference, error > allowed):
        return _Downgrade(f"explained by {switch}", explains_bias=True)
    switch = reduced_precision_switch(replay, output.got.dtype)
    if switch and (error <= _refine_bound(compared.bound, error, reduced=True)).all():
        return _Downgrade(f"explained by {switch}", explains_bias=True)
    correct = error <= allowed
    if replay.spec.works_in_tiles and (correct | compared.got.isnan()).all() and nonfinite_inputs(replay):
        return _Downgrade("its inputs are not finite, and a kernel that works in tiles may spread that further")
    for device_type, peer in compared.bound.torch_outputs():
        if (correct | _resembles_peer(compared, peer, same_kernel=device_type == replay.call.device.type)).all():
            return _Downgrade(f"torch's own {device_type} kernel is as far from the fp64 result")
    return None


def _resembles_peer(compared: ComparedOutput, peer: Tensor, *, same_kernel: bool) -> Tensor:
    """Return where the device is off in the same way as torch's own kernel."""
    got, reference, error, allowed = compared.got, compared.reference, compared.error, compared.allowed
    peer_error = (peer - reference).abs()
    # The bound grows with the value, so it is scaled down where the peer has lost most of the value.
    near = allowed * (peer.abs() / reference.abs()).nan_to_num(1).clamp(max=1)
    resembles = equal_nan(got, peer) | (((got - peer).abs() <= near) & (peer_error > allowed / 2))
    # With another number of threads, the same kernel sums in another order.
    peer_norm, result_norm = peer_error.nan_to_num(0, 0).norm(), compared.bound.size.norm()
    if same_kernel and error.norm() / _SAME_KERNEL_ERROR_RATIO <= peer_norm <= result_norm / _USABLE_PEER_RATIO:
        resembles |= error <= allowed + compared.bound.peer_term(peer)
    return resembles


def _values(replay: Replay, output: Output) -> tuple[Tensor, Tensor]:
    """Return the device's values and the reference's, both in fp64."""
    got = to_fp64(output.got)
    return got, replay.value(replay.fp64, output.label).type_as(got)


def _smallest_error(replay: Replay, output: Output, got: Tensor, reference: Tensor, bound: Bound) -> Tensor:
    """Return each element's distance from the nearest result that counts as correct."""
    error = _error(replay, output, got, reference)
    if not (error <= bound.allowed(0)).all() and replay.flush_to_zero:
        flushed = replay.value(replay.flush_to_zero, output.label).to(got.dtype)
        error = torch.minimum(error, _error(replay, output, got, flushed))
    if not all_finite(error) and not all(all_finite(snapshot.values) for snapshot in replay.tensors.values()):
        # Where torch's own kernel and the fp64 result disagree on what a non-finite input gives, both are correct.
        for _, peer in bound.torch_outputs():
            agrees = equal_nan(got, peer) | (got.isfinite() & peer.isfinite())
            error = error.masked_fill(error.isinf() & agrees, 0)
    return error


def _error(replay: Replay, output: Output, got: Tensor, reference: Tensor) -> Tensor:
    """Return the absolute error. It is infinite where a NaN or an infinity is wrong or missing."""
    error = (got - reference).abs()
    if not all_finite(error):
        dtype = output.got.dtype
        if not got.is_complex():
            # An overflow counts as the largest finite value, which may be within the bound of a large reference.
            error = torch.where(got.isinf(), (got.sign() * max_finite(dtype) - reference).abs(), error)
        expected = round_to(reference, dtype)
        error = error.nan_to_num(math.inf, math.inf).masked_fill(equal_nan(got, expected), 0)
        error = error.masked_fill(correct_nonfinite_mismatches(replay, output, got, expected), 0)
    return error if output.ignored is None else error.masked_fill(output.ignored, 0)


def _refine_bound(bound: Bound, error: Tensor, *, reduced: bool = False) -> Tensor:
    """Return the allowed errors, with as many draws of the sensitivity as it takes to settle the elements in doubt."""
    allowed, in_doubt = bound.allowed(0), error.numel()
    for draws in _DRAWS:
        if draws:
            allowed = torch.maximum(allowed, bound.allowed(draws, reduced=reduced))
        before, in_doubt = in_doubt, int(((error > NEAR_BOUND * allowed) & error.isfinite()).sum())
        # Noise in the estimate puts few elements in doubt, and fewer at each stage. A fault does not go away.
        if not in_doubt or (draws > FIRST_DRAWS and in_doubt > max(before // 2, 100)):
            break
    return allowed


def _widest_bound(
    context: CheckContext, output: Output, reference: Tensor, bound: Bound, *, allow_warnings: bool
) -> Tensor:
    """Return the bound at every stage of refinement, widened to include each other result that counts as correct."""
    replay = context.replay
    reduced = allow_warnings and bool(reduced_precision_switch(replay, output.got.dtype))
    allowed = reduce(torch.maximum, (bound.allowed(draws, reduced=reduced) for draws in _DRAWS))
    if tolerance := context.tolerance_for(output):
        tolerated = _tolerated_error(tolerance, reference, bound)
        allowed = tolerated if tolerance.strict else torch.maximum(allowed, tolerated)
    alternatives = [replay.value(replay.flush_to_zero, output.label)] if replay.flush_to_zero else []
    if _kink_gradient_varies(replay):
        alternatives += _both_sides(replay, output.label)
    if allow_warnings:
        alternatives.append(torch.where((bound.peer - reference).abs() > allowed, bound.peer, reference))
    for alternative in alternatives:
        allowed = allowed + (alternative - reference).abs().nan_to_num(0, 0)
    return allowed


def _tolerated_error(tolerance: Tolerance, reference: Tensor, bound: Bound) -> Tensor:
    """Return the error that the user's tolerance allows. A correctly rounded value always passes."""
    return torch.maximum(tolerance.atol + tolerance.rtol * reference.abs().nan_to_num(0, 0), bound.ulp / 2)


def _with_overflows(reference: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the reference, with an infinity wherever it overflows `dtype`."""
    nearest = round_to(reference, dtype)
    return torch.where(nearest.isinf(), nearest, reference)


def _kink_gradient_varies(replay: Replay) -> bool:
    return replay.spec.kink_gradient_varies(replay.call.device.versions, torch.__version__)


def _both_sides(replay: Replay, label: str) -> Iterator[Tensor]:
    """Yield the reference's output just below and just above the recorded input."""
    point = replay.tensors["self"]
    for factor in (1 - 2**-50, 1 + 2**-50):

        def scale(recorded: Any, value: Any, by: float = factor) -> Any:
            return value * by if recorded is point else value

        if (outputs := replay.perturbed(scale)) is not None:
            yield replay.value(outputs, label)
