"""The commands that read a finished run."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from msprobe_lite.config.errors import MsprobeError, require_writable

_WHERE = "A folder of reports, or one run's .sqlite file."
RunPath = Annotated[Path, Argument(metavar="DIR", help=_WHERE)]
RunName = Annotated[str | None, Option(metavar="NAME", help="A run's name or time.  [default: the newest]")]


class Format(str, Enum):
    html = "html"
    json = "json"
    junit = "junit"
    markdown = "markdown"


def report(
    path: RunPath,
    form: Annotated[Format, Option("--format")] = Format.html,
    out: Annotated[Path | None, Option(metavar="FILE", help="[default: in DIR for html, or else stdout]")] = None,
    run: RunName = None,
) -> None:
    """Write a run's report: a page to look at, or text for scripts."""
    from msprobe_lite.cli.loading import in_plain_words
    from msprobe_lite.report import exports
    from msprobe_lite.report.digest import digest_of
    from msprobe_lite.report.page import render_page, write_page
    from msprobe_lite.report.reading import find_store
    from msprobe_lite.report.terminal import headline
    from msprobe_lite.util.text import printable

    writers = {Format.json: exports.as_json, Format.junit: exports.as_junit, Format.markdown: exports.as_markdown}
    with in_plain_words():
        store = find_store(path, run)
        if out and (out.is_dir() or out.suffix == ".sqlite"):
            raise MsprobeError(f"{out} is a folder or a store; give --out the name of the report's file")
        if form is not Format.html:
            text = writers[form](digest := digest_of(store))
        elif out:
            text, digest = render_page(store)
        else:
            require_writable(store.parent, "--out a file in")
            page, digest = write_page(store)
        if out:
            out.parent.mkdir(parents=True, exist_ok=True)
            out.write_text(text, "utf-8", "backslashreplace")
    if out or form is Format.html:
        print(printable(f"{digest.title}: {headline(digest.summary)}"), out or page, sep="\n")
    else:
        print(text, end="")
    raise Exit(digest.summary.exit_status)


def diff(
    old: Annotated[Path, Argument(metavar="OLD", help=_WHERE)],
    new: Annotated[Path, Argument(metavar="NEW", help=_WHERE)],
    old_run: RunName = None,
    new_run: RunName = None,
    values: Annotated[bool, Option("--values", help="Name the first module where the runs' values part.")] = False,
) -> None:
    """Say what became wrong, was fixed, or lost accuracy between two runs."""
    from msprobe_lite.cli.loading import in_plain_words
    from msprobe_lite.report.changes import compare_runs, comparison_text
    from msprobe_lite.report.parts import parts_of
    from msprobe_lite.report.reading import find_store
    from msprobe_lite.report.values.comparing import compare_values
    from msprobe_lite.util.text import printable

    with in_plain_words():
        before, after = find_store(old, old_run), find_store(new, new_run)
        if before.samefile(after):
            raise MsprobeError(f"OLD and NEW are both {before}; name the other run with --old-run or --new-run")
        if any(map(after.samefile, parts_of(before))):
            raise MsprobeError(
                f"{before} and {after} are parts of one run; to compare them, move one to another folder"
            )
        if values:
            verdict = compare_values(before, after)
            print(printable(f"old: {before}"), printable(f"new: {after}"), "", verdict.text, sep="\n", end="")
            raise Exit(verdict.exit_status)
        comparison = compare_runs(before, after)
    print(comparison_text(comparison), end="")
    raise Exit(comparison.exit_status)
