"""Adds the figures of upstream's standard to a verdict, and lets that standard decide if the user asks for it."""

from collections.abc import Callable

from msgspec.structs import replace
from torch import Tensor

from msprobe_lite.compare.batched_read import BatchedRead
from msprobe_lite.compare.context import CheckContext
from msprobe_lite.compare.floats import is_float_or_complex, to_fp64
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay.operator import Replay
from msprobe_lite.compare.standards.three_way import failed_tests, standard_without_error, start_standard
from msprobe_lite.compare.standards.two_way import compare_two_way
from msprobe_lite.operators.spec import OpKind
from msprobe_lite.records.result import OutputResult, Status
from msprobe_lite.util.memory import OutOfMemory


def with_standard(context: CheckContext, output: Output, verdict: OutputResult) -> OutputResult:
    """Return the verdict with the standard applied. If measuring fails, an error or a Warning is returned as it is."""
    try:
        return defer_standard(context, output, BatchedRead())(verdict)
    except (Exception, OutOfMemory):
        if verdict.status <= Status.PASS:
            raise
        return verdict


def defer_standard(context: CheckContext, output: Output, batch: BatchedRead) -> Callable[[OutputResult], OutputResult]:
    """Add the standard's measurements to the batch, and return the function that applies them to a verdict."""
    replay, policy = context.replay, context.policy

    def peer() -> Tensor:
        return _specified(output, replay.value(replay.peer, output.label).to(dtype=output.got.dtype))

    values = _got_and_reference(replay, output)
    read_standard = start_standard(replay.upstream_standard, *values, peer, batch) if values else lambda: None

    def apply(verdict: OutputResult) -> OutputResult:
        two_way = compare_two_way(replay.upstream_standard, *values) if policy.two_way and values else None
        verdict = replace(verdict, standard=read_standard(), two_way=two_way)
        return _decided_by_standard(verdict) if policy.upstream_decides else verdict

    return apply


def defer_standard_if_equal(
    context: CheckContext, output: Output, batch: BatchedRead
) -> Callable[[OutputResult], OutputResult]:
    """Work like `defer_standard`, for a verdict that is given only if the whole output equals the peer's."""
    replay, policy, dtype = context.replay, context.policy, output.got.dtype
    is_unrounded = replay.value(replay.peer, output.label).dtype == dtype
    if not (is_unrounded and _is_peer_the_reference(replay, output)) or policy.two_way or policy.upstream_decides:
        return defer_standard(context, output, batch)
    return lambda verdict: replace(verdict, standard=standard_without_error(replay.upstream_standard, dtype))


def _is_peer_the_reference(replay: Replay, output: Output) -> bool:
    only_moves_data = replay.is_exact and replay.spec.kind is not OpKind.CAST
    return only_moves_data or not is_float_or_complex(output.got.dtype)


def _decided_by_standard(verdict: OutputResult) -> OutputResult:
    if (standard := verdict.standard) is None:
        return replace(verdict, status=Status.SKIP, message=f"upstream has no standard for {verdict.dtype}")
    if standard.passed:
        return replace(verdict, status=Status.PASS, rule=standard.name, message="")
    failed = ", ".join(failed_tests(standard.name, standard.tests))
    message = "; ".join(filter(None, [f"fails upstream's {standard.name} standard ({failed})", verdict.message]))
    return replace(verdict, status=Status.ERROR, rule=standard.name, message=message)


def _got_and_reference(replay: Replay, output: Output) -> tuple[Tensor, Tensor] | None:
    """Return the specified elements of the output and of the reference, flat, or None if there are none."""
    outputs = replay.peer if _is_peer_the_reference(replay, output) else replay.fp64
    reference = to_fp64(replay.value(outputs, output.label))
    if reference.shape != output.got.shape or not (got := _specified(output, output.got)).numel():
        return None
    return got, _specified(output, reference)


def _specified(output: Output, tensor: Tensor) -> Tensor:
    return tensor.flatten() if output.ignored is None else tensor[~output.ignored]
