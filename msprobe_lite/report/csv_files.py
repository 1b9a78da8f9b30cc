"""The two CSV files of one rank. Upstream's columns come first, in its order and encoding; ours follow."""

import csv
import io
import os
from collections.abc import Iterable
from pathlib import Path

from msprobe_lite.records.result import OutputResult, Result, StandardResult, Status
from msprobe_lite.report.scoreboard import rerun_words
from msprobe_lite.report.store import FILE_MODE

UNUSED = " "
_OUR_COLUMNS = ("Step", "Phase", "Module", "Source", "Operator")
RESULT_COLUMNS = ("API Name", "Forward Test Success", "Backward Test Success", "Message", *_OUR_COLUMNS, "Rerun")
# Upstream's header, and the figure of a standard, or the outcome of one of its tests, that stands under it.
_METRIC_COLUMNS = (
    ("小值域错误比值", "figure", "small_fail_rate"),
    ("小值域判定结果", "test", "small_fail_rate"),
    ("均方根误差比值", "figure", "rmse"),
    ("均方根误差判定结果", "test", "rmse"),
    ("相对误差最大值比值", "figure", "max_rel"),
    ("相对误差最大值判定结果", "test", "max_rel"),
    ("相对误差平均值比值", "figure", "mean_rel"),
    ("相对误差平均值判定结果", "test", "mean_rel"),
    ("误差均衡性比值", "figure", "balance"),
    ("误差均衡性判定结果", "test", "balance"),
    ("inf/nan错误率", "figure", "nonfinite_fail_rate"),
    ("inf/nan判定结果", "test", "nonfinite_fail_rate"),
    ("相对误差错误率", "figure", "rel_fail_rate"),
    ("相对误差判定结果", "test", "rel_fail_rate"),
    ("绝对误差错误率", "figure", "abs_fail_rate"),
    ("绝对误差判定结果", "test", "abs_fail_rate"),
    ("二进制一致错误率", "figure", "mismatch_rate"),
    ("二进制一致错误率判定结果", "test", "mismatch_rate"),
    ("ULP误差平均值", "figure", "ulp_mean"),
    ("ULP误差大于阈值占比", "figure", "ulp_share"),
    ("ULP误差大于阈值占比比值", "figure", "ulp_share_ratio"),
    ("ULP误差判定结果", "test", "ulp"),
    ("双千指标", "figure", "within_thousandth"),
    ("双千指标判定结果", "test", "within_thousandth"),
)
_STANDARD_LABELS = {
    "binary": "二进制一致法",
    "absolute_threshold": "绝对阈值法",
    "thousandth": "双千指标法",
    "ulp": "ULP误差比对法",
    "benchmark": "标杆比对法",
    "accumulative_error": "累积误差比对法",
}
DETAILS_COLUMNS = (
    "API Name",
    *(header for header, _, _ in _METRIC_COLUMNS),
    *("比对结果", "比对算法", "Message"),
    *_OUR_COLUMNS,
    *("Output", "Dtype", "Shape", "Rule", "Elements Off", "Max Error", "Bound Used"),
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _text(value: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    value = value.replace("\0", "")
    return f"'{value}" if value.startswith(_FORMULA_STARTS) or value.lstrip().startswith(_FORMULA_STARTS) else value


def _number(value: float | None) -> str:
    return UNUSED if value is None else f"{value:.6g}"


def _our_cells(result: Result) -> list[str]:
    origin = result.origin
    return [
        str(origin.step),
        origin.phase,
        *(_text(cell) or UNUSED for cell in (origin.module, origin.source, result.op)),
    ]


def _metric_cells(standard: StandardResult | None) -> list[str]:
    cells = {}
    if standard:
        cells = {("figure", name): f"{figure:.14f}" for name, figure in standard.figures.items()}
        cells |= {("test", name): "pass" if passed else "error" for name, passed in standard.tests.items()}
    return [cells.get((kind, name), UNUSED) for _, kind, name in _METRIC_COLUMNS]


def result_row(name: str, result: Result) -> list[str]:
    statuses = [UNUSED, result.status.word] if result.origin.phase == "backward" else [result.status.word, UNUSED]
    return [_text(name), *statuses, _text(result.message), *_our_cells(result), rerun_words(result) or UNUSED]


def details_rows(name: str, result: Result) -> Iterable[list[str]]:
    direction = "backward" if result.origin.phase == "backward" else "forward"
    outputs = result.outputs or (OutputResult("", result.status, "", result.message),)
    for position, output in enumerate(outputs):
        judged = output.status is not Status.SKIP
        yield [
            _text(f"{name}.{direction}.output.{position}"),
            *_metric_cells(output.standard),
            output.status.word,
            _STANDARD_LABELS.get(output.standard.name, UNUSED) if output.standard else UNUSED,
            _text(output.message),
            *_our_cells(result),
            *(
                _text(output.label) or UNUSED,
                _text(output.dtype) or UNUSED,
                str(output.shape) if output.dtype else UNUSED,
            ),
            *(_text(output.rule) or UNUSED, str(output.outside) if judged else UNUSED),
            *(_number(output.max_error), _number(output.bound_used)),
        ]


class _GrowingFile:
    """Rows reach the disk whole, in batches. No file stays open, since a job may have a thousand ranks."""

    def __init__(self, path: Path, columns: Iterable[str]) -> None:
        self.path, self._columns = path, columns
        self._draft: Path | None = None
        self.rows: list[Iterable[str]] = []

    def flush(self) -> None:
        """After an `OSError` the file is as it was, and the rows still wait."""
        if not self.rows:
            return
        descriptor = os.open(self._draft or self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, FILE_MODE)
        size = os.fstat(descriptor).st_size
        try:
            text = io.StringIO()
            if not size:
                text.write("\ufeff")
                csv.writer(text).writerow(self._columns)
            csv.writer(text).writerows(self.rows)
            rest = memoryview(text.getvalue().encode(errors="backslashreplace"))
            while rest:
                rest = rest[os.write(descriptor, rest) :]
        except OSError:
            os.ftruncate(descriptor, size)
            raise
        finally:
            os.close(descriptor)
        self.rows.clear()

    def start_over(self) -> None:
        self.rows.clear()
        self._draft = self.path.with_name(f".{self.path.name}.draft")
        self._draft.unlink(missing_ok=True)

    def publish(self) -> None:
        self.flush()
        if self._draft and self._draft.exists():
            self._draft.replace(self.path)
        self._draft = None


class RankFiles:
    def __init__(self, directory: Path, stamp: str, role: str, rank: int) -> None:
        ending = f"{stamp}_{role}_rank{rank}.csv" if role else f"{stamp}_rank{rank}.csv"
        self._results = _GrowingFile(directory / f"api_precision_compare_result_{ending}", RESULT_COLUMNS)
        self._details = _GrowingFile(directory / f"api_precision_compare_details_{ending}", DETAILS_COLUMNS)
        self.paths = (self._results.path, self._details.path)

    def add(self, name: str, result: Result) -> None:
        self._results.rows.append(result_row(name, result))
        self._details.rows.extend(details_rows(name, result))

    def flush(self) -> None:
        self._results.flush()
        self._details.flush()

    def start_over(self) -> None:
        """The rows that follow replace those in the files, all at once, at `publish`."""
        self._results.start_over()
        self._details.start_over()

    def publish(self) -> None:
        self._results.publish()
        self._details.publish()
