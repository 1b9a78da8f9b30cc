"""Gives every command the flags `--verbose` and `--quiet`, and help that shows each argument as the user types it."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand

from msprobe_lite.session.messages import LOG_LEVEL_VARIABLE, configure_logging


def _log_level_flag(level: str, *names: str, help_text: str) -> Any:
    def apply(is_given: bool) -> None:
        if is_given:
            os.environ[LOG_LEVEL_VARIABLE] = level  # so that it also reaches the processes that we start
            configure_logging()

    return typer.Option(*names, callback=apply, help=help_text)


Verbose = Annotated[bool, _log_level_flag("debug", "-v", "--verbose", help_text="Also log details, for debugging.")]
Quiet = Annotated[bool, _log_level_flag("warning", "-q", "--quiet", help_text="Show no progress.")]
_LOG_FLAGS = {"_verbose": Verbose, "_quiet": Quiet}


class _PlainCommand(TyperCommand):
    """Shows an argument by its metavar alone. Typer would add brackets and Python types, which vary by its release."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(each.metavar) for each in self.params if isinstance(each, TyperArgument))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments, options = [], []
        for each in self.get_params(ctx):
            if isinstance(each, TyperArgument):
                arguments.append((str(each.metavar).strip("[]- "), each.help or ""))
            elif record := each.get_help_record(ctx):
                options.append(record)
        for title, rows in (("Arguments", arguments), ("Options", options)):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


class Program(typer.Typer):
    """A typer app whose commands all have the plain help and the flags of this module."""

    def command(self, name: str | None = None, **settings: Any) -> Callable[[Any], Any]:
        """Return a decorator that adds a command. The first line of its docstring is shown whole in the list."""
        add_command = super().command

        def register(function: Callable[..., None]) -> Callable[..., None]:
            @functools.wraps(function)
            def with_log_flags(**arguments: Any) -> None:
                function(**{key: value for key, value in arguments.items() if key not in _LOG_FLAGS})

            flags = [
                inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=False, annotation=annotation)
                for key, annotation in _LOG_FLAGS.items()
            ]
            parameters = [*inspect.signature(function).parameters.values(), *flags]
            with_log_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
            summary = (function.__doc__ or "").partition("\n")[0]
            add_command(name, cls=_PlainCommand, short_help=summary, **settings)(with_log_flags)
            return function

        return register
