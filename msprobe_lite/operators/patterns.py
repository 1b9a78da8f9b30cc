"""The patterns by which users name operators and modules."""

import fnmatch
import re
from collections.abc import Iterable
from functools import cache

from msprobe_lite.operators.names import bare_name
from msprobe_lite.records.result import api_name
from msprobe_lite.util.text import halfwidth


def operator_spellings(op: str) -> list[str]:
    """`aten.mm.default` is also `aten.mm`, `aten::mm`, `mm` and `Aten.mm`."""
    packet = op.rpartition(".")[0]
    return [op, packet, packet.replace(".", "::"), bare_name(op), api_name(op)]


def forward_name(op: str) -> str:
    """`aten.gelu_backward.default` gives `aten.gelu.default`. Any other operator is returned as it is."""
    return re.sub(r"_(backward\w*|grad(?=(_v\d+)?\.))", "", op, count=1)


def module_and_holders(module: str) -> list[str]:
    parts = module.split(".") if module else []
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


@cache
def _any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Compiles shell patterns, each of which may have alternatives that are separated by `|`."""
    # A pattern typed in full-width characters works too, and so does a module that is really named in them.
    forms = {*patterns, *map(halfwidth, patterns)}
    alternatives = (alternative for pattern in forms for alternative in pattern.split("|"))
    return re.compile("|".join(map(fnmatch.translate, alternatives)) or "(?!)")


def any_match(names: Iterable[str], patterns: Iterable[str]) -> bool:
    return any(map(_any_of(tuple(patterns)).match, (form for name in names for form in (name, halfwidth(name)))))
