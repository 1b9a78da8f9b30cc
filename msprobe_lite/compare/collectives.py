"""Judges a collective from the shares of all its members."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import chain, islice

import torch
from msgspec.structs import replace
from torch import Tensor

from msprobe_lite.compare.messages import show
from msprobe_lite.compare.numbers import is_inexact, rounded, same, ulp, unit_roundoff, widen
from msprobe_lite.compare.replay import CannotJudge
from msprobe_lite.operators.collectives import HEARS_FROM_EACH, SENDS_TO_EACH, UNKNOWN_REDUCTION
from msprobe_lite.operators.windows import rotating_spans
from msprobe_lite.records.call import Call, short_name
from msprobe_lite.records.origin import Share
from msprobe_lite.records.result import OutputResult, Status

RULE, _LABEL = "collective", "output 0"

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda parts: parts.any(0) if parts.dtype == torch.bool else parts.sum(0, dtype=parts.dtype),
    "avg": lambda parts: parts.mean(0),
    "product": lambda parts: parts.all(0) if parts.dtype == torch.bool else parts.prod(0, dtype=parts.dtype),
    "min": lambda parts: parts.amin(0),
    "max": lambda parts: parts.amax(0),
    "band": lambda parts: reduce(torch.bitwise_and, parts),
    "bor": lambda parts: reduce(torch.bitwise_or, parts),
    "bxor": lambda parts: reduce(torch.bitwise_xor, parts),
}


def judge_members(calls: Sequence[Call]) -> list[OutputResult]:
    """`calls` and the verdicts are in the group's order."""
    share = _common_share(calls)
    sent = [_segments(call.arguments["sent"].tensor(), call.arguments["sent_lengths"], share) for call in calls]
    if share.reduction == UNKNOWN_REDUCTION:
        best, verdicts, dues = _best_fit(calls, sent, share)
        verdicts = _with_note(verdicts, f"this torch does not reveal the reduction, and `{best}` fits best")
    else:
        verdicts, dues = _judged(calls, sent, share)
        if share.reduction and any(verdict.outside for verdict in verdicts):
            best, others, _ = _best_fit(calls, sent, share)
            # Such a fit also shows that the records are of one collective.
            if not any(verdict.outside for verdict in others):
                return _with_note(verdicts, f"it computed `{best}`, and was asked for `{share.reduction}`")
    if len(calls) > 1 and _may_be_strangers(calls, verdicts, dues):
        raise CannotJudge("its members' records hardly fit each other, and may be of different collectives")
    return verdicts


def _with_note(verdicts: list[OutputResult], note: str) -> list[OutputResult]:
    return [replace(each, message=f"{each.message}; {note}") if each.outside else each for each in verdicts]


def _best_fit(
    calls: Sequence[Call], sent: list[Sequence[Tensor]], share: Share
) -> tuple[str, list[OutputResult], list[Tensor]]:
    """Returns the reduction that leaves the fewest elements wrong, and what `_judged` returns for it."""
    reductions = _possible_reductions(sent[0][0].dtype)
    trials = ((name, *_judged(calls, sent, replace(share, reduction=name))) for name in reductions)
    return min(trials, key=lambda trial: sum(verdict.outside for verdict in trial[1]))


def _common_share(calls: Sequence[Call]) -> Share:
    """One member that knows the reduction is enough."""
    shares = [call.share for call in calls if call.share]
    known = next((share for share in shares if share.reduction != UNKNOWN_REDUCTION), shares[0])
    if any(call.share not in (known, replace(known, reduction=UNKNOWN_REDUCTION)) for call in calls):
        raise CannotJudge("its members disagree on what it does")
    return known


def _possible_reductions(dtype: torch.dtype) -> tuple[str, ...]:
    if dtype.is_complex:
        return ("sum", "avg")
    return ("sum", "max", "min", "product", *(("avg",) if is_inexact(dtype) else ("band", "bor", "bxor")))


def _judged(
    calls: Sequence[Call], sent: list[Sequence[Tensor]], share: Share
) -> tuple[list[OutputResult], list[Tensor]]:
    """Returns each member's verdict, and the values that it should have received."""
    # Without segments for each, all members are owed the same.
    common = None if share.pattern in SENDS_TO_EACH else _owed(sent, 0, share)
    owed = [common or _owed(sent, place, share) for place in range(len(calls))]
    return [_verdict(call, place, owed[place], share) for place, call in enumerate(calls)], [due for due, _ in owed]


def _may_be_strangers(calls: Sequence[Call], verdicts: list[OutputResult], dues: list[Tensor]) -> bool:
    """Ranks are matched by counting within a step, which fails if they do not agree on their steps."""
    sequences = {call.arguments.get("sequence") for call in calls}
    if len(sequences) == 1 and None not in sequences:
        return False
    members = zip(calls, verdicts, dues, strict=True)
    heard = [(call.result.tensor(), verdict, due) for call, verdict, due in members if call.result]
    if sum(2 * verdict.outside > len(got) for got, verdict, _ in heard) < max(sum(len(due) > 0 for due in dues) - 1, 1):
        return False
    # The values that are owed, though in other places, can only have come from this collective.
    return not _same_values(torch.cat([got for got, _, _ in heard]), torch.cat([due for _, _, due in heard]))


def _same_values(got: Tensor, due: Tensor) -> bool:
    if got.is_complex() or got.shape != due.shape:
        return False
    ours, theirs = widen(got).sort().values, widen(due).sort().values
    if not is_inexact(got.dtype):
        return torch.equal(ours, theirs)
    return bool((ours - theirs).abs().max() <= 4 * unit_roundoff(got.dtype) * theirs.abs().max())


def _segments(values: Tensor, lengths: list[int], share: Share) -> Sequence[Tensor]:
    return list(values.split([min(length, share.count) for length in lengths]))


def _owed(sent: list[Sequence[Tensor]], place: int, share: Share) -> tuple[Tensor, Tensor | None]:
    """What one member should have heard, and the error allowed unless that is exact."""
    parts = [segments[place] for segments in sent]
    if share.pattern in HEARS_FROM_EACH:
        return torch.cat(parts), None
    if share.pattern == "broadcast":
        return parts[share.root], None
    dtype, stacked = parts[0].dtype, widen(torch.stack(parts))
    if share.reduction not in _REDUCTIONS or (share.reduction == "avg" and not is_inexact(dtype)):
        raise CannotJudge(f"there is no rule for the reduction `{share.reduction}` of {short_name(dtype)}")
    due = _REDUCTIONS[share.reduction](stacked)
    if not is_inexact(dtype):
        return due, None
    if share.reduction in ("min", "max"):
        return due, torch.where(stacked.isnan().any(0), math.inf, 0)  # backends differ on whether a NaN wins
    # A ring rounds its running total at each member, and no total is above the sum of the magnitudes.
    size = due.abs() if share.reduction == "product" else _REDUCTIONS[share.reduction](stacked.abs())
    roundings = min(len(parts), 4 * math.sqrt(len(parts))) + 1
    allowed = 2 * ulp(due.abs().nan_to_num(0), dtype) + roundings * (unit_roundoff(dtype) * size + ulp(size * 0, dtype))
    # Whether a running total overflows depends on the order.
    return due, allowed.masked_fill(~rounded(stacked.abs().sum(0), dtype).isfinite() & due.isfinite(), math.inf)


def _verdict(call: Call, place: int, owed: tuple[Tensor, Tensor | None], share: Share) -> OutputResult:
    if share.pattern == "reduce" and place != share.root:
        return OutputResult(_LABEL, Status.PASS, RULE, "only its root has an output")
    if call.result is None:
        return OutputResult(_LABEL, Status.SKIP, RULE, "its output was not known to be ready while we could read it")
    got, (due, allowed), lengths = call.result.tensor(), owed, call.arguments["heard_lengths"]
    figures = {"dtype": short_name(got.dtype), "shape": (sum(lengths),)}
    if got.shape != due.shape:
        message = "its members disagree on the lengths of its segments"
        return OutputResult(_LABEL, Status.SKIP, RULE, message, **figures)  # type: ignore[arg-type]
    wrong = ~same(got, due)
    if allowed is not None:
        wrong &= ~((widen(got) - due).abs() <= allowed) & ~(allowed.isinf() & ~(due.isinf() & got.isfinite()))
    if not wrong.any():
        return OutputResult(_LABEL, Status.PASS, RULE, **figures)  # type: ignore[arg-type]
    first, count = int(wrong.byte().argmax()), int(wrong.sum())
    message = (
        f"{count:,} of {len(got):,} checked elements {'is' if count == 1 else 'are'} off, first at "
        f"{_place_of(first, lengths, share)}: got {show(widen(got)[first])}, expected {show(widen(due)[first])} "
        f"from its {len(share.members):,} members{_cause(got, due, wrong)}"
    )
    return OutputResult(_LABEL, Status.ERROR, RULE, message, outside=count, **figures)  # type: ignore[arg-type]


def _place_of(position: int, lengths: list[int], share: Share) -> str:
    for member, length in zip(share.members, lengths, strict=False):
        if position < min(length, share.count):
            index = next(islice(chain(*rotating_spans(length, share.count, share.turn)), position, None))
            return f"[{index}] of what rank {member} sent" if share.pattern in HEARS_FROM_EACH else f"[{index}]"
        position -= min(length, share.count)
    raise CannotJudge("its lengths do not fit its elements")


def _cause(got: Tensor, due: Tensor, wrong: Tensor) -> str:
    if not widen(got)[wrong].any():
        return "; they are all zero"
    return "; the right values are there, in another order" if _same_values(got, due) else ""
