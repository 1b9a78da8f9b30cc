"""Gives a command the flags of an options struct, so that no command declares an option again."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from msgspec import Struct

from msprobe_lite.config.options import AttachOptions, ServerOptions, flag_name
from msprobe_lite.config.resolve import resolve_attach_options, resolve_server_options
from msprobe_lite.config.schema import OptionField, option_fields
from msprobe_lite.session.messages import log_notes

# The values of flags as they were typed, by the name of the option. A flag that was not given is None.
Flags = dict[str, Any]
Command = Callable[..., None]


def option_flags(parameter: str, struct: type[Struct], *keys: str) -> Callable[[Command], Command]:
    """Return a decorator that replaces one parameter of a command with the flags of a struct's options.

    Args:
        parameter: The command's keyword-only parameter that receives the `Flags`.
        struct: The struct that declares the options.
        keys: The options that this command has. By default it has all of them.

    Example:
        @app.command()
        @option_flags("flags", AttachOptions, "server", "tls")
        def ping(*, flags: Flags) -> None:
            options = load_attach_options(flags)
    """
    fields = {key: option_fields(struct)[key] for key in keys or option_fields(struct)}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            flags = {key: _given_value(field, arguments.pop(key)) for key, field in fields.items()}
            command(**arguments, **{parameter: flags})

        parameters: list[inspect.Parameter] = []
        for each in inspect.signature(command).parameters.values():
            parameters += [_flag(*item) for item in fields.items()] if each.name == parameter else [each]
        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return with_flags

    return decorate


def load_attach_options(flags: Flags) -> AttachOptions:
    """Return the options for these flags of `attach`, and warn about settings that have no effect."""
    options = resolve_attach_options(flags, flag_name)
    log_notes(options.notes)
    return options


def load_server_options(flags: Flags) -> ServerOptions:
    """Return the options for these flags of the server, and warn about settings that have no effect."""
    options = resolve_server_options(flags)
    log_notes(options.notes)
    return options


def _flag(key: str, field: OptionField) -> inspect.Parameter:
    """Return the parameter from which typer makes a flag. Its value stays text, which `config` converts."""
    kind: Any = bool if field.is_switch else list[str] | None if field.combine else str | None
    option = typer.Option(field.flag, metavar=field.metavar or None, help=field.help, show_default=False)
    default = False if field.is_switch else None
    return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _given_value(field: OptionField, value: Any) -> Any:
    if field.combine:
        return field.combine(value or []) or None
    return None if value is False else value
