"""Defines the command `msprobe-lite repro`, and prints what it wrote."""

import sys
from typing import Annotated

from typer import Argument, Exit

from msprobe_lite.cli.app import EXIT_INCOMPLETE, disable_task_queue
from msprobe_lite.cli.flags import Flags, option_flags
from msprobe_lite.cli.report import RunName, RunPath
from msprobe_lite.config.command_options import ReproOptions, options_from_flags
from msprobe_lite.config.options import ServerOptions
from msprobe_lite.config.resolve import resolve_server_options
from msprobe_lite.util.text import escape_controls


@option_flags("repro_flags", ReproOptions)
@option_flags("server_flags", ServerOptions, "bench_modules", "config")
def repro(
    path: RunPath,
    name: Annotated[str, Argument(metavar="NAME", help="A row, as in Aten.mm.12, or an operator, as in mm.")],
    run: RunName = None,
    *,
    repro_flags: Flags,
    server_flags: Flags,
) -> None:
    """Write a script that shows a wrong call with nothing but torch."""
    options = options_from_flags(ReproOptions, repro_flags)
    policy = resolve_server_options(server_flags).policy
    if options.shrink:
        disable_task_queue()

    from msprobe_lite.report.store.discovery import find_store
    from msprobe_lite.repro.command import reproduce
    from msprobe_lite.util.progress import ProgressLine

    with ProgressLine(sys.stderr) as progress:
        written = reproduce(find_store(path, run), name, options, policy, progress.show)
    script = options.out
    print(*map(escape_controls, written.header + [f"  {line}" for line in written.tensors]), sep="\n")
    print(f"wrote {script} and {script.with_suffix('.pt')}; where the device is, run: python {script}")
    raise Exit(EXIT_INCOMPLETE if written.shrink_failed else 0)
