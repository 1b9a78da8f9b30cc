"""Defines the program `msprobe-lite`, and the commands that need no file of their own."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from msprobe_lite.cli.app import Version, new_app
from msprobe_lite.cli.certs import certs
from msprobe_lite.cli.check import check
from msprobe_lite.cli.flags import Flags, load_attach_options, option_flags
from msprobe_lite.cli.program import Quiet, Verbose
from msprobe_lite.cli.prune import prune
from msprobe_lite.cli.report import diff, report
from msprobe_lite.cli.repro import repro
from msprobe_lite.cli.selftest import selftest
from msprobe_lite.cli.sweep import sweep
from msprobe_lite.cli.view import view
from msprobe_lite.config.options import AttachOptions, flag_name
from msprobe_lite.config.resolve import resolve_attach_options

app = new_app(no_args_is_help=True)
_UserCommand = Annotated[
    list[str], Argument(metavar="-- COMMAND...", help="The command that starts your program, as in: python train.py")
]


@app.callback()
def _program(_version: Version = False, _verbose: Verbose = False, _quiet: Quiet = False) -> None:
    """Find out why a PyTorch model computes wrong results on an accelerator.

    Start with `msprobe-lite demo`, and then check your own script with `msprobe-lite run -- python train.py`.
    To check on a GPU host, start the separate program `msprobe-server` there.

    The exit status is 0 if the run is clean, 1 if a wrong result was found, and 2 if the check is incomplete or the
    command could not do its job.
    """


@app.command()
def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="Where the reports go.  [default: a new folder]")] = None,
) -> None:
    """Find a wrong kernel, a wrong compiled graph and a wrong backward.

    It trains small models on a simulated device, and needs no accelerator and no network.
    """
    from msprobe_lite.cli.demo import run_demo

    raise Exit(run_demo(out))


@app.command(context_settings={"allow_interspersed_args": False})
@option_flags("flags", AttachOptions)
def run(command: _UserCommand, *, flags: Flags) -> None:
    """Check the kernels of a program, without editing it.

    Every Python process that the command starts is checked.

    Example: msprobe-lite run -- torchrun --nproc-per-node 8 train.py
    """
    from msprobe_lite.session.launcher import launch

    raise Exit(launch(command, load_attach_options(flags)))


app.command()(selftest)


@app.command(context_settings={"allow_interspersed_args": False})
@option_flags("flags", AttachOptions, "out", "exclude", "replace", "headers", "config")
def diagnose(
    command: _UserCommand,
    against: Annotated[
        str | None,
        Option(
            metavar="COMMAND|DIR",
            help="A correct version to compare with: its command in quotes, or the folder of its run.",
        ),
    ] = None,
    step_count: Annotated[
        int, Option("--steps", metavar="N", min=1, max=1024, help="End each run after N steps.")
    ] = 50,
    *,
    flags: Flags,
) -> None:
    """Find the cause of a wrong run, also if every kernel is right.

    The command is run several times on this machine, with one thing changed each time.

    Example: msprobe-lite diagnose -- python train.py
    """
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
    """Ask a running job to check one of its next steps in full.

    Example: msprobe-lite ask --server gpu-host:8000 --tls certs/
    """
    from msprobe_lite.session.request_step import request_checked_step

    print(request_checked_step(resolve_attach_options(flags | {"server": server, "run": run}, flag_name)))


app.command()(certs)
app.command()(check)
app.command()(report)
app.command()(view)
app.command()(repro)
app.command()(diff)
app.command()(prune)
