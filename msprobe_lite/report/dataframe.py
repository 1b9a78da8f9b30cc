"""Loads the calls of a run into a pandas DataFrame."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from msprobe_lite.errors import MsprobeError
from msprobe_lite.records.findings import status_label
from msprobe_lite.records.result import api_name
from msprobe_lite.report.aggregate import worst_output
from msprobe_lite.report.store.discovery import find_store
from msprobe_lite.report.store.reader import open_run
from msprobe_lite.report.store.rows import CallRow

if TYPE_CHECKING:
    import pandas  # type: ignore[import-untyped]

_COLUMNS = (
    *("name", "operator", "overload", "status", "message"),
    *("role", "rank", "step", "phase", "module", "source"),
    *("output", "dtype", "shape", "rule", "elements_off", "max_error", "bound_used"),
)


def load(path: str | os.PathLike[str], run: str | None = None) -> "pandas.DataFrame":
    """Return a DataFrame with a row for each call of a run.

    Args:
        path: A folder of reports, or one run's `.sqlite` file.
        run: The name or the start time of a run in that folder. By default the newest is read.

    Raises:
        MsprobeError: There is no such run, or it cannot be read.

    Example:
        calls = msprobe_lite.load("msprobe_reports")
        calls[calls.status == "error"].groupby(["operator", "module"]).size()
    """
    import pandas

    try:
        with open_run(find_store(Path(path), run)) as reader:
            return pandas.DataFrame(map(_cells, reader.rows()), columns=_COLUMNS)
    except OSError as error:
        raise MsprobeError(str(error)) from None


def _cells(row: CallRow) -> tuple[object, ...]:
    result, origin, output = row.result, row.result.origin, worst_output(row.result)
    errors = (math.nan if value is None else value for value in (output.max_error, output.bound_used))
    return (
        *(row.name, api_name(result.op), result.op, status_label(result), result.message),
        *(origin.role, origin.rank, origin.step, origin.phase, origin.module, origin.source),
        *(output.label, output.dtype, output.shape, output.rule, output.outside, *errors),
    )
