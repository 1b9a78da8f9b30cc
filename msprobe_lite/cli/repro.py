"""Defines the command `msprobe-lite repro`, and prints what it wrote."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from msprobe_lite.cli.app import EXIT_INCOMPLETE, disable_task_queue
from msprobe_lite.cli.flags import Flags, option_flags
from msprobe_lite.cli.report import RunName, RunPath
from msprobe_lite.config.command_options import ReproOptions, options_from_flags
from msprobe_lite.config.options import DEFAULT_OUT, ServerOptions
from msprobe_lite.config.resolve import resolve_server_options
from msprobe_lite.util import progress
from msprobe_lite.util.text import escape_controls


@option_flags("repro_flags", ReproOptions)
@option_flags("server_flags", ServerOptions, "bench_modules", "config")
def repro(
    path: RunPath = Path(DEFAULT_OUT),
    name: Annotated[
        str | None,
        Argument(
            metavar="[NAME]", help="A call, as in Aten.mm.12, or an operator, as in mm.  [default: the worst call]"
        ),
    ] = None,
    run: RunName = None,
    *,
    repro_flags: Flags,
    server_flags: Flags,
) -> None:
    """Write a script that reproduces a wrong call, and needs only torch.

    It never overwrites a file.

    Example: msprobe-lite repro msprobe_reports hardswish_backward --shrink
    """
    if name is None and not path.exists() and len(path.parts) == 1 and Path(DEFAULT_OUT).is_dir():
        path, name = Path(DEFAULT_OUT), path.name
    options = options_from_flags(ReproOptions, repro_flags)
    policy = resolve_server_options(server_flags).policy
    if options.shrink:
        disable_task_queue()

    from msprobe_lite.report.store.discovery import find_store
    from msprobe_lite.repro.evidence import find_evidence

    with progress.activity("finding the call"):
        row, evidence = find_evidence(find_store(path, run), name, options.rank)
        progress.update("loading torch")
        from msprobe_lite.repro.command import reproduce

        progress.update(f"checking {row.name} again")
        written = reproduce(row, evidence, options, policy, progress.update)
    script = written.script
    print(*map(escape_controls, written.header + [f"  {line}" for line in written.tensors]), sep="\n")
    command = shlex.join(["python", *_simulation_arguments(options), str(script)])
    print(f"wrote {script} and {script.with_suffix('.pt')}; on the host with the device, run: {command}")
    raise Exit(EXIT_INCOMPLETE if written.shrink_failed else 0)


def _simulation_arguments(options: ReproOptions) -> list[str]:
    """Return the arguments of Python that give the script the simulated or faulty device that it was shrunk on."""
    flags = ["--simulate"] * options.simulate + (["--fault", options.fault] if options.fault else [])
    return ["-m", "msprobe_lite.testing", *flags] if flags else []
