"""Builds a page: one HTML file that holds its scripts, its styles and its data, and loads nothing.

The browser draws a page from JSON. `assets/shell` has what all pages share, and `assets/KIND` what one kind adds.
"""

import base64
import hashlib
import html
import math
import os
import tempfile
from functools import cache
from pathlib import Path

import msgspec

from msprobe_lite._version import __version__
from msprobe_lite.records.codec.escaping import escape_strings

ASSETS = Path(__file__).with_name("assets")
_TEMPLATE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="referrer" content="no-referrer">
<title>{title}</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
<noscript><h1>{title}</h1>
<p>This page needs JavaScript. <code>msprobe-lite report --format markdown</code> prints a run as text.</p></noscript>
<div id="page"></div>
<script id="source" type="application/json">{source}</script>
<script id="calls" type="text/plain">{calls}</script>
<script>{script}</script>
<!--
{licenses}-->
</body>
</html>
"""


def render_shell(kind: str, title: str, data: object = None, *, endpoint: str = "", calls: str = "") -> str:
    """Return a page.

    Args:
        kind: The folder in `assets` whose scripts draw the page.
        title: The title of the browser's tab.
        data: What the scripts draw, in any form that `to_json` accepts.
        endpoint: In place of `data`, the URL below which the page asks its server for `data`, `calls` and `call`.
        calls: For the page of a run with `data`, the text of its `EmbeddedCalls`.
    """
    script = _read_assets(".js", "vendor", "shell", kind) + "start();\n"
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{script_hash}'"
    source = to_json({"version": __version__, "endpoint": endpoint, "data": data}).decode()
    return _TEMPLATE.format(
        policy=policy + ("; connect-src 'self'" if endpoint else ""),
        title=html.escape(title),
        style=_read_assets(".css", "vendor", "shell", kind),
        source=source.replace("<", r"\u003c"),  # so that no text can end the script element
        calls=calls,
        script=script,
        licenses=_read_assets("NOTICE", "vendor") + _read_assets(".LICENSE", "vendor"),
    )


def to_json(value: object) -> bytes:
    """Return JSON for a page. A float that is not finite becomes null, unless it has passed through `number`."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # a file's name may have bytes that are not UTF-8
        return msgspec.json.encode(escape_strings(value))


def number(value: float | None) -> float | str | None:
    """Return a float with nine digits. One that JSON cannot hold becomes the text that JavaScript's `Number` reads."""
    if value is None:
        return None
    if math.isfinite(value):
        return float(f"{value:.9g}")
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def write_atomically(path: Path, page: str, mode: int) -> None:
    """Write a page with the given permissions, so that a reader finds either the old page or the whole new one."""
    descriptor, temporary = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(page)
        os.chmod(temporary, mode)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


@cache
def _read_assets(suffix: str, *folders: str) -> str:
    """Join the files with this suffix, folder by folder, in the order of their names."""
    paths = (path for folder in folders for path in sorted((ASSETS / folder).glob(f"*{suffix}")))
    return "".join(path.read_text("utf-8") + "\n" for path in paths)
