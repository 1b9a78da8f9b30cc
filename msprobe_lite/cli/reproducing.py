"""`msprobe-lite repro`: its flags."""

import keyword
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from msprobe_lite.cli.reporting import RunName, RunPath
from msprobe_lite.cli.server import BenchModules, Config
from msprobe_lite.cli.sweeping import Fault, Library, Simulate, launch_without_task_queue
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.config.options import server_options
from msprobe_lite.util.text import halfwidth


def repro(
    path: RunPath,
    name: Annotated[str, Argument(metavar="NAME", help="A row, as in Aten.mm.12, or an operator, as in mm.")],
    out: Annotated[Path, Option(metavar="FILE.py", help="The script. Its data goes beside it.")] = Path("repro.py"),
    rank: Annotated[int | None, Option(metavar="N", help="[default: any]")] = None,
    run: RunName = None,
    shrink: Annotated[bool, Option("--shrink", help="Cut it down while the fault remains. Needs the device.")] = False,
    device: Annotated[str | None, Option(metavar="NAME", help="To shrink on.  [default: the recorded type]")] = None,
    library: Library = None,
    simulate: Simulate = False,
    fault: Fault = None,
    bench_modules: BenchModules = None,
    config: Config = None,
) -> None:
    """Write a script that shows a wrong call with nothing but torch."""
    if out.suffix != ".py" or out.is_dir():
        raise MsprobeError(f"--out names the script, as in repro.py; {out} cannot be one")
    if (device or simulate or fault) and not shrink:
        raise MsprobeError("a device is only used to shrink; add --shrink")
    library, fault = library and halfwidth(library), fault and halfwidth(fault)
    if library is not None and not _is_importable_name(library):
        raise MsprobeError(f"--library {library!r} names no function; write it as in flag_gems:use_gems")
    policy = server_options({"bench_modules": bench_modules or None}, config).policy
    if shrink:
        launch_without_task_queue()

    from msprobe_lite.cli.loading import in_plain_words
    from msprobe_lite.cli.repro_run import Shrinking, run_repro
    from msprobe_lite.report.picking import pick_call
    from msprobe_lite.report.reading import find_store

    with in_plain_words():
        row, body = pick_call(find_store(path, run), name, rank)
        raise Exit(run_repro(row, body, out, policy, library, Shrinking(device, simulate, fault) if shrink else None))


def _is_importable_name(name: str) -> bool:
    """It becomes code in the script, and need not be installed on this host."""
    module, _, path = name.partition(":")
    return all(part.isidentifier() and not keyword.iskeyword(part) for part in f"{module}.{path}".split("."))
