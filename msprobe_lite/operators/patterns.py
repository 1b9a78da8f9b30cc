"""The patterns by which users name operators and modules."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from msprobe_lite.operators.names import bare_name
from msprobe_lite.records.result import api_name


def operator_spellings(op: str) -> list[str]:
    """`aten.mm.default` is also `aten.mm`, `aten::mm`, `mm` and `Aten.mm`."""
    packet = op.rpartition(".")[0]
    return [op, packet, packet.replace(".", "::"), bare_name(op), api_name(op)]


def module_and_holders(module: str) -> list[str]:
    parts = module.split(".") if module else []
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def any_match(names: Iterable[str], patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)
