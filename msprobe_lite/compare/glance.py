"""Passes a call that is plainly right, with one wait for the device. Any doubt leaves it to the full rules."""

from collections.abc import Callable

import torch
from torch import Tensor

from msprobe_lite.compare import exact as exactness
from msprobe_lite.compare import floating
from msprobe_lite.compare.bound import Bound
from msprobe_lite.compare.numbers import is_inexact, widen
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.policy import standard_of
from msprobe_lite.compare.pooled import Pool, pooled_doubt
from msprobe_lite.compare.readout import Readout
from msprobe_lite.compare.replay import Outcome, Replay
from msprobe_lite.compare.sensitivity import Sensitivities
from msprobe_lite.operators.kinds import CASTS
from msprobe_lite.operators.names import family
from msprobe_lite.records.result import OutputResult, Status

# Gives the verdict, or None if there is a doubt.
Glimpse = Callable[[], OutputResult | None]


def at_a_glance(
    replay: Replay, outputs: list[Output], expected: Outcome, exact: bool, sensitivities: Sensitivities
) -> list[OutputResult] | None:
    """`outputs` are real tensors of the right layout, and take it that no argument is written but as declared."""
    readout = Readout()
    unwritten = [label for label in replay.tensors if label not in replay.written]
    if any(expected[label].shape != replay.tensors[label].shape for label in unwritten):
        return None
    writes = [_differs(replay, label, expected[label], readout) for label in unwritten]
    glimpses = [
        _exactly(replay, output, exact, readout)
        if exact or not is_inexact(output.got.dtype)
        else _within_bound(replay, output, sensitivities, readout)
        for output in outputs
    ]
    if any(written() for written in writes):
        return None
    verdicts = [verdict for glimpse in glimpses if (verdict := glimpse())]
    return verdicts if len(verdicts) == len(glimpses) else None


def _differs(replay: Replay, label: str, after: Tensor, readout: Readout) -> Callable[[], bool]:
    before = replay.on(replay.tensors[label], after.device).to(after.dtype)
    if after.is_cpu:
        return lambda: not torch.equal(before, after)
    return readout.later((before != after).any())


def _exactly(replay: Replay, output: Output, exact: bool, readout: Readout) -> Glimpse:
    got, expected = output.got, replay.value(replay.peer, output.label)
    unequal = got != (expected.to(got.dtype) if is_inexact(got.dtype) else expected)
    if is_inexact(got.dtype) and family(replay.call.op) in CASTS:
        unequal |= got.isinf()  # an overflow may begin here
    differs, standard = readout.later(unequal.any()), standard_of(replay, output, exact, readout)
    return lambda: None if differs() else output.verdict(Status.PASS, exactness.RULE, standard=standard())


def _within_bound(replay: Replay, output: Output, sensitivities: Sensitivities, readout: Readout) -> Glimpse:
    got, reference = widen(output.got), widen(replay.value(replay.wide, output.label))
    bound = Bound(replay, output, reference, sensitivities)
    error, allowed = (got - reference).abs_(), bound.allowed(0)
    largest, used = readout.later(error.max()), readout.later((error / allowed).max())
    doubt = pooled_doubt(Pool(replay, output, got, reference, allowed, bound), error, readout)
    standard = standard_of(replay, output, False, readout)

    def verdict() -> OutputResult | None:
        if not used() <= floating.NEARLY_USED_UP or doubt():
            return None
        return output.verdict(Status.PASS, floating.RULE, max_error=largest(), bound_used=used(), standard=standard())

    return verdict
