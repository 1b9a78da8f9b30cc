"""A CSV file in upstream's encoding that rows are added to."""

import csv
import io
import os
from collections.abc import Iterable
from pathlib import Path

from msprobe_lite.report.store import FILE_MODE


class RowsMissing(Exception):
    """The file was deleted or cut short since it was last written."""


class GrowingFile:
    """Rows reach the disk whole, in batches. No file stays open, since a job may have a thousand ranks."""

    def __init__(self, path: Path, columns: Iterable[str]) -> None:
        self.path, self._columns = path, columns
        self._draft: Path | None = None
        self._size = 0
        self.rows: list[Iterable[str]] = []

    def flush(self) -> None:
        """After an `OSError` the file is as it was, and the rows still wait."""
        if not self.rows:
            return
        descriptor = os.open(self._draft or self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, FILE_MODE)
        size = os.fstat(descriptor).st_size
        try:
            if size < self._size:
                raise RowsMissing
            text = io.StringIO()
            if not size:
                text.write("\ufeff")
                csv.writer(text).writerow(self._columns)
            csv.writer(text).writerows(self.rows)
            rest = memoryview(text.getvalue().encode(errors="backslashreplace"))
            while rest:
                rest = rest[os.write(descriptor, rest) :]
            self._size = os.fstat(descriptor).st_size
        except OSError:
            os.ftruncate(descriptor, size)
            raise
        finally:
            os.close(descriptor)
        self.rows.clear()

    def start_over(self) -> None:
        self.rows.clear()
        self._draft, self._size = self.path.with_name(f".{self.path.name}.draft"), 0
        self._draft.unlink(missing_ok=True)

    def publish(self) -> None:
        self.flush()
        if self._draft and self._draft.exists():
            self._draft.replace(self.path)
        self._draft = None
