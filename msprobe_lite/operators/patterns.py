"""The patterns by which users name operators and modules."""

import fnmatch
import re
from collections.abc import Iterable
from functools import cache

from msprobe_lite.operators.names import bare_name
from msprobe_lite.records.result import api_name


def operator_spellings(op: str) -> list[str]:
    """`aten.mm.default` is also `aten.mm`, `aten::mm`, `mm` and `Aten.mm`."""
    packet = op.rpartition(".")[0]
    return [op, packet, packet.replace(".", "::"), bare_name(op), api_name(op)]


def module_and_holders(module: str) -> list[str]:
    parts = module.split(".") if module else []
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


@cache
def _any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """One of upstream's lists becomes hundreds of patterns."""
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")


def any_match(names: Iterable[str], patterns: Iterable[str]) -> bool:
    return any(map(_any_of(tuple(patterns)).match, names))
