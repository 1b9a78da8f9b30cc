"""Upstream's `api_precision_compare`: the three-way verdict, from the two-way details of an NPU and of a GPU."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from msprobe_lite.compare.metrics import LIMITS
from msprobe_lite.compare.standards import STANDARDS, applicable, decide, failed_tests
from msprobe_lite.operators.standards import standard_for
from msprobe_lite.records.result import StandardResult, Status
from msprobe_lite.report.headers import STANDARD_LABELS
from msprobe_lite.upstream.details_file import Row

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
# Where upstream measures small values against 1e-16: the figure, by standard and dtype.
_TOO_STRICT = {
    ("absolute_threshold", torch.bfloat16): "abs_fail_rate",
    ("benchmark", torch.bfloat16): "small_fail_rate",
    ("benchmark", torch.float16): "small_fail_rate",
}
# In a sorted file, each row is tried with all the GPU's rows of its name, up to this many.
_MOST_PARTNERS = 64
_SORTED = (
    "its name repeats and the rows were sorted, so its row in the GPU's file is not known; "
    "join the files as they were written"
)


class Verdict(NamedTuple):
    status: Status
    message: str = ""
    standard: StandardResult | None = None
    # It would have a verdict, had the GPU's file a row that fits.
    lacks_partner: bool = False
    # It is empty or None, so skipping it leaves nothing unchecked.
    has_no_values: bool = False


class Joined(NamedTuple):
    row: Row
    # How often its name came before, since the names of an online run start anew in each step.
    turn: int
    verdict: Verdict


def _with_turns(rows: Iterable[Row]) -> Iterator[tuple[tuple[str, int], Row]]:
    seen = Counter[str]()
    for row in rows:
        yield (name := row.name.lower(), seen[name]), row
        seen[name] += 1


def join_rows(npu: Sequence[Row], gpu: Sequence[Row]) -> tuple[list[Joined], list[Row]]:
    """Pair the rows by name, and judge each. Also returns the GPU's rows that the NPU lacks."""
    npu, gpu = _by_step(npu), _by_step(gpu)
    partners = dict(_with_turns(gpu))
    namesakes = defaultdict(list)
    if _was_sorted(npu) or _was_sorted(gpu):
        for (name, _), row in partners.items():
            namesakes[name].append(row)
    repeats = Counter(row.name.lower() for row in npu)
    joined = []
    for (name, turn), row in _with_turns(npu):
        verdict, others = _verdict(row, partners.pop((name, turn), None)), namesakes.get(name, [])
        # With fewer rows on the GPU, this one may have had no partner.
        if others and _depends_on_partner(row, [*others, None] if repeats[name] > len(others) else others):
            verdict = Verdict(Status.SKIP, _SORTED, lacks_partner=True)
        joined.append(Joined(row, turn, verdict))
    return joined, list(partners.values())


def _was_sorted(rows: Sequence[Row]) -> bool:
    """As written, a file is one step after another, and no name comes twice in a step. Returns whether it is not."""
    names = [row.name.lower() for row in rows]
    steps, seen = 1, set[str]()
    for name in names:
        if name in seen:
            steps, seen = steps + 1, set()
        seen.add(name)
    return steps > max(Counter(names).values())


def _by_step(rows: Sequence[Row]) -> Sequence[Row]:
    """Undo a sort, if the file has our `Step` column and that tells the rows of one name apart."""
    keys = [(row.name.lower(), row.step) for row in rows]
    is_needed = len({name for name, _ in keys}) < len(keys) == len(set(keys))
    return sorted(rows, key=lambda row: row.step or 0) if is_needed else rows


def _depends_on_partner(row: Row, partners: Sequence[Row | None]) -> bool:
    if len(partners) > _MOST_PARTNERS:
        return True
    return len(partners) > 1 and len({_verdict(row, partner).status for partner in partners}) > 1


def _verdict(npu: Row, gpu: Row | None) -> Verdict:
    if not npu.figures and (npu.status is Status.SKIP or 0 in npu.shape):
        has_no_values = 0 in npu.shape or "output is none" in npu.message.lower()
        return Verdict(Status.SKIP, "it is empty" if 0 in npu.shape else npu.message, has_no_values=has_no_values)
    if not npu.figures:
        return _without_figures(npu, gpu)
    dtype = _DTYPES.get(npu.dtype, torch.int64)  # a Python value is compared for equality too
    if not (assigned := applicable(standard_for(f"aten.{npu.api}"), dtype)):
        return Verdict(Status.SKIP, f"upstream has no standard for {npu.dtype.removeprefix('torch.')}")
    # Other releases assign other standards, and the figures show which.
    fitting = (assigned, *STANDARDS) if dtype in LIMITS else (assigned,)
    if not (name := next((name for name in fitting if _has_figures(npu, name)), None)):
        return _without_figures(npu, gpu)
    misfit = _misfit(npu, gpu, name)
    if misfit and STANDARDS[name].needs_peer:
        return Verdict(Status.SKIP, misfit, lacks_partner=True)
    return _decided(name, dtype, npu, None if misfit else gpu)


def _has_figures(row: Row, standard: str) -> bool:
    return all(figure in row.figures for figure in STANDARDS[standard].needs)


def _misfit(npu: Row, gpu: Row | None, standard: str) -> str:
    if gpu is None:
        return "the GPU's file has no such row"
    if not _has_figures(gpu, standard):
        return f"the GPU's row lacks the figures of the {STANDARD_LABELS[standard].en} standard"
    if (npu.dtype, npu.shape) != (gpu.dtype, gpu.shape):
        return f"it is {npu.dtype} {npu.shape}, but on the GPU {gpu.dtype} {gpu.shape}, so that is another call"
    return ""


def _without_figures(npu: Row, gpu: Row | None) -> Verdict:
    """Upstream refuses some dtypes and kinds of output on every device alike. A wrong shape is the NPU's own."""
    if not npu.is_ours and npu.dtype in ("torch.int8", "torch.int16") and "cannot compare" in npu.message:
        return Verdict(Status.SKIP, f"upstream did not measure it, as it is {npu.dtype.removeprefix('torch.')}")
    if npu.status is Status.ERROR and gpu and gpu.status is Status.ERROR and not gpu.figures and not npu.is_ours:
        return Verdict(Status.SKIP, f"it was measured on neither device: {npu.message}")
    return Verdict(npu.status, "; ".join(filter(None, ["no figures, so its two-way status stands", npu.message])))


def _is_finite(row: Row) -> bool:
    return all(math.isfinite(row.figures.get(figure, 0)) for figure in ("cosine", "max_abs"))


def _decided(name: str, dtype: torch.dtype, npu: Row, gpu: Row | None) -> Verdict:
    """Upstream's bugs are in its figures. They are undone here, as far as the rest of the two rows allows."""
    own, peers = dict(npu.figures), gpu.figures if gpu else {}
    strict = None if npu.is_ours else _TOO_STRICT.get((name, dtype))
    if strict and own.get("max_abs", math.inf) <= LIMITS[dtype].atol:
        own[strict] = 0.0
    standard = decide(name, dtype, own, peers)
    failed = failed_tests(name, standard.tests)
    words = f"fails upstream's {STANDARD_LABELS[name].en} standard ({', '.join(failed)})"
    plain = Verdict(Status.PASS, "", standard) if standard.passed else Verdict(Status.ERROR, words, standard)
    if npu.is_ours or not gpu:
        return plain
    if name == "benchmark" and not _is_finite(npu) and _is_finite(gpu) and "nonfinite_fail_rate" not in peers:
        tests = standard.tests | {"nonfinite_fail_rate": False}
        message = "it has a NaN or an infinity where the reference and the GPU have none"
        return Verdict(Status.ERROR, message, StandardResult(name, False, standard.figures, tests))
    if name == "binary" and failed and not _is_finite(npu) and not _is_finite(gpu):
        if own["mismatch_rate"] == peers["mismatch_rate"]:
            return _excused(standard, "the GPU has as many mismatches, and upstream counts every NaN as one")
    elif strict and failed == [strict]:
        # Both rates are often 1, which says nothing of how far off the values are.
        if own[strict] <= peers[strict] and own.get("max_abs", math.inf) <= 2 * peers.get("max_abs", 0):
            return _excused(standard, "upstream held its small values to 1e-16, which the GPU misses as often")
        return Verdict(Status.WARNING, f"{words}, but by a tolerance of 1e-16 that rounding alone exceeds", standard)
    return plain


def _excused(standard: StandardResult, why: str) -> Verdict:
    tests = standard.tests | dict.fromkeys(failed_tests(standard.name, standard.tests), True)
    return Verdict(Status.PASS, why, StandardResult(standard.name, True, standard.figures, tests))


class CallVerdict(NamedTuple):
    call: str
    # By direction, the worst of its outputs.
    worst: dict[str, Verdict]

    @property
    def verdict(self) -> Verdict:
        return max(self.worst.values(), key=lambda verdict: verdict.status)


def by_call(rows: Iterable[Joined]) -> list[CallVerdict]:
    calls: dict[tuple[str, int], CallVerdict] = {}
    for row, turn, verdict in rows:
        worst = calls.setdefault((row.call.lower(), turn), CallVerdict(row.call, {})).worst
        if row.direction not in worst or verdict.status > worst[row.direction].status:
            worst[row.direction] = verdict
    return list(calls.values())
