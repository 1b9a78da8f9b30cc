"""A run as one HTML file that needs nothing else."""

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
from msprobe_lite.report import charts, terminal
from msprobe_lite.report.digest import WORST_FIRST, Digest, digest_of, rank_words, spans, unchecked_counts
from msprobe_lite.report.scoreboard import status_of
from msprobe_lite.report.store import FILE_MODE, Row
from msprobe_lite.util.text import counted

_ASSETS = Path(__file__).with_name("assets")
# Of each status, so that passing calls crowd out no others.
MOST_CALLS = 200_000
_DEEPEST = 12


@dataclass
class Branch:
    counts: Counter[str] = field(default_factory=Counter)
    children: dict[str, "Branch"] = field(default_factory=dict)


class _CallTable:
    """Nine numbers a call. Each text is stored once, which keeps the file small and the search quick."""

    def __init__(self) -> None:
        self.texts: dict[str, int] = {}
        self.cells: list[int] = []
        self._listed: Counter[str] = Counter()

    def add(self, row: Row) -> None:
        status, origin, texts = status_of(row.result), row.result.origin, self.texts
        if self._listed[status] < MOST_CALLS:
            self._listed[status] += 1
            operator, _, number = row.name.rpartition(".")
            words = (operator, f"{origin.role} {origin.rank}".strip(), origin.phase, origin.module, origin.source)
            self.cells += [WORST_FIRST.index(status), int(number), origin.step]
            self.cells += [texts.setdefault(text, len(texts)) for text in (*words, row.result.message)]


def write_page(store: Path, to: Path | None = None, incomplete: str = "") -> tuple[Path, Digest]:
    """Beside the store by default. Nobody sees half a page."""
    page, digest = render_page(store, incomplete)
    to = to or store.with_suffix(".html")
    descriptor, draft = tempfile.mkstemp(prefix=f".{to.name}.", dir=to.parent)
    try:
        with open(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(page)
        os.chmod(draft, store.stat().st_mode & FILE_MODE)
        os.replace(draft, to)
    finally:
        Path(draft).unlink(missing_ok=True)
    return to, digest


def render_page(store: Path, incomplete: str = "") -> tuple[str, Digest]:
    table = _CallTable()
    digest = digest_of(store, incomplete, table.add)
    script = (_ASSETS / "calls.js").read_text("utf-8")
    page = _template().render(
        digest=digest,
        summary=digest.summary,
        tree=_module_tree(digest),
        calls={"statuses": WORST_FIRST, "texts": list(table.texts), "cells": table.cells},
        most_calls=MOST_CALLS,
        style=(_ASSETS / "page.css").read_text("utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page, digest


def _module_tree(digest: Digest) -> Branch:
    root = Branch()
    for (role, module), counts in digest.modules.items():
        branch = root
        for name in filter(None, [role, *(module or "(outside any module)").split(".", _DEEPEST)]):
            branch = branch.children.setdefault(name, Branch())
            branch.counts.update(counts)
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
    environment.filters |= {"spans": spans, "ranks": rank_words, "counted": counted, "number": "{:,}".format}
    environment.filters["unchecked"] = unchecked_counts
    environment.globals |= {"charts": charts, "words": terminal, "statuses": WORST_FIRST, "version": __version__}
    return environment.get_template("page.html")


if __name__ == "__main__":
    os.nice(10)
    write_page(Path(sys.argv[1]), incomplete=sys.argv[2])
