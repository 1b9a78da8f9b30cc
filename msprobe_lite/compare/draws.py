"""The rule for random operators: the right distribution, no repeats, and what must hold given the draw."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from msprobe_lite.bench_functions.dropout import unpacked
from msprobe_lite.bench_functions.registry import HiddenDropout
from msprobe_lite.compare.distributions import LOG_ODDS, TESTS, coin_flips
from msprobe_lite.compare.echoes import Echo, echo
from msprobe_lite.compare.exact import judge_unchanged
from msprobe_lite.compare.layouts import judge_layout
from msprobe_lite.compare.numbers import is_narrow, widen
from msprobe_lite.compare.outputs import Output, layout_mismatch, spoiled_inputs
from msprobe_lite.compare.replay import CannotJudge, Replay, output_label
from msprobe_lite.operators.names import family
from msprobe_lite.records.call import Blank, Call, Snapshot, leaves, map_leaves
from msprobe_lite.records.result import OutputResult, SkipCause, Status

RULE = "random"
DROPOUTS = ("native_dropout", "npu::_npu_dropout")
# A stretch that comes again whole is an error. Sharing of interleaved parts is a Warning.
_WHOLE_STRETCH = 0.75


def judge_random(replay: Replay) -> Iterator[OutputResult]:
    """Judge the draw. For dropout, `scaling_of_dropout` gives the rest of the call."""
    name = family(replay.call.op)
    if name in DROPOUTS:
        yield from list(judge_dropout_layout(replay)) or [_judge_mask(replay)]
        return
    # A draw of our own shows the shape and the dtype, and which arguments may be written.
    own = None if replay.has_reference else replay.native
    if own and (wrong := judge_layout(replay, _output(replay, 0), own)):
        yield wrong
        return
    if name not in TESTS:
        if replay.arguments.keys() & {"dropout_p", "dropout", "keep_prob"}:
            raise HiddenDropout
        raise CannotJudge("it is random, and there is no rule for its distribution", SkipCause.NO_REFERENCE)
    given = map_leaves(
        lambda value: widen(value.tensor().to(replay.device)) if isinstance(value, Snapshot) else value,
        replay.arguments,
    )
    output = _output(replay, 0)
    yield _verdict(replay, output, lambda: TESTS[name](output.got, given, name))
    yield from (judge_unchanged(replay, argument) for argument in spoiled_inputs(replay, own)) if own else ()


def _output(replay: Replay, position: int) -> Output:
    value = [value for _, value in leaves(replay.call.result)][position]
    return Output(output_label(position), replay.on(value) if isinstance(value, Snapshot) else value)


def _source(replay: Replay) -> Snapshot:
    return next(iter(replay.tensors.values()))


def judge_dropout_layout(replay: Replay) -> Iterator[OutputResult]:
    """Yield an error for each output of dropout that does not lie as its input does."""
    if any(isinstance(value, Blank) or (value is None and replay.call.pieces) for value in replay.call.result):
        raise CannotJudge("no slice could be taken from one of its outputs")
    source, dropped, mask = replay.on(_source(replay)), _output(replay, 0), _output(replay, 1)
    due: list[tuple[Output, torch.dtype | None]] = [(dropped, source.dtype)]
    # An NPU packs its mask into bytes, and pads them as it likes.
    in_bytes = isinstance(mask.got, Tensor) and mask.got.dtype == torch.uint8
    if not (in_bytes and mask.got.dim() == 1 and 8 * len(mask.got) >= source.numel()):
        due.append((mask, None if in_bytes else torch.bool))
    for output, dtype in due:
        if mismatch := layout_mismatch(output, source, dtype):
            yield output.verdict(Status.ERROR, "layout", mismatch)


def scaling_of_dropout(replay: Replay) -> Call | None:
    """Return the deterministic call that remains of a dropout once its mask is known."""
    call = replay.call
    if family(call.op) not in DROPOUTS or any(judge_dropout_layout(replay)):
        return None
    (dropped, mask), rate = call.result, replay.arguments["p"]
    arguments = {"grad_output": _source(replay), "mask": mask, "scale": 1 / (1 - rate) if rate < 1 else 0.0}
    changed = dict.fromkeys(["grad_output"], *call.changed.values()) if call.changed else {}
    return replace(
        call, op="aten.native_dropout_backward.default", arguments=arguments, result=dropped, changed=changed
    )


def _judge_mask(replay: Replay) -> OutputResult:
    mask = _output(replay, 1)
    output = replace(mask, got=unpacked(mask.got, _source(replay).shape))

    def fault() -> str:
        asked, *others = _chances_to_keep(replay)
        found = coin_flips(output.got, {"p": asked})
        return found if found and all(coin_flips(output.got, {"p": chance}) for chance in others) else ""

    return _verdict(replay, output, fault)


def _chances_to_keep(replay: Replay) -> list[float]:
    """The chance that was asked for comes first. An NPU may round it, or the rate, to bf16 before it draws."""
    rate = replay.arguments["p"]
    if replay.call.device.type != "npu":
        return [1 - rate]
    kept, dropped = torch.tensor([1 - rate, rate], dtype=torch.float64).bfloat16().tolist()
    return [1 - rate, *(chance for chance in (kept, 1 - dropped) if 0 < chance < 1)]


def _verdict(replay: Replay, output: Output, test: Callable[[], str]) -> OutputResult:
    if output.got.numel() and (fault := test()):
        return output.verdict(Status.ERROR, RULE, fault)
    if not output.got.numel() or (found := _shared_with_earlier(replay, output.got)) is None:
        return output.verdict(Status.PASS, RULE)
    whole, where = found.share > _WHOLE_STRETCH, f", shifted by {abs(found.shift):,} elements" if found.shift else ""
    which = "its random numbers" if whole else f"about {round(found.share, 1):.0%} of its random numbers"
    if not whole and _is_torchs_vectorized_dropout(replay):
        note = f"it shares {which} with the draw before, as torch's own 16-bit CUDA dropout does; each mask is right"
        return output.verdict(Status.PASS, RULE, note)
    message = f"it shares {which} with the draw before{where}: the generator advances too little"
    return output.verdict(Status.ERROR if whole else Status.WARNING, RULE, message)


def _is_torchs_vectorized_dropout(replay: Replay) -> bool:
    """Its threads take 8 random numbers at a time, while the generator advances in steps of 4."""
    call = replay.call
    return call.device.type == "cuda" and family(call.op) == "native_dropout" and is_narrow(_source(replay).dtype)


def _shared_with_earlier(replay: Replay, drawn: Tensor) -> Echo | None:
    earlier = replay.call.earlier_draw
    # Tensors of chances or means make two draws alike with good reason.
    shaped = replay.tensors.keys() - replay.written - {"input"} and not family(replay.call.op).endswith("_like")
    if earlier is None or shaped or drawn.is_complex() or earlier.dtype.is_complex or not earlier.nbytes:
        return None

    def elements(draw: Snapshot) -> Tensor:
        values = draw.values.to(drawn.device)
        packed = drawn.dtype == torch.bool and values.dtype == torch.uint8 and "dropout" in replay.call.op
        return unpacked(values, (8 * len(values),)) if packed and len(values) % 16 == 0 else values

    values = elements(earlier)
    if replay.call.start_of_draw is not None:
        drawn = elements(replay.call.start_of_draw)
    flat = drawn.flatten()
    if values.shape == flat.shape and torch.equal(values.double(), flat.double()):
        # Too short a draw for a correlation may still be too unlikely to come twice.
        shares = flat.double().unique(return_counts=True)[1] / len(flat)
        if -len(flat) * shares.square().sum().log() > 2 * LOG_ODDS:
            return Echo(0, 1.0)
    return echo(drawn, values)
