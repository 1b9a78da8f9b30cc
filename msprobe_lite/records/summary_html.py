"""Formats a run's result for a notebook. Notebooks may remove scripts and style sheets, so this has neither."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from msprobe_lite.records.findings import Finding, Misuse
from msprobe_lite.records.gaps import Gap
from msprobe_lite.util.text import escape_controls

# Only borders have these, so that the text keeps the contrast of the notebook's theme.
_COLORS = {"clean": "#2e9e63", "wrong": "#e0424d", "incomplete": "#d18a12"}
_MAX_ROWS = 50
_CELL = "text-align:left;vertical-align:top;padding:2px 16px 2px 0"


def summary_html(
    outcome: str, counts: Mapping[str, int], findings: Sequence[Finding], gaps: Sequence[Gap], misuses: Sequence[Misuse]
) -> str:
    """Return the outcome and the counts, followed by a table for each kind of entry that the run has."""
    figures = ", ".join(f"{count:,} {label}" for label, count in counts.items())
    finding_rows = [
        (each.status, each.operator, f"{each.calls:,}", _place(each), _lines(each.message, each.alone, each.rerun))
        for each in findings
    ]
    gap_rows = [(gap.description, "it is accepted" if gap.accepted else gap.action) for gap in gaps]
    misuse_rows = [(each.operator, _lines(each.module, each.source), each.message) for each in misuses]
    style = f"border-left:5px solid {_COLORS[outcome]};padding-left:12px"
    # The classes keep MathJax from reading the text between two dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">'
        f"<p><strong>msprobe_lite: {outcome}</strong><br>{figures}</p>"
        f"{_table(('status', 'operator', 'calls', 'first call', 'message'), finding_rows)}"
        f"{_table(('gap', 'to close it'), gap_rows)}"
        f"{_table(('suspicious argument of', 'where', 'message'), misuse_rows)}</div>"
    )


def _place(finding: Finding) -> str:
    process = f"{finding.role} rank {finding.rank}, step {finding.step}".strip()
    return _lines(finding.module, finding.source.rpartition("/")[2], process)


def _lines(*lines: str) -> str:
    return "\n".join(map(escape_controls, filter(None, lines)))


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    body = "".join(_row("td", row) for row in rows[:_MAX_ROWS])
    more = f"<p>and {len(rows) - _MAX_ROWS:,} more</p>" if len(rows) > _MAX_ROWS else ""
    return f"<table><thead>{_row('th', header)}</thead><tbody>{body}</tbody></table>{more}"


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f'<{tag} style="{_CELL}">{_markup(cell)}</{tag}>' for cell in cells) + "</tr>"


def _markup(text: str) -> str:
    """Escape a text, keep its line breaks, and show what it has between backticks as code."""
    parts = escape(text).replace("\n", "<br>").split("`")
    if len(parts) % 2 == 0:
        return "`".join(parts)
    return "".join(f"<code>{part}</code>" if position % 2 else part for position, part in enumerate(parts))
