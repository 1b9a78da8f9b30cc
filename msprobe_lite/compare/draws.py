"""The rule for random operators: the right distribution, no repeats, and what must hold given the draw."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from msprobe_lite.bench_functions.dropout import unpacked
from msprobe_lite.compare.distributions import LOG_ODDS, TESTS, coin_flips
from msprobe_lite.compare.echoes import Echo, echo
from msprobe_lite.compare.exact import judge_unchanged
from msprobe_lite.compare.numbers import widen
from msprobe_lite.compare.outputs import Output, layout_mismatch, spoiled_inputs
from msprobe_lite.compare.replay import CannotJudge, Replay, output_label
from msprobe_lite.operators.names import family
from msprobe_lite.records.call import Call, Snapshot, leaves, map_leaves
from msprobe_lite.records.result import OutputResult, SkipCause, Status

RULE = "random"
DROPOUTS = ("native_dropout", "npu::_npu_dropout")
# A stretch that comes again whole is wrong. Interleaved sharing is a Warning, because it is no fault of a port:
# torch's own 16-bit CUDA dropout shares every other group of four numbers.
_WHOLE_STRETCH = 0.75


def judge_random(replay: Replay) -> tuple[list[OutputResult], Call | None]:
    """The verdict on the draw, and the deterministic call that remains once the draw is known."""
    name = family(replay.call.op)
    if name in DROPOUTS:
        return _dropout(replay)
    if name not in TESTS:
        hidden = replay.arguments.keys() & {"dropout_p", "dropout", "keep_prob"}
        raise CannotJudge(
            "its dropout mask comes from the device's generator and is not returned"
            if hidden
            else "it is random, and there is no rule for its distribution",
            SkipCause.NO_REFERENCE,
        )
    given = map_leaves(
        lambda value: widen(value.tensor().to(replay.device)) if isinstance(value, Snapshot) else value,
        replay.arguments,
    )
    output = Output(output_label(0), next(leaves(replay.call.result))[1].tensor().to(replay.device))
    # A draw of our own shows the shape and the dtype, and which arguments may be written.
    own = replay.native
    if own and (mismatch := layout_mismatch(output, own[output.label], own[output.label].dtype)):
        return [output.verdict(Status.ERROR, "layout", mismatch)], None
    spoiled = [judge_unchanged(replay, argument) for argument in spoiled_inputs(replay, own)] if own else []
    return [_verdict(replay, output, lambda: TESTS[name](output.got, given, name)), *spoiled], None


def _dropout(replay: Replay) -> tuple[list[OutputResult], Call]:
    call, rate = replay.call, replay.arguments["p"]
    dropped, mask = call.result
    source = next(iter(replay.tensors.values()))
    output = Output(output_label(1), unpacked(mask.tensor().to(replay.device), source.shape))
    arguments = {"grad_output": source, "mask": mask, "scale": 1 / (1 - rate) if rate < 1 else 0.0}
    changed = dict.fromkeys(["grad_output"], *call.changed.values()) if call.changed else {}
    scaling = replace(
        call, op="aten.native_dropout_backward.default", arguments=arguments, result=dropped, changed=changed
    )
    return [_verdict(replay, output, lambda: coin_flips(output.got, {"p": 1 - rate}))], scaling


def _verdict(replay: Replay, output: Output, test: Callable[[], str]) -> OutputResult:
    if output.got.numel() and (fault := test()):
        return output.verdict(Status.ERROR, RULE, fault)
    if not output.got.numel() or (found := _shared_with_earlier(replay, output.got)) is None:
        return output.verdict(Status.PASS, RULE)
    whole, where = found.share > _WHOLE_STRETCH, f", shifted by {abs(found.shift):,} elements" if found.shift else ""
    which = "its random numbers" if whole else f"about {round(found.share, 1):.0%} of its random numbers"
    message = f"it shares {which} with the draw before{where}: the generator advances too little"
    return output.verdict(Status.ERROR if whole else Status.WARNING, RULE, message)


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
