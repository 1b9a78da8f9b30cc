"""Reads the config file: ours in TOML, or mindstudio-probe's `config.json`."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msprobe_lite.config import parsers
from msprobe_lite.config.options import CSV_OPTIONS, AttachOptions, ServerOptions
from msprobe_lite.config.schema import convert_values, option_types
from msprobe_lite.config.tables import convert_table, parse_toml, read_config_text, suggest
from msprobe_lite.errors import MsprobeError
from msprobe_lite.records.policy import KnownIssue, Scope, Tolerance
from msprobe_lite.upstream.config.api_lists import pattern_warnings
from msprobe_lite.upstream.config.config_json import Side, UpstreamConfig


class _Section(NamedTuple):
    """The keys of one section. `required` has groups of keys, and one key of each group must be given."""

    types: dict[str, Any]
    is_repeatable: bool = False
    required: tuple[tuple[str, ...], ...] = ()


_CALLS = {"operator": parsers.OperatorPatterns, "dtype": parsers.Dtypes}
_SECTIONS = {
    "attach": _Section(option_types(AttachOptions, without=("config", *CSV_OPTIONS))),
    "server": _Section(option_types(ServerOptions, without=("config",))),
    "tolerance": _Section(
        _CALLS | {"rtol": parsers.NonNegative, "atol": parsers.NonNegative, "strict": bool},
        is_repeatable=True,
        required=(("operator",), ("rtol", "atol")),
    ),
    "known_issue": _Section(
        _CALLS | {"module": parsers.ModulePatterns, "reason": parsers.Text},
        is_repeatable=True,
        required=(("operator",), ("reason",)),
    ),
}


@dataclass(frozen=True)
class ConfigFile:
    """What a config file sets. `attach` and `server` hold converted values, by the name of the option."""

    attach: dict[str, Any] = field(default_factory=dict)
    server: dict[str, Any] = field(default_factory=dict)
    tolerances: tuple[Tolerance, ...] = ()
    known_issues: tuple[KnownIssue, ...] = ()
    scope: Scope = field(default_factory=Scope)
    # Warnings for the user, about settings that have no effect.
    notes: tuple[str, ...] = ()


def load_config(path: Path, side: Side = "attach") -> ConfigFile:
    """Read a config file, and raise `MsprobeError` at its first mistake.

    Every section of a TOML file is checked, also those that this host does not need. `side` says which half of
    mindstudio-probe's file to read.
    """
    text = read_config_text(path)
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        return _load_upstream_json(text, path, side)
    return _load_toml(text, path)


def _load_toml(text: str, path: Path) -> ConfigFile:
    tables: dict[str, list[dict[str, Any]]] = {name: [] for name in _SECTIONS}
    for name, content in parse_toml(text, path).items():
        tables[name] = _convert_section(name, content, path)
    notes = [
        f"{path}: in [[{name}]], {warning}"
        for name in ("tolerance", "known_issue")
        for table in tables[name]
        for warning in pattern_warnings(table["operator"])
    ]
    if not any(table for section in tables.values() for table in section):
        notes.append(f"{path} sets nothing")
    return ConfigFile(
        attach=next(iter(tables["attach"]), {}),
        server=next(iter(tables["server"]), {}),
        tolerances=tuple(Tolerance(**table) for table in tables["tolerance"]),
        known_issues=tuple(KnownIssue(**table) for table in tables["known_issue"]),
        notes=tuple(notes),
    )


def _convert_section(name: str, content: Any, path: Path) -> list[dict[str, Any]]:
    """Return the converted tables under one top-level name of the file."""
    section = _SECTIONS.get(name)
    tables = content if isinstance(content, list) and section and section.is_repeatable else [content]
    are_tables = all(isinstance(table, dict) for table in tables)
    if not are_tables and (owners := [owner for owner, each in _SECTIONS.items() if name in each.types]):
        raise MsprobeError(f"{path}: `{name}` is outside any section; put it under [{'] or ['.join(owners)}]")
    if not are_tables or section is None:
        raise MsprobeError(f"{path}: there is no section [{name}]; {suggest(name, _SECTIONS)}")
    title = f"[[{name}]]" if section.is_repeatable else f"[{name}]"
    return [convert_table(table, section.types, path, title, section.required) for table in tables]


def _load_upstream_json(text: str, path: Path, side: Side) -> ConfigFile:
    try:
        content = json.loads(text, object_pairs_hook=_refuse_conflicting_keys)
        if not isinstance(content, dict):
            raise ValueError("it must hold one JSON object, in braces")
        upstream = UpstreamConfig(content, side)
    except (json.JSONDecodeError, RecursionError) as error:
        raise MsprobeError(f"{path} is not valid JSON: {error}") from None
    except ValueError as error:
        raise MsprobeError(f"{path}: {error}") from None
    # The server's half has `ranks`, `include` and `exclude` too. Upstream's paths start from the working directory.
    types = _SECTIONS["attach"].types | _SECTIONS["server" if side == "server" else "attach"].types
    values = convert_values(upstream.settings, types, lambda key: f"{path}: `{upstream.keys[key]}`", Path.cwd())
    notes = tuple(f"{path}: {note}" for note in upstream.notes)
    if side != "server":
        return ConfigFile(attach=values, notes=notes)
    ranks = tuple((each[0], each[-1]) for each in values.pop("ranks").ranges) if "ranks" in values else ()
    scope = Scope(ranks, values.pop("include", ()), values.pop("exclude", ()))
    return ConfigFile(server=values, scope=scope, notes=notes)


def _refuse_conflicting_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if table.setdefault(key, value) != value:
            raise ValueError(f"`{key}` is given twice, as {table[key]!r} and as {value!r}; keep one")
    return table
