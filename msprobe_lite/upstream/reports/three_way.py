"""Computes three-way verdicts from an NPU's and a GPU's two-way details, like upstream's `api_precision_compare`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from msprobe_lite.compare.standards.metrics import LIMITS
from msprobe_lite.compare.standards.three_way import STANDARDS, apply_standard, failed_tests, standard_for_dtype
from msprobe_lite.operators.upstream_standards import standard_for
from msprobe_lite.records.result import StandardResult, Status
from msprobe_lite.report.csv.headers import STANDARD_LABELS
from msprobe_lite.upstream.reports.read_details import DetailsRow

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
# Where upstream measures small values against 1e-16: the figure, by standard and dtype.
_TOO_STRICT = {
    ("absolute_threshold", torch.bfloat16): "abs_fail_rate",
    ("benchmark", torch.bfloat16): "small_fail_rate",
    ("benchmark", torch.float16): "small_fail_rate",
}
# In a sorted file, each row is tried with all the GPU's rows of its name, up to this many.
_MAX_PARTNERS = 64
_SORTED = (
    "its name repeats and the rows were sorted, so its row in the GPU's file is not known; "
    "join the files as they were written"
)


class Verdict(NamedTuple):
    """The three-way verdict on one output."""

    status: Status
    message: str = ""
    standard: StandardResult | None = None
    # It has no verdict only because the GPU's file has no matching row.
    lacks_partner: bool = False
    # It is empty or None, so skipping it leaves nothing unchecked.
    has_no_values: bool = False


class JoinedRow(NamedTuple):
    """A row of the NPU's file, with its verdict."""

    row: DetailsRow
    # How often its name came before, since an online run numbers its calls from 0 in each step.
    occurrence: int
    verdict: Verdict


def _with_occurrences(rows: Iterable[DetailsRow]) -> Iterator[tuple[tuple[str, int], DetailsRow]]:
    seen = Counter[str]()
    for row in rows:
        yield (name := row.name.lower(), seen[name]), row
        seen[name] += 1


def join_rows(npu: Sequence[DetailsRow], gpu: Sequence[DetailsRow]) -> tuple[list[JoinedRow], list[DetailsRow]]:
    """Pair the rows by name and check each pair. Also return the rows that only the GPU's file has."""
    npu, gpu = _by_step(npu), _by_step(gpu)
    partners = dict(_with_occurrences(gpu))
    same_name = defaultdict(list)
    if _was_sorted(npu) or _was_sorted(gpu):
        for (name, _), row in partners.items():
            same_name[name].append(row)
    repeats = Counter(row.name.lower() for row in npu)
    joined = []
    for (name, occurrence), row in _with_occurrences(npu):
        verdict, others = _verdict(row, partners.pop((name, occurrence), None)), same_name.get(name, [])
        # With fewer rows on the GPU, this one may have had no partner.
        if others and _depends_on_partner(row, [*others, None] if repeats[name] > len(others) else others):
            verdict = Verdict(Status.SKIP, _SORTED, lacks_partner=True)
        joined.append(JoinedRow(row, occurrence, verdict))
    return joined, list(partners.values())


def _was_sorted(rows: Sequence[DetailsRow]) -> bool:
    """Return whether the rows were reordered. As written, steps follow each other and no name repeats in a step."""
    names = [row.name.lower() for row in rows]
    steps, seen = 1, set[str]()
    for name in names:
        if name in seen:
            steps, seen = steps + 1, set()
        seen.add(name)
    return steps > max(Counter(names).values())


def _by_step(rows: Sequence[DetailsRow]) -> Sequence[DetailsRow]:
    """Undo a sort, if the file has our `TracedCall` column and that tells the rows of one name apart."""
    keys = [(row.name.lower(), row.step) for row in rows]
    is_needed = len({name for name, _ in keys}) < len(keys) == len(set(keys))
    return sorted(rows, key=lambda row: row.step or 0) if is_needed else rows


def _depends_on_partner(row: DetailsRow, partners: Sequence[DetailsRow | None]) -> bool:
    if len(partners) > _MAX_PARTNERS:
        return True
    return len(partners) > 1 and len({_verdict(row, partner).status for partner in partners}) > 1


def _verdict(npu: DetailsRow, gpu: DetailsRow | None) -> Verdict:
    if not npu.figures and (npu.status is Status.SKIP or 0 in npu.shape):
        has_no_values = 0 in npu.shape or "output is none" in npu.message.lower()
        return Verdict(Status.SKIP, "it is empty" if 0 in npu.shape else npu.message, has_no_values=has_no_values)
    if not npu.figures:
        return _without_figures(npu, gpu)
    dtype = _DTYPES.get(npu.dtype, torch.int64)  # a Python value is compared for equality too
    if not (assigned := standard_for_dtype(standard_for(f"aten.{npu.api}"), dtype)):
        return Verdict(Status.SKIP, f"upstream has no standard for {npu.dtype.removeprefix('torch.')}")
    # Other releases assign other standards, and the figures show which.
    candidates = (assigned, *STANDARDS) if dtype in LIMITS else (assigned,)
    if not (name := next((name for name in candidates if _has_figures(npu, name)), None)):
        return _without_figures(npu, gpu)
    mismatch = _mismatch_reason(npu, gpu, name)
    if mismatch and STANDARDS[name].needs_peer:
        return Verdict(Status.SKIP, mismatch, lacks_partner=True)
    return _apply_standard(name, dtype, npu, None if mismatch else gpu)


def _has_figures(row: DetailsRow, standard: str) -> bool:
    return all(figure in row.figures for figure in STANDARDS[standard].needs)


def _mismatch_reason(npu: DetailsRow, gpu: DetailsRow | None, standard: str) -> str:
    if gpu is None:
        return "the GPU's file has no such row"
    if not _has_figures(gpu, standard):
        return f"the GPU's row lacks the figures of the {STANDARD_LABELS[standard].en} standard"
    if (npu.dtype, npu.shape) != (gpu.dtype, gpu.shape):
        return f"it is {npu.dtype} {npu.shape}, but on the GPU {gpu.dtype} {gpu.shape}, so that is another call"
    return ""


def _without_figures(npu: DetailsRow, gpu: DetailsRow | None) -> Verdict:
    """Return the verdict on a row without figures.

    Upstream refuses some dtypes and kinds of output on every device. A wrong shape is an error of the NPU alone.
    """
    if not npu.is_ours and npu.dtype in ("torch.int8", "torch.int16") and "cannot compare" in npu.message:
        return Verdict(Status.SKIP, f"upstream did not measure it, as it is {npu.dtype.removeprefix('torch.')}")
    if npu.status is Status.ERROR and gpu and gpu.status is Status.ERROR and not gpu.figures and not npu.is_ours:
        return Verdict(Status.SKIP, f"it was measured on neither device: {npu.message}")
    return Verdict(npu.status, "; ".join(filter(None, ["no figures, so its two-way status stands", npu.message])))


def _is_finite(row: DetailsRow) -> bool:
    return all(math.isfinite(row.figures.get(figure, 0)) for figure in ("cosine", "max_abs"))


def _apply_standard(name: str, dtype: torch.dtype, npu: DetailsRow, gpu: DetailsRow | None) -> Verdict:
    """Return the verdict of one standard.

    Upstream's bugs affect the figures in its files. They are corrected here, as far as the two rows allow.
    """
    own, peers = dict(npu.figures), gpu.figures if gpu else {}
    strict = None if npu.is_ours else _TOO_STRICT.get((name, dtype))
    if strict and own.get("max_abs", math.inf) <= LIMITS[dtype].atol:
        own[strict] = 0.0
    standard = apply_standard(name, dtype, own, peers)
    failed = failed_tests(name, standard.tests)
    failure = f"fails upstream's {STANDARD_LABELS[name].en} standard ({', '.join(failed)})"
    plain = Verdict(Status.PASS, "", standard) if standard.passed else Verdict(Status.ERROR, failure, standard)
    if npu.is_ours or not gpu:
        return plain
    if name == "benchmark" and not _is_finite(npu) and _is_finite(gpu) and "nonfinite_fail_rate" not in peers:
        tests = standard.tests | {"nonfinite_fail_rate": False}
        message = "it has a NaN or an infinity where the reference and the GPU have none"
        return Verdict(Status.ERROR, message, StandardResult(name, False, standard.figures, tests))
    if name == "binary" and failed and not _is_finite(npu) and not _is_finite(gpu):
        if own["mismatch_rate"] == peers["mismatch_rate"]:
            return _pass_with_reason(standard, "the GPU has as many mismatches, and upstream counts every NaN as one")
    elif strict and failed == [strict]:
        # Both rates are often 1, which does not show how far off the values are.
        if own[strict] <= peers[strict] and own.get("max_abs", math.inf) <= 2 * peers.get("max_abs", 0):
            return _pass_with_reason(standard, "upstream held its small values to 1e-16, which the GPU misses as often")
        return Verdict(Status.WARNING, f"{failure}, but by a tolerance of 1e-16 that rounding alone exceeds", standard)
    return plain


def _pass_with_reason(standard: StandardResult, reason: str) -> Verdict:
    tests = standard.tests | dict.fromkeys(failed_tests(standard.name, standard.tests), True)
    return Verdict(Status.PASS, reason, StandardResult(standard.name, True, standard.figures, tests))


class CallVerdict(NamedTuple):
    """The verdicts on one call."""

    call: str
    # The worst verdict on its outputs, for forward and for backward.
    worst: dict[str, Verdict]

    @property
    def verdict(self) -> Verdict:
        """The worse verdict of forward and backward."""
        return max(self.worst.values(), key=lambda verdict: verdict.status)


def group_by_call(rows: Iterable[JoinedRow]) -> list[CallVerdict]:
    """Combine the verdicts on outputs into one entry for each call."""
    calls: dict[tuple[str, int], CallVerdict] = {}
    for row, occurrence, verdict in rows:
        worst = calls.setdefault((row.call.lower(), occurrence), CallVerdict(row.call, {})).worst
        if row.direction not in worst or verdict.status > worst[row.direction].status:
            worst[row.direction] = verdict
    return list(calls.values())
