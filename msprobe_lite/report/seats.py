"""The role and rank that share one set of CSV files."""

import re

from msprobe_lite.records.origin import Origin

Seat = tuple[str, int]


def seat_of(origin: Origin) -> Seat:
    """The role, as it may stand in a file's name, and the rank."""
    return origin.role and re.sub(r"[^A-Za-z0-9]+", "-", origin.role)[:40], origin.rank
