"""Lists the columns of each CSV file, and formats a call's result as rows.

mindstudio-probe's columns come first, in its order. Ours follow.
"""

from collections.abc import Iterator
from functools import lru_cache

from msprobe_lite.records.result import OutputResult, Result, StandardResult, Status
from msprobe_lite.report.csv import headers
from msprobe_lite.report.summary_text import describe_rerun
from msprobe_lite.util.text import escape_controls

EMPTY_CELL = " "
SUMMARY_COLUMNS = ("API Name", "Forward Test Success", "Backward Test Success", "Message")
_CALL_COLUMNS = ("Step", "Phase", "Module", "Source", "Operator")
RESULT_COLUMNS = (*SUMMARY_COLUMNS, *_CALL_COLUMNS, "Rerun")
TWO_WAY_RESULT_COLUMNS = ("API name", *SUMMARY_COLUMNS[1:], *_CALL_COLUMNS)
_FORMULA_STARTS = ("=", "+", "-", "@")


def escape_cell(text: str) -> str:
    """Escape control characters, and quote a cell that a spreadsheet would run as a formula."""
    is_formula = text.replace("\0", "").lstrip().startswith(_FORMULA_STARTS)
    return "'" * is_formula + escape_controls(text)


def result_row(name: str, result: Result) -> list[str]:
    """Return a call's row in the result file."""
    return [*_summary_cells(name, result, result.status, result.message), describe_rerun(result) or EMPTY_CELL]


def three_way_columns(language: str) -> list[str]:
    """Return mindstudio-probe's columns of the details file."""
    translated = (*headers.THREE_WAY.values(), headers.VERDICT, headers.STANDARD)
    return ["API Name", *(header.in_language(language) for header in translated), "Message"]


def three_way_cells(
    name: str, standard: StandardResult | None, status: Status, message: str, language: str
) -> list[str]:
    """Return one output's cells under `three_way_columns`."""
    cells, label = {}, standard and headers.STANDARD_LABELS.get(standard.name)
    if standard:
        cells = {("figure", key): _upstream_number(figure) for key, figure in standard.figures.items()}
        cells |= {("test", key): "pass" if passed else "error" for key, passed in standard.tests.items()}
    verdict = (status.label, label.in_language(language) if label else EMPTY_CELL, escape_cell(message))
    return [escape_cell(name), *(cells.get(key, EMPTY_CELL) for key in headers.THREE_WAY), *verdict]


def details_columns(language: str) -> list[str]:
    """Return all the columns of the details file."""
    output_columns = ("Output", "Dtype", "Shape", "Rule", "Elements Off", "Max Error", "Bound Used")
    return [*three_way_columns(language), *_CALL_COLUMNS, *output_columns]


def details_rows(name: str, result: Result, language: str = "zh") -> Iterator[list[str]]:
    """Yield a row of the details file for each output of a call."""
    for output_name, output in _named_outputs(name, result):
        yield [
            *three_way_cells(output_name, output.standard, output.status, output.message, language),
            *_call_cells(result),
            _text_or_empty(output.label),
            _text_or_empty(output.dtype),
            str(output.shape) if output.dtype else EMPTY_CELL,
            _text_or_empty(output.rule),
            EMPTY_CELL if output.status is Status.SKIP else str(output.outside),
            _short_number(output.max_error),
            _short_number(output.bound_used),
        ]


def two_way_result_row(name: str, result: Result, two_way_decides: bool) -> list[str]:
    """Return a call's row in the two-way result file. With `two_way_decides`, its status is the two-way standard's."""
    verdicts = [_two_way_verdict(result, output, True) for output in result.outputs if two_way_decides]
    worst = max(verdicts, key=lambda verdict: verdict[0], default=(result.status, result.message))
    return _summary_cells(name, result, *worst)


def two_way_details_columns(language: str) -> list[str]:
    """Return all the columns of the two-way details file."""
    return [
        *("API Name", "Bench Dtype", "DEVICE Dtype", "Shape"),
        *(header.in_language(language) for header in headers.TWO_WAY.values()),
        *("Status", "Message", *_CALL_COLUMNS, "Output", "Ladder"),
    ]


def two_way_details_rows(name: str, result: Result, two_way_decides: bool) -> Iterator[list[str]]:
    """Yield a row of the two-way details file for each output of a call."""
    for output_name, output in _named_outputs(name, result):
        two_way, (status, message) = output.two_way, _two_way_verdict(result, output, two_way_decides)
        yield [
            escape_cell(output_name),
            f"torch.{two_way.reference_dtype}" if two_way else EMPTY_CELL,
            *((f"torch.{output.dtype}", str(output.shape)) if output.dtype else (EMPTY_CELL, EMPTY_CELL)),
            *(_upstream_number(two_way.figures.get(figure) if two_way else None) for figure in headers.TWO_WAY),
            *(status.label, escape_cell(message), *_call_cells(result)),
            _text_or_empty(output.label),
            two_way.status.label if two_way else EMPTY_CELL,
        ]


def _two_way_verdict(result: Result, output: OutputResult, two_way_decides: bool) -> tuple[Status, str]:
    # A known issue stays accepted.
    verdict = output.two_way if two_way_decides and output.two_way and not result.accepted else output
    return verdict.status, verdict.message


def _summary_cells(name: str, result: Result, status: Status, message: str) -> list[str]:
    statuses = [EMPTY_CELL, status.label] if result.origin.phase == "backward" else [status.label, EMPTY_CELL]
    return [escape_cell(name), *statuses, escape_cell(message), *_call_cells(result)]


def _call_cells(result: Result) -> list[str]:
    origin = result.origin
    return [str(origin.step), origin.phase, *map(_text_or_empty, (origin.module, origin.source, result.op))]


def _named_outputs(name: str, result: Result) -> Iterator[tuple[str, OutputResult]]:
    """Yield each output with mindstudio-probe's name for it. A call without outputs still gets one row."""
    direction = "backward" if result.origin.phase == "backward" else "forward"
    for position, output in enumerate(result.outputs or (OutputResult("", result.status, "", result.message),)):
        yield f"{name}.{direction}.output.{position}", output


@lru_cache(maxsize=4096)
def _text_or_empty(text: str) -> str:
    return escape_cell(text) or EMPTY_CELL


def _short_number(value: float | None) -> str:
    return EMPTY_CELL if value is None else f"{value:.6g}"


def _upstream_number(value: float | None) -> str:
    return EMPTY_CELL if value is None else f"{value:.14f}"
