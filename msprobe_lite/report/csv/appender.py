"""Appends rows to a CSV file in mindstudio-probe's encoding: UTF-8 with a BOM, and CRLF."""

import csv
import io
import os
from collections.abc import Iterable
from pathlib import Path

from msprobe_lite.report.files import open_for_writing


class RowsMissing(Exception):
    """The file was deleted or truncated since it was last written."""


class CsvAppender:
    """Buffers rows in `rows`, and appends them to a file in batches, so that the file never has a partial row.

    The file is open only during `flush`, because a job may have a thousand ranks.
    """

    def __init__(self, path: Path, columns: Iterable[str]) -> None:
        self.path, self._columns = path, columns
        self.rows: list[Iterable[str]] = []
        self._replacement: Path | None = None
        self._written_bytes = 0

    def flush(self) -> None:
        """Append the buffered rows. After an `OSError` the file is unchanged, and the rows are still buffered."""
        if not self.rows:
            return
        descriptor = open_for_writing(self._replacement or self.path, os.O_APPEND)
        size = os.fstat(descriptor).st_size
        try:
            if size < self._written_bytes:
                raise RowsMissing
            remaining = memoryview(self._encode_rows(with_header=not size))
            while remaining:
                remaining = remaining[os.write(descriptor, remaining) :]
            self._written_bytes = os.fstat(descriptor).st_size
        except OSError:
            os.ftruncate(descriptor, size)
            raise
        finally:
            os.close(descriptor)
        self.rows.clear()

    def begin_rewrite(self) -> None:
        """Discard the buffered rows, and write the following ones to a hidden file until `finish_rewrite`."""
        self.rows.clear()
        self._replacement, self._written_bytes = self.path.with_name(f".{self.path.name}.draft"), 0
        self._replacement.unlink(missing_ok=True)

    def finish_rewrite(self) -> None:
        """Atomically replace the file with one that has only the rows since `begin_rewrite`."""
        self.flush()
        if self._replacement and self._replacement.exists():
            self._replacement.replace(self.path)
        self._replacement = None

    def _encode_rows(self, with_header: bool) -> bytes:
        text = io.StringIO()
        if with_header:
            text.write("\ufeff")
            csv.writer(text).writerow(self._columns)
        csv.writer(text).writerows(self.rows)
        return text.getvalue().encode(errors="backslashreplace")
