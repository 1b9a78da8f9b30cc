"""Formats lists of numbers, lists of ranks and Markdown tables."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msprobe_lite.records.metadata import RoleRank
from msprobe_lite.util.text import escape_controls


def format_ranges(numbers: Iterable[int], max_ranges: int = 8) -> str:
    """Return distinct numbers as sorted ranges, as in `0-3, 10`. Beyond `max_ranges`, the middle is left out."""
    ranges: list[list[int]] = []
    for number in sorted(numbers):
        if ranges and number == ranges[-1][1] + 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in ranges]
    return ", ".join(parts if len(parts) <= max_ranges else [*parts[: max_ranges - 1], "...", parts[-1]])


def format_ranks(processes: Iterable[RoleRank]) -> str:
    """Return the ranks of each role as ranges, as in `actor 0-3; critic 0`."""
    ranks_by_role = defaultdict(list)
    for role, rank in processes:
        ranks_by_role[role].append(rank)
    return "; ".join(f"{role} {format_ranges(ranks)}".strip() for role, ranks in sorted(ranks_by_role.items()))


def escape_markdown(text: str) -> str:
    """Escape control characters, and everything that Markdown would take for markup."""
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", escape_controls(text))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, pad_last: bool = True) -> list[str]:
    """Return the lines of a Markdown table, padded so that it also reads well in a terminal.

    The cells must be escaped already. Turn `pad_last` off if the last column holds long sentences.
    """
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    if not pad_last:
        widths[-1] = len(header[-1])
    lines.insert(1, ["-" * width for width in widths])
    return [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines]
