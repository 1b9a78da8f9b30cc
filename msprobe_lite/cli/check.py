"""Defines the command `msprobe-lite check`, which has two forms: check a path, or join two details files."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from msprobe_lite.cli.flags import Flags, load_server_options, option_flags
from msprobe_lite.config.options import CSV_OPTIONS, ServerOptions, flag_name
from msprobe_lite.errors import MsprobeError
from msprobe_lite.util import progress

_JOIN_OPTIONS = ("out", "headers", "config")


@option_flags("flags", ServerOptions, "out", "devices", "standard", *CSV_OPTIONS, "bench_modules", "config")
def check(
    path: Annotated[
        Path | None, Argument(metavar="[PATH]", help="A recording or a dump.json, or a folder with several.")
    ] = None,
    npu: Annotated[Path | None, Option(metavar="FILE", help="The NPU's accuracy_checking_details_*.csv.")] = None,
    gpu: Annotated[
        Path | None, Option(metavar="FILE", help="The GPU's file of the same calls, to compare it with.")
    ] = None,
    device: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The device under test, for a dump of statistics.  [default: npu, else cuda, else cpu]"
        ),
    ] = None,
    *,
    flags: Flags,
) -> None:
    """Check recorded calls, or mindstudio-probe's dumps and CSV files.

    `msprobe-lite run --record DIR` makes recordings. Give either PATH, or both --npu and --gpu.
    """
    if path and not npu and not gpu:
        from msprobe_lite.service.offline.check import check_path

        raise Exit(check_path(path, device, load_server_options(flags)))
    if path or not npu or not gpu:
        raise MsprobeError("give either the PATH of what to check, or both --npu and --gpu")
    unused = [flag_name(key) for key, value in flags.items() if value and key not in _JOIN_OPTIONS]
    if device:
        unused.append("--device")
    if unused:
        raise MsprobeError(f"comparing two CSV files runs no call; leave out {' and '.join(unused)}")
    options = load_server_options(flags)

    from msprobe_lite.upstream.reports.command import join_details

    with progress.activity("comparing the two files"):
        raise Exit(join_details(npu, gpu, options.out, options.policy))
