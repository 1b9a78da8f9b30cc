"""Defines the program `msprobe-lite`, and the commands that need no file of their own."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from msprobe_lite.cli.app import Version, new_app
from msprobe_lite.cli.certs import certs
from msprobe_lite.cli.check import check
from msprobe_lite.cli.flags import Flags, load_attach_options, option_flags
from msprobe_lite.cli.report import diff, report
from msprobe_lite.cli.repro import repro
from msprobe_lite.cli.selftest import selftest
from msprobe_lite.cli.sweep import sweep
from msprobe_lite.cli.view import view
from msprobe_lite.config.options import AttachOptions, flag_name
from msprobe_lite.config.resolve import resolve_attach_options

app = new_app(no_args_is_help=True)


@app.callback()
def _program(_version: Version = False) -> None:
    """Find the wrong kernel. Exit status: 0 clean, 1 wrong results found, 2 could not do the job."""


@app.command()
def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="Where the reports go.  [default: a new folder]")] = None,
) -> None:
    """Check a healthy and a faulty training run, on a simulated device."""
    from msprobe_lite.cli.demo import run_demo

    raise Exit(run_demo(out))


@app.command(context_settings={"allow_interspersed_args": False})
@option_flags("flags", AttachOptions)
def run(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="As in: python train.py")], *, flags: Flags
) -> None:
    """Check a program without editing it, in every Python process that it spawns."""
    from msprobe_lite.session.launcher import launch

    raise Exit(launch(command, load_attach_options(flags)))


app.command()(selftest)


@app.command(context_settings={"allow_interspersed_args": False})
@option_flags("flags", AttachOptions, "out", "exclude", "replace", "headers", "config")
def diagnose(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="As in: python train.py")],
    against: Annotated[
        str | None, Option(metavar="COMMAND|DIR", help="A command that is right, in quotes, or the folder of its run.")
    ] = None,
    step_count: Annotated[int, Option("--steps", metavar="N", min=1, max=1024, help="The steps of each run.")] = 50,
    *,
    flags: Flags,
) -> None:
    """Find the cause of a wrong run, by running the command again with one thing changed each time."""
    from msprobe_lite.diagnose import command as diagnosis

    raise Exit(diagnosis.diagnose(command, load_attach_options(flags), against, step_count))


app.command()(sweep)


@app.command()
@option_flags("flags", AttachOptions, "tls", "config")
def ask(
    server: Annotated[str | None, Option(metavar="HOST:PORT", help="The server that the job sends to.")] = None,
    run: Annotated[str | None, Option(metavar="NAME", help="The run to ask.  [default: every live run]")] = None,
    *,
    flags: Flags,
) -> None:
    """Ask a live job to check one of its next steps."""
    from msprobe_lite.session.request_step import request_checked_step

    print(request_checked_step(resolve_attach_options(flags | {"server": server, "run": run}, flag_name)))


app.command()(certs)
app.command()(check)
app.command()(report)
app.command()(view)
app.command()(repro)
app.command()(diff)
