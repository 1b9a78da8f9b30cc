"""`msprobe_lite.load`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.records.body import FormatError
from msprobe_lite.report.exports import CALL_COLUMNS, call_cells
from msprobe_lite.report.reading import find_store, reading

if TYPE_CHECKING:
    import pandas  # type: ignore[import-untyped]


@contextlib.contextmanager
def in_plain_words() -> Iterator[None]:
    try:
        yield
    except (FormatError, OSError) as error:
        raise MsprobeError(str(error)) from None


def load(path: str | os.PathLike[str], run: str | None = None) -> "pandas.DataFrame":
    """A row for each call of the newest run in a folder, or of the run with that name or time."""
    import pandas

    with in_plain_words(), reading(find_store(Path(path), run)) as store:
        return pandas.DataFrame(map(call_cells, store.rows()), columns=CALL_COLUMNS)
