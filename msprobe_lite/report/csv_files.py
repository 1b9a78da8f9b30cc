"""The CSV files of one rank. Upstream's columns come first, in its order and encoding; ours follow."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from msprobe_lite.records.result import OutputResult, Result, StandardResult, Status
from msprobe_lite.report import headers
from msprobe_lite.report.growing import GrowingFile
from msprobe_lite.report.scoreboard import rerun_words
from msprobe_lite.report.seats import role_in_file_names
from msprobe_lite.util.text import printable

UNUSED = " "
SUMMARY_COLUMNS = ("API Name", "Forward Test Success", "Backward Test Success", "Message")
_OUR_COLUMNS = ("Step", "Phase", "Module", "Source", "Operator")
_FORMULA_STARTS = ("=", "+", "-", "@")


def as_text(value: str) -> str:
    """Escape control characters, and quote a cell that a spreadsheet would run as a formula."""
    is_formula = value.replace("\0", "").lstrip().startswith(_FORMULA_STARTS)
    return "'" * is_formula + printable(value)


def _number(value: float | None) -> str:
    return UNUSED if value is None else f"{value:.6g}"


def _our_cells(result: Result) -> list[str]:
    origin = result.origin
    return [
        str(origin.step),
        origin.phase,
        *(as_text(cell) or UNUSED for cell in (origin.module, origin.source, result.op)),
    ]


def _figure(value: float | None) -> str:
    return UNUSED if value is None else f"{value:.14f}"


def three_way_columns(language: str) -> list[str]:
    named = (*headers.THREE_WAY.values(), headers.VERDICT, headers.STANDARD)
    return ["API Name", *(header.written(language) for header in named), "Message"]


def three_way_cells(
    name: str, standard: StandardResult | None, status: Status, message: str, language: str
) -> list[str]:
    cells, label = {}, standard and headers.STANDARD_LABELS.get(standard.name)
    if standard:
        cells = {("figure", key): _figure(figure) for key, figure in standard.figures.items()}
        cells |= {("test", key): "pass" if passed else "error" for key, passed in standard.tests.items()}
    verdict = (status.word, label.written(language) if label else UNUSED, as_text(message))
    return [as_text(name), *(cells.get(key, UNUSED) for key in headers.THREE_WAY), *verdict]


def _summary_cells(name: str, result: Result, status: Status, message: str) -> list[str]:
    statuses = [UNUSED, status.word] if result.origin.phase == "backward" else [status.word, UNUSED]
    return [as_text(name), *statuses, as_text(message), *_our_cells(result)]


def _named_outputs(name: str, result: Result) -> Iterator[tuple[str, OutputResult]]:
    direction = "backward" if result.origin.phase == "backward" else "forward"
    for position, output in enumerate(result.outputs or (OutputResult("", result.status, "", result.message),)):
        yield f"{name}.{direction}.output.{position}", output


def result_row(name: str, result: Result) -> list[str]:
    return [*_summary_cells(name, result, result.status, result.message), rerun_words(result) or UNUSED]


def details_rows(name: str, result: Result, language: str = "zh") -> Iterable[list[str]]:
    for full_name, output in _named_outputs(name, result):
        judged = output.status is not Status.SKIP
        yield [
            *three_way_cells(full_name, output.standard, output.status, output.message, language),
            *_our_cells(result),
            *(
                as_text(output.label) or UNUSED,
                as_text(output.dtype) or UNUSED,
                str(output.shape) if output.dtype else UNUSED,
            ),
            *(as_text(output.rule) or UNUSED, str(output.outside) if judged else UNUSED),
            *(_number(output.max_error), _number(output.bound_used)),
        ]


def _two_way_verdict(result: Result, output: OutputResult, ladder_decides: bool) -> tuple[Status, str]:
    # A known issue stays accepted.
    verdict = output.two_way if ladder_decides and output.two_way and not result.accepted else output
    return verdict.status, verdict.message


def two_way_result_row(name: str, result: Result, ladder_decides: bool) -> list[str]:
    verdicts = [_two_way_verdict(result, output, True) for output in result.outputs if ladder_decides]
    worst = max(verdicts, key=lambda verdict: verdict[0], default=(result.status, result.message))
    return _summary_cells(name, result, *worst)


def two_way_details_rows(name: str, result: Result, ladder_decides: bool) -> Iterable[list[str]]:
    for full_name, output in _named_outputs(name, result):
        own, (status, message) = output.two_way, _two_way_verdict(result, output, ladder_decides)
        yield [
            as_text(full_name),
            f"torch.{own.reference_dtype}" if own else UNUSED,
            *((f"torch.{output.dtype}", str(output.shape)) if output.dtype else (UNUSED, UNUSED)),
            *(_figure(own.figures.get(figure) if own else None) for figure in headers.TWO_WAY),
            *(status.word, as_text(message), *_our_cells(result)),
            *(as_text(output.label) or UNUSED, own.status.word if own else UNUSED),
        ]


class Layout(NamedTuple):
    """Which CSVs a run has, and how they read."""

    # With None, upstream's, unless the run has English ones already.
    language: str | None = None
    two_way: bool = False
    ladder_decides: bool = False


class RankFiles:
    """The CSV files of one role and rank. `others` are those that the run has so far, whose names are taken."""

    def __init__(
        self, directory: Path, stamp: str, role: str, rank: int, layout: Layout, others: Iterable["RankFiles"] = ()
    ) -> None:
        self._role = role
        self._role_part: str = role_in_file_names(role, {other._role: other._role_part for other in others})
        ending = f"{stamp}_{self._role_part}_rank{rank}.csv" if role else f"{stamp}_rank{rank}.csv"
        self._layout, self._language = layout, layout.language or "zh"
        ours = ("Output", "Dtype", "Shape", "Rule", "Elements Off", "Max Error", "Bound Used")
        columns = {
            "api_precision_compare_result": (*SUMMARY_COLUMNS, *_OUR_COLUMNS, "Rerun"),
            "api_precision_compare_details": (*three_way_columns(self._language), *_OUR_COLUMNS, *ours),
        }
        if layout.two_way:
            columns["accuracy_checking_result"] = ("API name", *SUMMARY_COLUMNS[1:], *_OUR_COLUMNS)
            columns["accuracy_checking_details"] = (
                *("API Name", "Bench Dtype", "DEVICE Dtype", "Shape"),
                *(header.written(self._language) for header in headers.TWO_WAY.values()),
                *("Status", "Message", *_OUR_COLUMNS, "Output", "Ladder"),
            )
        self._files = [GrowingFile(directory / f"{stem}_{ending}", names) for stem, names in columns.items()]
        # The three-way pair comes first.
        self.paths = tuple(file.path for file in self._files)

    def add(self, name: str, result: Result) -> None:
        results, details, *two_way = self._files
        results.rows.append(result_row(name, result))
        details.rows.extend(details_rows(name, result, self._language))
        if two_way:
            two_way[0].rows.append(two_way_result_row(name, result, self._layout.ladder_decides))
            two_way[1].rows.extend(two_way_details_rows(name, result, self._layout.ladder_decides))

    def flush(self) -> None:
        for file in self._files:
            file.flush()

    def start_over(self) -> None:
        """The rows that follow replace those in the files, all at once, at `publish`."""
        for file in self._files:
            file.start_over()

    def publish(self) -> None:
        for file in self._files:
            file.publish()


def layout_on_disk(directory: Path, stamp: str) -> Layout:
    """As far as a run's files show it."""
    language = None
    details = directory.glob(f"api_precision_compare_details_{stamp}_*.csv")
    with contextlib.suppress(OSError, StopIteration), next(details).open("rb") as file:
        language = "en" if f",{headers.STANDARD.en},".encode() in file.readline(4096) else "zh"
    return Layout(language, any(directory.glob(f"accuracy_checking_*_{stamp}_*.csv")))
