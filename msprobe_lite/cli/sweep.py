"""Defines the command `msprobe-lite sweep`, and prints its results."""

import sys
from typing import Annotated

from typer import Argument, Exit

from msprobe_lite.cli.app import disable_task_queue
from msprobe_lite.cli.flags import Flags, load_attach_options, option_flags
from msprobe_lite.config.command_options import SweepOptions, options_from_flags
from msprobe_lite.config.options import CSV_OPTIONS, AttachOptions
from msprobe_lite.config.sweep_file import load_sweep_sources, shipped_sweeps
from msprobe_lite.errors import MsprobeError
from msprobe_lite.util import progress

_OPERATORS_HELP = (
    "Operators, as in mul, or TOML files that describe sweeps. "
    f"These files are built in: {', '.join(path.name for path in shipped_sweeps())}."
)


@option_flags("sweep_flags", SweepOptions)
@option_flags("attach_flags", AttachOptions, "server", "tls", "out", *CSV_OPTIONS, "config")
def sweep(
    ops: Annotated[list[str] | None, Argument(metavar="[OP...]", help=_OPERATORS_HELP)] = None,
    *,
    sweep_flags: Flags,
    attach_flags: Flags,
) -> None:
    """Check and time operators without a model.

    Each runs forward and backward, in many dtypes, shapes and layouts, and with special values.

    Example: msprobe-lite sweep hardswish.toml --simulate --fault F01
    """
    if not (ops or sweep_flags["recording"]):
        raise MsprobeError("name an operator or a TOML file, as in: msprobe-lite sweep mul --device npu")
    sources = load_sweep_sources(ops or ())
    options = options_from_flags(SweepOptions, sweep_flags)
    attach_options = load_attach_options(attach_flags)
    if not options.time:  # a timing includes the queue, as a real run does
        disable_task_queue()

    with progress.activity("loading torch"):
        from msprobe_lite.report.terminal import print_summary
        from msprobe_lite.sweep.command import run_sweep
        from msprobe_lite.sweep.page import save_sweep_page
        from msprobe_lite.sweep.results import timing_table, verdict_table

        progress.update("preparing the cases")
        report = run_sweep(sources, options, attach_options, progress.update)
    print(f"candidate: {report.candidate}")
    if report.baseline:
        print(f"baseline: {report.baseline}")
    print(f"\n{timing_table(report.results) if report.baseline else verdict_table(report.results)}\n", flush=True)
    repro_flags = ["--library", options.library] if options.library and not options.function else []
    print(save_sweep_page(report, attach_options.out, repro_flags), file=sys.stderr)
    print_summary(report.summary, sys.stderr)
    if report.summary.exit_status == 1 and repro_flags:
        print(f"for a reproducer, give `msprobe-lite repro` --library {options.library} too", file=sys.stderr)
    raise Exit(report.summary.exit_status)
