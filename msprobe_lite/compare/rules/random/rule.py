"""Checks a random call: the draw fits its distribution and does not repeat, and dropout's output matches its mask."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from msprobe_lite.bench_functions.dropout import unpack_mask
from msprobe_lite.bench_functions.results import HiddenDropout
from msprobe_lite.compare.floats import is_low_precision, to_fp64, ulp
from msprobe_lite.compare.outputs import Output, returned_output
from msprobe_lite.compare.replay.operator import Replay
from msprobe_lite.compare.rules.exports import ExpectedDraw, ExpectedValues
from msprobe_lite.compare.rules.layout import dropout_layout_errors, layout_error
from msprobe_lite.compare.rules.random.autocorrelation import Repeat, find_repeat
from msprobe_lite.compare.rules.random.distributions import LOG_ODDS, check_bernoulli, check_draw, expected_ones
from msprobe_lite.compare.rules.unchanged import check_read_only_inputs
from msprobe_lite.compare.tolerance.bound import OUTPUT_ULPS
from msprobe_lite.errors import CannotCheck, SkipCause
from msprobe_lite.operators.output_rules import DROPOUT_SCALING, Distribution
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.records.call import Call, TensorSnapshot
from msprobe_lite.records.result import OutputResult, RuleName, Status

# If more than this share of an overlap repeats, a whole run of numbers came twice, which is an error.
# Less is a Warning: the two draws share interleaved parts.
_WHOLE_RUN = 0.75
# An operator with one of these arguments applies dropout inside, and does not return the mask.
_DROPOUT_ARGUMENTS = {"dropout_p", "dropout", "keep_prob"}


def check_random(replay: Replay) -> Iterator[OutputResult]:
    """Yield the verdicts on a random call. For dropout they cover only the mask: see `dropout_scaling_call`."""
    if replay.spec.is_dropout:
        yield from list(dropout_layout_errors(replay)) or [_check_dropout_mask(replay)]
        return
    # A draw by torch's own kernel shows the shape and the dtype, and which arguments may be written.
    native = None if replay.has_reference else replay.native
    if native and (error := layout_error(replay, returned_output(replay, 0), native)):
        yield error
        return
    if (draw := replay.spec.draw) is None:
        if replay.arguments.keys() & _DROPOUT_ARGUMENTS:
            raise HiddenDropout
        raise CannotCheck("it is random, and there is no rule for its distribution", SkipCause.NO_REFERENCE)
    output, arguments = returned_output(replay, 0), replay.fp64_arguments()
    yield _verdict(replay, output, lambda: check_draw(draw.distribution, output.got, arguments))
    if native:
        yield from check_read_only_inputs(replay, native)


def dropout_scaling_call(replay: Replay) -> Call | None:
    """Return the deterministic call that remains of a dropout once its mask is known.

    Return None for any other random call, and for a dropout whose layout is wrong.
    """
    call = replay.call
    if not replay.spec.is_dropout or any(dropout_layout_errors(replay)):
        return None
    (dropped, mask), rate = call.result, replay.arguments["p"]
    arguments = {"grad_output": _dropout_input(replay), "mask": mask, "scale": 1 / (1 - rate) if rate < 1 else 0.0}
    mutated = dict.fromkeys(["grad_output"], *call.mutated.values()) if call.mutated else {}
    return replace(call, op=DROPOUT_SCALING, arguments=arguments, result=dropped, mutated=mutated)


def export_random(replay: Replay) -> ExpectedDraw | None:
    """Describe a correct first output of a Bernoulli draw or a dropout, for a reproducer. Return None for other draws.

    Dropout's output shows which elements were kept, whatever form its mask has.
    """
    got, arguments, draw = returned_output(replay, 0).got, replay.fp64_arguments(), replay.spec.draw
    if replay.spec.is_dropout and arguments["p"] < 1:
        source = to_fp64(_dropout_input(replay).tensor())
        counted, probability = source.isfinite() & (source != 0), 1 - arguments["p"]
        scaled = source / probability
        # The scale is rounded too.
        allowed = 2 * OUTPUT_ULPS * ulp(scaled.abs().nan_to_num(0), got.dtype)
        kept = ExpectedValues(scaled, allowed.masked_fill(~scaled.to(got.dtype).isfinite(), torch.inf))
    elif draw is not None and draw.distribution is Distribution.BERNOULLI:
        counted, kept = torch.ones(got.shape, dtype=torch.bool), None
        probability = arguments["p"] if "p" in arguments else arguments["self"]
    else:
        return None
    count, margin = expected_ones(torch.as_tensor(probability, dtype=torch.float64) * counted, got.dtype)
    return ExpectedDraw(counted, count, margin, kept)


def _dropout_input(replay: Replay) -> TensorSnapshot:
    return next(iter(replay.tensors.values()))


def _check_dropout_mask(replay: Replay) -> OutputResult:
    mask = returned_output(replay, 1)
    mask = replace(mask, got=unpack_mask(mask.got, _dropout_input(replay).shape))

    def find_problem() -> str:
        requested, *rounded = _keep_probabilities(replay)
        problem = check_bernoulli(mask.got, {"p": requested})
        return problem if problem and all(check_bernoulli(mask.got, {"p": each}) for each in rounded) else ""

    return _verdict(replay, mask, find_problem)


def _keep_probabilities(replay: Replay) -> list[float]:
    """Return the requested probability of keeping an element, and then others that are correct too.

    An NPU may round that probability, or the dropout rate, to bf16 before it draws.
    """
    rate = replay.arguments["p"]
    if replay.call.device.type != "npu":
        return [1 - rate]
    kept, dropped = torch.tensor([1 - rate, rate], dtype=torch.float64).bfloat16().tolist()
    return [1 - rate, *(probability for probability in (kept, 1 - dropped) if 0 < probability < 1)]


def _verdict(replay: Replay, output: Output, find_problem: Callable[[], str]) -> OutputResult:
    """Return the verdict of the distribution's test, and then of the comparison with the previous draw."""
    if not output.got.numel():
        return output.verdict(Status.PASS, RuleName.RANDOM)
    if problem := find_problem():
        return output.verdict(Status.ERROR, RuleName.RANDOM, problem)
    if (repeat := _repeat_of_previous_draw(replay, output.got)) is None:
        return output.verdict(Status.PASS, RuleName.RANDOM)
    is_whole_run = repeat.share > _WHOLE_RUN
    numbers = "its random numbers" if is_whole_run else f"about {round(repeat.share, 1):.0%} of its random numbers"
    shares = f"it shares {numbers} with the draw before"
    if not is_whole_run and _is_vectorized_cuda_dropout(replay):
        note = f"{shares}, as torch's own 16-bit CUDA dropout does; each mask is right"
        return output.verdict(Status.PASS, RuleName.RANDOM, note)
    shifted = f", shifted by {abs(repeat.shift):,} elements" if repeat.shift else ""
    message = f"{shares}{shifted}: the generator advances too little"
    return output.verdict(Status.ERROR if is_whole_run else Status.WARNING, RuleName.RANDOM, message)


def _is_vectorized_cuda_dropout(replay: Replay) -> bool:
    """Return whether this is torch's kernel whose threads draw 8 numbers while the generator advances by 4."""
    is_cuda_dropout = replay.call.device.type == "cuda" and replay.spec.is_dropout
    return is_cuda_dropout and is_low_precision(_dropout_input(replay).dtype)


def _repeat_of_previous_draw(replay: Replay, drawn: Tensor) -> Repeat | None:
    previous = replay.call.previous_draw
    if previous is None or drawn.is_complex() or previous.dtype.is_complex or not previous.nbytes:
        return None
    # With a tensor of probabilities or means, two correct draws are correlated.
    if replay.tensors.keys() - replay.written - {"input"} and not replay.spec.has(OpFlag.SHAPE_ONLY_INPUT):
        return None

    def elements(draw: TensorSnapshot) -> Tensor:
        values = draw.values.to(drawn.device)
        is_packed = replay.spec.is_dropout and drawn.dtype == torch.bool and values.dtype == torch.uint8
        return unpack_mask(values, (8 * len(values),)) if is_packed and len(values) % 16 == 0 else values

    earlier = elements(previous)
    later = drawn if replay.call.draw_start is None else elements(replay.call.draw_start)
    flat = later.flatten()
    if earlier.shape == flat.shape and torch.equal(earlier.double(), flat.double()):
        # A draw that is too short for a correlation may still be too unlikely to come twice.
        frequencies = flat.double().unique(return_counts=True)[1] / len(flat)
        if -len(flat) * frequencies.square().sum().log() > 2 * LOG_ODDS:
            return Repeat(0, 1.0)
    return find_repeat(later, earlier)
