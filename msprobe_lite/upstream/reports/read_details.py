"""Reads a two-way details file: upstream's or ours, as it was written or as a spreadsheet or pandas saved it."""

import contextlib
import csv
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from msprobe_lite.errors import FormatError
from msprobe_lite.records.result import Status
from msprobe_lite.report.csv import headers
from msprobe_lite.util.text import UnreadableFile, read_text

MAX_BYTES = 512 << 20
_ADVICE = "give an accuracy_checking_details_*.csv"
_STATUSES = {status.label.lower(): status for status in Status}
_NAME = re.compile(r"(?P<call>\w+\.(?P<api>\S+)\.\d+)\.(?P<direction>forward|backward)\.output\.\d+", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|nan)", re.IGNORECASE)
_DTYPE = re.compile(r"torch\.\w+|<class '\w+'>|")


def _normalize_header(header: str) -> str:
    return re.sub(r"[\s_\ufeff]+", "", header).lower()


# Our name for each column, by the headers that it may have.
_COLUMNS = {
    **{
        _normalize_header(name): name
        for name in ("API Name", "DEVICE Dtype", "Shape", "Status", "Message", "Ladder", "Step")
    },
    **{_normalize_header(name): figure for figure, header in headers.TWO_WAY.items() for name in header},
}
_REQUIRED = ("API Name", "DEVICE Dtype", "Shape", *headers.TWO_WAY, "Status")
# Figures that are measured together: a row has all of a group, or none.
_GROUPS = (
    ("ulp_mean", "ulp_share"),
    ("small_fail_rate", "rmse", "max_rel", "mean_rel"),
    ("rel_fail_rate", "abs_fail_rate"),
)


class DetailsRow(NamedTuple):
    """One output of one call in a two-way details file."""

    name: str
    # As in `Functional.linear.0`, and `linear`.
    call: str
    api: str
    direction: str
    # As in `torch.float16`. Empty if the output was not measured.
    dtype: str
    shape: tuple[int, ...]
    figures: dict[str, float]
    status: Status
    message: str
    # Whether we wrote the file. Otherwise upstream's bugs affect its figures.
    is_ours: bool
    # Only our files have it.
    step: int | None


def read_details(path: Path) -> list[DetailsRow]:
    """Return the rows of a details file, or raise a `FormatError` with the cause and the line."""
    lines = io.StringIO(_read_text(path), newline="")
    header, dialect, above = _find_header(path, lines)
    columns = [_COLUMNS.get(_normalize_header(name), "") for name in header]
    _require_columns(path, header, columns)
    reader, rows, line = csv.reader(lines, **dialect, strict=True), [], above + 1
    try:
        for cells in reader:
            # The header repeats if files were concatenated.
            if any(map(str.strip, cells)) and [cell.replace("\ufeff", "") for cell in cells] != header:
                rows.append(_parse_row(columns, cells))
            line = above + reader.line_num + 1
    except (ValueError, csv.Error) as error:
        cause = f"its quotes do not match, or the file is cut short ({error})" if type(error) is csv.Error else error
        raise FormatError(f"{path}, line {line}: {cause}") from None
    if not rows:
        raise FormatError(f"{path} has a header, but no rows")
    return rows


def _read_text(path: Path) -> str:
    try:
        return read_text(path, MAX_BYTES)
    except UnreadableFile as error:
        raise FormatError(f"{error}; {_ADVICE}, and save a workbook as CSV UTF-8 first") from None


def _find_header(path: Path, lines: Iterator[str]) -> tuple[list[str], dict[str, Any], int]:
    """Return the header's cells, the options for `csv.reader`, and the number of its line. Titles may be above it."""
    first_row = 0
    for number, whole in enumerate(lines, 1):
        line = whole[:10_000].replace("\ufeff", "")
        if "apiname" not in _normalize_header(line):
            first_row = first_row or number * (".output." in line and ("forward" in line or "backward" in line))
            continue
        with contextlib.suppress(csv.Error):
            found = csv.Sniffer().sniff(line, delimiters=",;\t|")
            dialect: dict[str, Any] = {"delimiter": found.delimiter, "skipinitialspace": found.skipinitialspace}
            if "apiname" in map(_normalize_header, cells := next(csv.reader([line], **dialect))):
                if first_row:
                    raise FormatError(
                        f"{path}, line {first_row}: a row is above the header, which was sorted to line {number}; "
                        "move the header to the top"
                    )
                return cells, dialect, number
    raise FormatError(f"{path} has no header with the column `API Name`; {_ADVICE}")


def _require_columns(path: Path, header: list[str], columns: list[str]) -> None:
    names = set(map(_normalize_header, header))
    if twice := [name for name, column in zip(header, columns, strict=True) if column and columns.count(column) > 1]:
        raise FormatError(f"{path} has the column `{twice[0]}` twice; keep one")
    if not (missing := [column for column in _REQUIRED if column not in columns]):
        return
    if "forwardtestsuccess" in names:
        raise FormatError(f"{path} is a summary, with no figures; {_ADVICE}")
    if names & set(map(_normalize_header, headers.STANDARD)):
        raise FormatError(f"{path} is a three-way report already; {_ADVICE}, which --two-way writes")
    if any("??" in name for name in names):
        raise FormatError(f"{path} was saved in an encoding that made `?` of its headers; save the original as UTF-8")
    shown = (f"{both.zh} ({both.en})" if (both := headers.TWO_WAY.get(column)) else column for column in missing)
    raise FormatError(f"{path} lacks the column{'s' * (len(missing) > 1)} {', '.join(shown)}")


def _parse_row(columns: list[str], cells: list[str]) -> DetailsRow:
    if any(map(str.strip, cells[len(columns) :])):
        raise ValueError(f"it has {len(cells)} cells, and the header {len(columns)}; quote a cell that has a comma")
    given = {column: cell.strip() for column, cell in zip(columns, cells, strict=False)}
    if not (name := _NAME.fullmatch(given.get("API Name", ""))):
        raise ValueError(f"{given.get('API Name', '')[:80]!r} is no name like Torch.mm.0.forward.output.0")
    if any(column not in given for column in _REQUIRED):
        raise ValueError(f"it ends after {len(cells)} cells; the file may be cut short")
    if (status := _STATUSES.get(given["Status"].lower())) is None:
        raise ValueError(f"the status is {given['Status'][:80]!r}; it must be pass, Warning, error or SKIP")
    if not _DTYPE.fullmatch(dtype := given["DEVICE Dtype"].lower()):
        raise ValueError(f"the dtype is {dtype[:80]!r}; it must be like torch.float16")
    shape = tuple(map(int, re.findall(r"\d{1,19}", given["Shape"])))
    figures = {figure: _parse_number(given[figure]) for figure in headers.TWO_WAY if given[figure]}
    message, target = " ".join(given.get("Message", "").split()), (name["api"].lower(), name["direction"].lower())
    step = re.fullmatch(r"(\d{1,19})([.,]0*)?", given.get("Step", ""))
    row = DetailsRow(
        name[0], name["call"], *target, dtype, shape, figures, status, message, "Ladder" in given, step and int(step[1])
    )
    as_written = {column: cell for column, cell in zip(columns, cells, strict=False) if column in headers.TWO_WAY}
    return row._replace(figures=figures | dict.fromkeys(_blanked_nans(row, as_written), math.nan))


def _blanked_nans(row: DetailsRow, cells: dict[str, str]) -> list[str]:
    """Return the figures that were NaN before pandas, which saves NaN as an empty cell."""
    empty = [figure for figure, cell in cells.items() if not cell]
    if any(map(str.isspace, cells.values())):  # an unused cell still has its space
        return empty
    # The spaces were trimmed too, so the rest of the row must tell which figures were measured.
    measured = {figure for group in _GROUPS if row.figures.keys() & group for figure in group}
    failed_on_values = row.status is Status.ERROR and row.figures and "float" in row.dtype
    if failed_on_values and row.figures.get("cosine", 1) > 0.99 and "zero" not in row.message.lower():
        measured.add("max_abs")
    return [figure for figure in empty if figure in measured]


def _parse_number(cell: str) -> float:
    text = cell.removesuffix("%").strip()
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"the comma in {cell!r} may mark thousands or decimals; save numbers without either")
    if "," in text and "." in text:  # the later one marks the decimals
        text = text.replace("," if text.rindex(",") < text.rindex(".") else ".", "")
    if not _NUMBER.fullmatch(text := text.replace(",", ".")):
        raise ValueError(f"{cell[:80]!r} is not a number; use the file as it was before a spreadsheet saved it")
    return float(text) / (100 if cell.endswith("%") else 1)
