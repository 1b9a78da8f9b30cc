"""Combines the sources of options. An argument wins over the environment, and that over the config file."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msprobe_lite.config.file import ConfigFile, load_config
from msprobe_lite.config.options import CSV_OPTIONS, AttachOptions, ServerOptions, env_var_name, flag_name
from msprobe_lite.config.schema import convert_values, option_types
from msprobe_lite.errors import MsprobeError
from msprobe_lite.upstream.config.config_json import Side

log = logging.getLogger(__name__)

# Calls go to one of these. So setting one also overrides the other in a source of lower priority.
_DESTINATIONS = {"server", "record"}


def resolve_attach_options(
    arguments: Mapping[str, Any], name_of: Callable[[str], str] = "{}=".format, side: Side = "attach"
) -> AttachOptions:
    """Return the options of `attach`, from its arguments, the `MSPROBE_*` variables and the config file.

    Args:
        arguments: Values by the name of the option. None stands for an option that was not given.
        name_of: Returns what messages call an argument. A command passes `flag_name`.
        side: Who reads the file, if it is mindstudio-probe's.

    Raises:
        MsprobeError: A value is wrong, or the config file cannot be read.

    Example:
        >>> resolve_attach_options({"steps": "0-3", "step_bytes": "500MB"}).step_bytes
        500000000
    """
    types = option_types(AttachOptions)
    given = convert_values(arguments, types, name_of)
    variables = _read_environment({key: types[key] for key in types if key not in given})
    path = (variables | given).get("config")
    file = load_config(path, side) if path else ConfigFile()
    values: dict[str, Any] = {}
    for source in (file.attach, variables, given):
        if source.keys() >= _DESTINATIONS:
            raise MsprobeError("both server and record are set, but calls go to only one of them; leave one out")
        if source.keys() & _DESTINATIONS:
            values = {key: value for key, value in values.items() if key not in _DESTINATIONS}
        values |= source
    _log_sources(file.attach, variables, given)
    notes = (*file.notes, *_ineffective_settings(values, given, file, name_of))
    return AttachOptions(**values, tolerances=file.tolerances, notes=notes)


def resolve_server_options(flags: Mapping[str, Any]) -> ServerOptions:
    """Return the server's options, from its flags, the variables of `CSV_OPTIONS` and the config file.

    Raises:
        MsprobeError: A value is wrong, or the config file cannot be read.
    """
    types = option_types(ServerOptions)
    given = convert_values(flags, types, flag_name)
    variables = _read_environment({key: types[key] for key in CSV_OPTIONS if key not in given})
    file = load_config(given["config"], "server") if "config" in given else ConfigFile()
    _log_sources(file.server, variables, given)
    return ServerOptions(
        **(file.server | variables | given),
        tolerances=file.tolerances,
        known_issues=file.known_issues,
        scope=file.scope,
        notes=file.notes,
    )


def _log_sources(*sources: Mapping[str, Any]) -> None:
    for name, source in zip(("the config file", "MSPROBE_* variables", "arguments"), sources, strict=True):
        if source:
            log.debug("options from %s: %s", name, ", ".join(f"{key}={value}" for key, value in source.items()))


def _read_environment(types: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of these options' variables. An empty variable counts as unset."""
    return convert_values({key: os.environ.get(env_var_name(key)) or None for key in types}, types, env_var_name)


def _ineffective_settings(
    values: Mapping[str, Any], given: Mapping[str, Any], file: ConfigFile, name_of: Callable[[str], str]
) -> Iterator[str]:
    """Yield a warning for each argument, and for the file's tolerances, if the other options make it useless."""
    if values.keys() & _DESTINATIONS:
        writer = "the server" if "server" in values else "msprobe-lite check"
        if "out" in given:
            yield f"{name_of('out')} has no effect here: {writer} writes the reports, to its own --out"
        yield from (f"{name_of(key)} has no effect here; give it to {writer}" for key in CSV_OPTIONS if key in given)
    if (file.tolerances or file.known_issues) and "server" in values:
        yield f"the tolerances and known issues in {values['config']} count only if the server is given them too"
    if values.get("sample") == "all":
        budgets = [key for key in ("overhead", "step_bytes") if key in given]
        yield from (f"{name_of(key)} has no effect when all is sampled" for key in budgets)
    if "tls" in given and "server" not in values:
        yield f"{name_of('tls')} has no effect without {name_of('server')}"
