"""The config file: ours in TOML, or upstream's in JSON."""

import codecs
import difflib
import json
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msprobe_lite.config import values
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.records.policy import KnownIssue, Scope, Tolerance
from msprobe_lite.upstream.config_json import Reading, Side

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Readers = Mapping[str, Callable[[Any], Any]]

CSV_READERS: Readers = {"headers": values.one_of("zh", "en"), "two_way": values.switch}
SECTIONS: dict[str, Readers] = {
    "attach": {
        "server": values.text,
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
        "host": values.text,
        "tls": values.path,
        "out": values.path,
        "devices": values.devices,
        "insecure": values.flag,
        "anonymous_clients": values.flag,
        "nfs": values.path,
        "cert_names": values.words,
        "standard": values.one_of("bound", "msprobe"),
        "ray": values.text,
        "bench_modules": values.modules,
        "metrics_port": values.port,
        "metrics_host": values.text,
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
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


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
    return Config(
        attach=next(iter(sections["attach"]), {}),
        server=next(iter(sections["server"]), {}),
        tolerances=tuple(Tolerance(**entry) for entry in sections["tolerance"]),
        known_issues=tuple(KnownIssue(**entry) for entry in sections["known_issue"]),
        notes=() if any(map(any, sections.values())) else (f"{path} sets nothing",),
    )


def _upstreams(path: Path, text: str, side: Side) -> Config:
    try:
        content = json.loads(text, object_pairs_hook=_without_twins)
        if not isinstance(content, dict):
            raise ValueError("it must hold one JSON object, in braces")
        reading = Reading(content, side)
    except (json.JSONDecodeError, RecursionError) as error:
        raise _syntax_error(path, "JSON", text, error) from None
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
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise MsprobeError(f"cannot read the config file {path}: {error.strerror}; check its path") from None
    if len(data) > _MAX_BYTES:
        raise MsprobeError(f"{path} is over {_MAX_BYTES >> 20} MiB, too large for a config file; check its path")
    try:
        encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
        return re.sub(r"\r\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError:
        raise MsprobeError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _toml(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise _syntax_error(path, "TOML", text, error) from None


def _syntax_error(path: Path, language: str, text: str, error: Exception) -> MsprobeError:
    """Shows the line, and names the character there if it only looks like the one that was meant."""
    advice = "correct it there"
    if not text.strip():
        advice = "it is empty"
    elif place := re.search(r"line (\d+),? column (\d+)", str(error)):
        line, column = text.split("\n")[int(place[1]) - 1], int(place[2]) - 1
        if not (found := line[column : column + 1]).isascii():
            advice = f"type it again without its {unicodedata.name(found, ascii(found)).lower()}"
        elif language == "JSON" and found in ("/", "#", "}", "]"):
            advice = "JSON allows no comment, and no comma after the last item"
        elif line.strip():
            advice = f"correct {line[max(0, column - 40) : column + 40].strip()!r}"
    return MsprobeError(f"{path} is not valid {language} ({error}); {advice}")
