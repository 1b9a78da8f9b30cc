"""The config file: ours in TOML, or upstream's in JSON."""

import difflib
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msprobe_lite.config import values
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.records.policy import KnownIssue, Scope, Tolerance
from msprobe_lite.upstream.api_lists import doubts_about
from msprobe_lite.upstream.config_json import Reading, Side
from msprobe_lite.util.text import UnreadableFile, read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Readers = Mapping[str, Callable[[Any], Any]]

CSV_READERS: Readers = {"headers": values.one_of("zh", "en"), "two_way": values.switch}
SECTIONS: dict[str, Readers] = {
    "attach": {
        "server": values.address,
        "tls": values.path,
        "out": values.path,
        "record": values.path,
        "run": values.text,
        "role": values.text,
        "sample": values.one_of("auto", "all"),
        "steps": values.numbers,
        "ranks": values.numbers,
        "include": values.words,
        "exclude": values.words,
        "overhead": values.share,
        "step_bytes": values.size,
    },
    "server": {
        "port": values.port,
        "host": values.address,
        "tls": values.path,
        "out": values.path,
        "devices": values.devices,
        "insecure": values.flag,
        "anonymous_clients": values.flag,
        "nfs": values.path,
        "cert_names": values.halfwidth_words,
        "standard": values.one_of("bound", "msprobe"),
        "ray": values.address,
        "bench_modules": values.modules,
        "metrics_port": values.port,
        "metrics_host": values.address,
        "evidence_bytes": values.quota,
        **CSV_READERS,
    },
    "tolerance": {
        "operator": values.operators,
        "dtype": values.dtypes,
        "rtol": values.amount,
        "atol": values.amount,
        "strict": values.flag,
    },
    "known_issue": {
        "operator": values.operators,
        "reason": values.text,
        "dtype": values.dtypes,
        "module": values.patterns,
    },
}
# The sections that may be repeated, with the keys that each must have: one of every group.
_REQUIRED: dict[str, list[tuple[str, ...]]] = {
    "tolerance": [("operator",), ("rtol", "atol")],
    "known_issue": [("operator",), ("reason",)],
}
_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Config:
    attach: dict[str, Any] = field(default_factory=dict)
    server: dict[str, Any] = field(default_factory=dict)
    tolerances: tuple[Tolerance, ...] = ()
    known_issues: tuple[KnownIssue, ...] = ()
    scope: Scope = field(default_factory=Scope)
    # About what the file says and we do not do.
    notes: tuple[str, ...] = ()


def read_settings(
    given: Mapping[str, Any], readers: Readers, name_of: Callable[[str], str], base: Path
) -> dict[str, Any]:
    """Leaves out what is None. Paths become absolute, so that a later change of directory moves nothing."""
    settings = {}
    for key, value in given.items():
        if value is None:
            continue
        try:
            setting = readers[key](value)
        except ValueError as expected:
            raise MsprobeError(f"{name_of(key)} is {value!r}; it must be {expected}") from None
        settings[key] = _from(base, setting)
    return settings


def _from(base: Path, setting: Any) -> Any:
    if isinstance(setting, tuple):
        return tuple(_from(base, item) for item in setting)
    return base / setting if isinstance(setting, Path) else setting


def load(path: Path, side: Side = "attach") -> Config:
    """Every section of ours is checked whole, whichever of them this host needs."""
    text = _text_of(path)
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        return _upstreams(path, text, side)
    sections: dict[str, list[dict[str, Any]]] = {name: [] for name in SECTIONS}
    for name, content in _toml(path, text).items():
        tables = content if isinstance(content, list) and name in _REQUIRED else [content]
        are_tables = all(isinstance(table, dict) for table in tables)
        if not are_tables and (homes := [home for home, readers in SECTIONS.items() if name in readers]):
            raise MsprobeError(f"{path}: `{name}` stands outside any section; put it under [{'] or ['.join(homes)}]")
        if not are_tables or name not in SECTIONS:
            raise MsprobeError(f"{path}: there is no section [{name}]; {_suggestion(name, SECTIONS)}")
        sections[name] = [_section(path, name, table) for table in tables]
    doubts = (
        f"{path}: in [[{name}]], {doubt}"
        for name in _REQUIRED
        for entry in sections[name]
        for doubt in doubts_about(entry["operator"])
    )
    return Config(
        attach=next(iter(sections["attach"]), {}),
        server=next(iter(sections["server"]), {}),
        tolerances=tuple(Tolerance(**entry) for entry in sections["tolerance"]),
        known_issues=tuple(KnownIssue(**entry) for entry in sections["known_issue"]),
        notes=tuple(doubts) if any(map(any, sections.values())) else (f"{path} sets nothing",),
    )


def _upstreams(path: Path, text: str, side: Side) -> Config:
    try:
        content = json.loads(text, object_pairs_hook=_without_twins)
        if not isinstance(content, dict):
            raise ValueError("it must hold one JSON object, in braces")
        reading = Reading(content, side)
    except (json.JSONDecodeError, RecursionError) as error:
        raise MsprobeError(f"{path} is not valid JSON: {error}") from None
    except ValueError as error:
        raise MsprobeError(f"{path}: {error}") from None
    readers = {**SECTIONS["attach"], **SECTIONS[side]}
    # Upstream's paths start from the working directory.
    settings = read_settings(reading.settings, readers, lambda key: f"{path}: `{reading.keys[key]}`", Path.cwd())
    notes = tuple(f"{path}: {note}" for note in reading.notes)
    if side == "attach":
        return Config(attach=settings, notes=notes)
    ranks = tuple((span[0], span[-1]) for span in settings.pop("ranks").spans) if "ranks" in settings else ()
    scope = Scope(ranks, settings.pop("include", ()), settings.pop("exclude", ()))
    return Config(server=settings, scope=scope, notes=notes)


def _without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if table.setdefault(key, value) != value:
            raise ValueError(f"`{key}` is given twice, as {table[key]!r} and as {value!r}; keep one")
    return table


def _section(path: Path, name: str, section: dict[str, Any]) -> dict[str, Any]:
    for key in section:
        if key not in SECTIONS[name]:
            raise MsprobeError(f"{path}: [{name}] has no key `{key}`; {_suggestion(key, SECTIONS[name])}")
    for group in _REQUIRED.get(name, ()):
        if not section.keys() & set(group):
            raise MsprobeError(f"{path}: a [[{name}]] lacks `{'` or `'.join(group)}`; add it")
    return read_settings(section, SECTIONS[name], lambda key: f"{path}: `{key}` in [{name}]", path.absolute().parent)


def _suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(known), 1)
    return f"did you mean `{close[0]}`?" if close else f"choose from {', '.join(known)}"


def _parse(path: Path) -> dict[str, Any]:
    return _toml(path, _text_of(path))


def _text_of(path: Path) -> str:
    try:
        return read_text(path, _MAX_BYTES)
    except UnreadableFile as error:
        raise MsprobeError(f"{error}; check the path of the config file") from None


def _toml(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise MsprobeError(f"{path} is not valid TOML: {error}") from None
