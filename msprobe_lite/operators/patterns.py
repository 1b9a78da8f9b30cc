"""Matches the patterns by which users name operators and modules."""

import fnmatch
import re
from collections.abc import Iterable
from functools import cache

from msprobe_lite.operators.names import bare_name
from msprobe_lite.records.result import api_name
from msprobe_lite.util.text import to_halfwidth


def operator_spellings(op: str) -> list[str]:
    """Return each way to write an operator: `aten.mm.default`, `aten.mm`, `aten::mm`, `mm` and `Aten.mm`."""
    packet = op.rpartition(".")[0]
    return [op, packet, packet.replace(".", "::"), bare_name(op), api_name(op)]


def forward_name(op: str) -> str:
    """Return `aten.gelu.default` for `aten.gelu_backward.default`, so that a pattern for one selects both.

    Any other operator is returned as it is.
    """
    return re.sub(r"_(backward\w*|grad(?=(_v\d+)?\.))", "", op, count=1)


def opinfo_name(name: str) -> str:
    """Return the name under which torch's OpInfo lists an operator that a user has typed, or its forward pass."""
    path = name.replace("::", ".").replace("Aten.", "aten.").removeprefix("torch.").removeprefix("aten.")
    return path.removesuffix("_backward")


def module_and_parents(module: str) -> list[str]:
    """Return `a`, `a.b` and `a.b.c` for the module `a.b.c`."""
    parts = module.split(".") if module else []
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


@cache
def _compile_patterns(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Compile shell patterns, each of which may have alternatives that are separated by `|`."""
    # A pattern typed in full-width characters works too, and so does a module that is really named in them.
    forms = {*patterns, *map(to_halfwidth, patterns)}
    alternatives = (alternative for pattern in forms for alternative in pattern.split("|"))
    return re.compile("|".join(map(fnmatch.translate, alternatives)) or "(?!)")


def any_match(names: Iterable[str], patterns: Iterable[str]) -> bool:
    """Return whether any of the names matches any of the shell patterns."""
    return any(
        map(_compile_patterns(tuple(patterns)).match, (form for name in names for form in (name, to_halfwidth(name))))
    )
