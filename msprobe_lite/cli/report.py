"""Defines the commands that read a finished run: `msprobe-lite report` and `diff`."""

import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from msprobe_lite.config.options import DEFAULT_OUT
from msprobe_lite.errors import MsprobeError
from msprobe_lite.util import progress
from msprobe_lite.util.text import escape_controls

_RUN_PATH_HELP = "A folder of reports, or one run's .sqlite file."
RunPath = Annotated[Path, Argument(metavar="[DIR]", help=f"{_RUN_PATH_HELP}  [default: {DEFAULT_OUT}]")]
RunName = Annotated[
    str | None, Option(metavar="NAME", help="A run's name, or the time in its files' names.  [default: the newest run]")
]


class ReportFormat(str, Enum):
    """The choices of `--format`."""

    HTML = "html"
    JSON = "json"
    JUNIT = "junit"
    MARKDOWN = "markdown"


_FORMAT_HELP = "html, json, junit or markdown.  [default: by the ending of --out, or else html]"
_FORMATS_BY_SUFFIX = {".json": ReportFormat.JSON, ".xml": ReportFormat.JUNIT, ".md": ReportFormat.MARKDOWN}


def report(
    path: RunPath = Path(DEFAULT_OUT),
    report_format: Annotated[
        ReportFormat | None, Option("--format", metavar="FORMAT", help=_FORMAT_HELP, case_sensitive=False)
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The file to write.  [default: in DIR for html, or else stdout]")
    ] = None,
    run: RunName = None,
) -> None:
    """Write a run's report as a web page, JSON, JUnit XML or Markdown."""
    from msprobe_lite.report.generate import generate_report
    from msprobe_lite.report.store.discovery import find_store
    from msprobe_lite.report.summary_text import headline

    report_format = report_format or _FORMATS_BY_SUFFIX.get(out.suffix.lower() if out else "", ReportFormat.HTML)
    with progress.activity("writing the report"):
        generated = generate_report(find_store(path, run), report_format.value, out)
    summary = generated.run.summary
    if generated.path:
        print(escape_controls(f"{generated.run.title}: {headline(summary)}"), generated.path, sep="\n")
    else:
        print(generated.text, end="")
    raise Exit(summary.exit_status)


def diff(
    old: Annotated[Path, Argument(metavar="OLD", help=_RUN_PATH_HELP)],
    new: Annotated[Path, Argument(metavar="NEW", help=_RUN_PATH_HELP)],
    old_run: RunName = None,
    new_run: RunName = None,
    values: Annotated[bool, Option("--values", help="Name the first module in which the runs' values differ.")] = False,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Where the page of --values goes.  [default: beside NEW's run]")
    ] = None,
) -> None:
    """Compare two runs: their verdicts, or with --values their values.

    Without --values, it lists the operators that became wrong, were fixed, or lost accuracy.

    Example: msprobe-lite diff --values gpu_reports npu_reports
    """
    from msprobe_lite.report.diff.runs import compare_runs, format_comparison
    from msprobe_lite.report.html.values_page import compare_and_save
    from msprobe_lite.report.store.discovery import find_two_runs

    if out and not (values and out.suffix == ".html"):
        raise MsprobeError("--out names the page of `diff --values`; give --values too, and a name that ends in .html")
    old_store, new_store = find_two_runs(old, new, old_run, new_run)
    if values:
        with progress.activity("comparing the values"):
            verdict, page = compare_and_save(old_store, new_store, out)
        print(escape_controls(f"old: {old_store}"), escape_controls(f"new: {new_store}"), "", sep="\n")
        print(verdict.text, end="", flush=True)
        print(page, file=sys.stderr)
        raise Exit(verdict.exit_status)
    with progress.activity("comparing the verdicts"):
        comparison = compare_runs(old_store, new_store)
    print(format_comparison(comparison), end="")
    raise Exit(comparison.exit_status)
