"""Writes the page that `diff --values`, `diagnose` or `sweep` leaves in a folder, and recognises it for `view`."""

import re
from pathlib import Path
from typing import Any, Literal

import msgspec

from msprobe_lite.records.summary import Summary
from msprobe_lite.report.files import FILE_MODE
from msprobe_lite.report.html.shell import render_shell, write_atomically
from msprobe_lite.util.text import escape_controls

SAVED_PAGE_NAMES = ("diff_*.html", "diagnosis.html", "sweep_*.html")
_SOURCE = re.compile(rb'<script id="source" type="application/json">([^<]*)</script>')
_MAX_PAGE_BYTES = 256 << 20


class PageOverview(msgspec.Struct, frozen=True):
    """What the list of `view` shows of a saved page. Later releases read these keys of the page's data."""

    # The folder in `assets` that draws it.
    kind: Literal["diff", "diagnose", "sweep"]
    # As a `Summary` has it.
    outcome: str
    headline: str
    # What was compared, run or swept.
    subject: str


class _Source(msgspec.Struct):
    data: PageOverview


def save_page(path: Path, overview: PageOverview, data: dict[str, Any]) -> str:
    """Write a page, and return a line that says where it is. A failure changes only that line, and not the verdict."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        title, content = f"{overview.kind} {overview.subject}", msgspec.structs.asdict(overview) | data
        write_atomically(path, render_shell(overview.kind, escape_controls(title), content), FILE_MODE)
    except OSError as error:
        return escape_controls(
            f"cannot write the page {path}: {error.strerror}; give --out a place that can be written"
        )
    return escape_controls(f"page: {path}")


def store_of(summary: Summary) -> Path | None:
    """Return the path of a run's store on the checking host, which lies beside its CSV files and has their time."""
    found = re.search(r"_(\d{14})_", Path(summary.files[0]).name) if summary.files else None
    return Path(summary.files[0]).with_name(f"msprobe_{found[1]}.sqlite") if found else None


def read_overview(path: Path) -> PageOverview | None:
    """Return what a saved page says of itself, or None if the file is no such page."""
    found = path.stat().st_size <= _MAX_PAGE_BYTES and _SOURCE.search(path.read_bytes())
    try:
        return msgspec.json.decode(found[1], type=_Source).data if found else None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
