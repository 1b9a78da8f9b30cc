"""Generates the report of a stored run in the format that `msprobe-lite report` was asked for."""

from pathlib import Path
from typing import NamedTuple

from msprobe_lite.errors import MsprobeError, require_writable
from msprobe_lite.report.aggregate import RunAggregate, aggregate_run
from msprobe_lite.report.exports import as_json, as_junit, as_markdown
from msprobe_lite.report.html.page import render_page, write_page

_EXPORTS = {"json": as_json, "junit": as_junit, "markdown": as_markdown}


class GeneratedReport(NamedTuple):
    """A report that was written to `path`, or else is in `text` for the caller to print."""

    run: RunAggregate
    path: Path | None = None
    text: str = ""


def generate_report(store: Path, file_format: str, out: Path | None = None) -> GeneratedReport:
    """Generate a run's report as `html`, `json`, `junit` or `markdown`.

    It is written to `out`. Without that, a page is written beside the store, and any other format is only returned.
    """
    if out and (out.is_dir() or out.suffix == ".sqlite"):
        raise MsprobeError(f"{out} is a folder or a store; give --out the name of the report's file")
    if file_format in _EXPORTS:
        run = aggregate_run(store)
        text = _EXPORTS[file_format](run)
    elif out:
        text, run = render_page(store)
    else:
        require_writable(store.parent, "--out a file in")
        page, run = write_page(store)
        return GeneratedReport(run, page)
    if out is None:
        return GeneratedReport(run, text=text)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(text, "utf-8", "backslashreplace")
    return GeneratedReport(run, out)
