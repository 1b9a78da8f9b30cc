"""The settings of each side. An argument wins over the environment, and that over the config file."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msprobe_lite.config import file, values
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.config.values import Numbers
from msprobe_lite.records.policy import DEFAULT_EVIDENCE_BYTES, DEFAULT_OVERHEAD, DEFAULT_STEP_BYTES, Policy

DEFAULT_OUT = "msprobe_reports"


def _default_out() -> Path:
    return Path.cwd() / DEFAULT_OUT


@dataclass(frozen=True)
class AttachOptions:
    server: str | None = None
    tls: Path | None = None
    out: Path = field(default_factory=_default_out)
    record: Path | None = None
    run: str | None = None
    role: str | None = None
    sample: str = "auto"
    steps: Numbers | None = None
    ranks: Numbers | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    overhead: float = DEFAULT_OVERHEAD
    step_bytes: int = DEFAULT_STEP_BYTES
    config: Path | None = None
    # For the server on this machine. They win over its section of the config file.
    headers: str | None = None
    two_way: bool | None = None
    # For the verdicts that this process reaches itself.
    policy: Policy = field(default_factory=Policy)
    # About arguments that have no effect beside the others.
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class ServerOptions:
    port: int = 8000
    host: str | None = None
    tls: Path | None = None
    out: Path = field(default_factory=_default_out)
    devices: tuple[str, ...] = ()
    ray: str | None = None
    insecure: bool = False
    anonymous_clients: bool = False
    nfs: Path | None = None
    cert_names: tuple[str, ...] = ()
    metrics_port: int | None = None
    metrics_host: str = "127.0.0.1"
    evidence_bytes: int = DEFAULT_EVIDENCE_BYTES
    policy: Policy = field(default_factory=Policy)
    # About what the config file says and we do not do.
    notes: tuple[str, ...] = ()


def variable(key: str) -> str:
    return f"MSPROBE_{key.upper()}"


def as_flag(key: str) -> str:
    return f"--{key.removesuffix('s') if key in ('cert_names', 'bench_modules') else key}".replace("_", "-")


def attach_options(arguments: Mapping[str, Any], name_of: Callable[[str], str] = "{}=".format) -> AttachOptions:
    readers = {**file.SECTIONS["attach"], **file.CSV_READERS, "config": values.path}
    given = file.read_settings(arguments, readers, name_of, Path.cwd())
    environment = {key: os.environ.get(variable(key)) or None for key in readers if key not in given}
    inherited = file.read_settings(environment, readers, variable, Path.cwd())
    config = (inherited | given).get("config")
    settings: dict[str, Any] = {}
    loaded = file.load(config) if config else file.Config()
    for layer in (loaded.attach, inherited, given):
        if "server" in layer and "record" in layer:
            raise MsprobeError("both server and record are set, but calls go to only one of them; leave one out")
        for key, rival in (("server", "record"), ("record", "server")):
            if key in layer:
                settings.pop(rival, None)
        settings |= layer
    notes = list(loaded.notes)
    if "out" in given and ("server" in settings or "record" in settings):
        writer = "the server" if "server" in settings else "msprobe-lite check"
        notes.append(f"{name_of('out')} has no effect here: {writer} writes the reports, to its own --out")
    for key in file.CSV_READERS if "server" in settings or "record" in settings else ():
        if key in given:
            writer = "the server" if "server" in settings else "msprobe-lite check"
            notes.append(f"{name_of(key)} has no effect here; give it to {writer}")
    if (loaded.tolerances or loaded.known_issues) and "server" in settings:
        notes.append(f"the tolerances and known issues in {config} count only if the server is given them too")
    if settings.get("sample") == "all":
        notes += [
            f"{name_of(key)} has no effect when all is sampled" for key in given.keys() & {"overhead", "step_bytes"}
        ]
    if "tls" in given and "server" not in settings:
        notes.append(f"{name_of('tls')} has no effect without {name_of('server')}")
    return AttachOptions(**settings, policy=Policy(tolerances=loaded.tolerances), notes=tuple(notes))


def server_options(arguments: Mapping[str, Any], config: Path | None) -> ServerOptions:
    given = file.read_settings(arguments, file.SECTIONS["server"], as_flag, Path.cwd())
    environment = {key: os.environ.get(variable(key)) or None for key in file.CSV_READERS}
    loaded = file.load(config, "server") if config else file.Config()
    settings = loaded.server | file.read_settings(environment, file.CSV_READERS, variable, Path.cwd()) | given
    modules = tuple(map(str, settings.pop("bench_modules", ())))
    chosen = {key: settings.pop(key) for key in ("standard", *file.CSV_READERS) if key in settings}
    chosen |= {"tolerances": loaded.tolerances, "known_issues": loaded.known_issues, "scope": loaded.scope}
    return ServerOptions(**settings, policy=Policy(**chosen, bench_modules=modules), notes=loaded.notes)
