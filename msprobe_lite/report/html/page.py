"""Fills the template in `assets` with a run's results.

`background` runs this module as a program, with a store and the reason why its run is incomplete as arguments.
"""

import base64
import hashlib
import os
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import jinja2

from msprobe_lite._version import __version__
from msprobe_lite.records.findings import WORST_FIRST, status_label
from msprobe_lite.report import summary_text
from msprobe_lite.report.aggregate import RunAggregate, aggregate_run
from msprobe_lite.report.files import FILE_MODE
from msprobe_lite.report.formatting import format_ranges, format_ranks
from msprobe_lite.report.html import charts
from msprobe_lite.report.html.coverage_map import OUTSIDE, SHADES, coverage_map
from msprobe_lite.report.store.rows import CallRow
from msprobe_lite.util.text import pluralize

_ASSETS = Path(__file__).with_name("assets")
# For each status, so that passing calls do not push the others out of the list.
_MAX_LISTED_CALLS = 200_000
_MAX_TREE_DEPTH = 12


@dataclass
class _ModuleNode:
    """A module in the page's tree, with the counts by status of the calls in it and below it."""

    counts: Counter[str] = field(default_factory=Counter)
    children: dict[str, "_ModuleNode"] = field(default_factory=dict)


class _CallTable:
    """The data of the page's list of calls, which `calls.js` reads.

    A call is nine numbers in `cells`. Each string is stored once, which keeps the file small and the search fast.
    """

    def __init__(self, max_calls: int) -> None:
        self.max_calls = max_calls
        self.texts: dict[str, int] = {}
        self.cells: list[int] = []
        self._listed: Counter[str] = Counter()

    def add(self, row: CallRow) -> None:
        status, origin, texts = status_label(row.result), row.result.origin, self.texts
        if self._listed[status] < self.max_calls:
            self._listed[status] += 1
            operator, _, number = row.name.rpartition(".")
            process = f"{origin.role} {origin.rank}".strip()
            strings = (operator, process, origin.phase, origin.module, origin.source, row.result.message)
            self.cells += [WORST_FIRST.index(status), int(number), origin.step]
            self.cells += [texts.setdefault(text, len(texts)) for text in strings]


def write_page(store: Path, incomplete: str = "") -> tuple[Path, RunAggregate]:
    """Write a run's page beside its store, atomically. Return the page's path, and the run as it was read."""
    html, run = render_page(store, incomplete)
    page = store.with_suffix(".html")
    descriptor, temporary = tempfile.mkstemp(prefix=f".{page.name}.", dir=page.parent)
    try:
        with open(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(html)
        os.chmod(temporary, store.stat().st_mode & FILE_MODE)
        os.replace(temporary, page)
    finally:
        Path(temporary).unlink(missing_ok=True)
    return page, run


def render_page(store: Path, incomplete: str = "", max_calls: int = _MAX_LISTED_CALLS) -> tuple[str, RunAggregate]:
    """Return a run's page, which lists up to `max_calls` calls of each status, and the run as it was read."""
    table = _CallTable(max_calls)
    run = aggregate_run(store, incomplete, table.add)
    script = (_ASSETS / "calls.js").read_text("utf-8")
    html = _template().render(
        run=run,
        summary=run.summary,
        tree=_module_tree(run),
        coverage=coverage_map(run.coverage),
        calls={"statuses": WORST_FIRST, "texts": list(table.texts), "cells": table.cells},
        max_calls=max_calls,
        style=(_ASSETS / "page.css").read_text("utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return html, run


def _module_tree(run: RunAggregate) -> _ModuleNode:
    root = _ModuleNode()
    for (role, module), counts in run.modules.items():
        node = root
        for name in filter(None, [role, *(module or OUTSIDE).split(".", _MAX_TREE_DEPTH)]):
            node = node.children.setdefault(name, _ModuleNode())
            node.counts.update(counts)
    return root


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"ranges": format_ranges, "ranks": format_ranks, "pluralize": pluralize}
    environment.filters["number"] = "{:,}".format
    environment.globals |= {"charts": charts, "summary_text": summary_text}
    environment.globals |= {"statuses": WORST_FIRST, "shades": SHADES, "version": __version__}
    return environment.get_template("page.html")


if __name__ == "__main__":
    os.nice(10)
    write_page(Path(sys.argv[1]), incomplete=sys.argv[2])
