"""Defines the command `msprobe-lite prune`, and prints what it deleted."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from msprobe_lite.cli.app import EXIT_INCOMPLETE
from msprobe_lite.cli.flags import Flags, option_flags
from msprobe_lite.config.command_options import PruneOptions, options_from_flags
from msprobe_lite.config.options import DEFAULT_OUT
from msprobe_lite.errors import MsprobeError
from msprobe_lite.util import progress
from msprobe_lite.util.text import escape_controls, pluralize

_FOLDER_HELP = f"A folder of reports.  [default: {DEFAULT_OUT}]"
_TIME_UNITS = ((86_400, "day"), (3600, "hour"), (60, "minute"))


@option_flags("flags", PruneOptions)
def prune(
    folder: Annotated[Path, Argument(metavar="[DIR]", help=_FOLDER_HELP)] = Path(DEFAULT_OUT), *, flags: Flags
) -> None:
    """Free disk space by deleting the evidence of old runs.

    Evidence is the tensors of wrong calls, which `msprobe-lite repro` needs. Every verdict and report is kept, and
    so is the evidence of a run that is still going on. With no option, it only lists the evidence.

    Example: msprobe-lite prune --older-than 30d
    """
    options = options_from_flags(PruneOptions, flags)

    from rich.filesize import decimal

    from msprobe_lite.report.store.discovery import find_store
    from msprobe_lite.report.store.pruning import Fate, prune_evidence

    if not find_store(folder).parent.samefile(folder):
        raise MsprobeError(f"{folder} is not a folder of reports; name the folder that it is in")
    deleted = "would be deleted" if options.dry_run else "deleted"
    freed = kept = failures = 0
    with progress.activity("looking for evidence"):
        limits = options.older_than, options.max_bytes
        for run in prune_evidence(folder, older_than=limits[0], max_bytes=limits[1], dry_run=options.dry_run):
            if run.fate is Fate.DELETED:
                freed, fate = freed + run.nbytes, deleted
            else:
                kept, fate = kept + run.nbytes, run.fate.value
            failures += run.fate is Fate.FAILED
            details = run.problem or f"{decimal(run.nbytes)}, last written {_describe_age(run.seconds_since_write)}"
            with progress.hidden():
                print(escape_controls(f"{run.stores[0].stem}: {fate}: {details}"), flush=True)
    print(escape_controls(f"evidence in {folder}: {decimal(freed)} {deleted}, {decimal(kept)} kept"))
    if kept and limits == (None, None):
        print("to delete some, add --older-than 30d or --max-bytes 20GB")
    raise Exit(EXIT_INCOMPLETE if failures else 0)


def _describe_age(seconds: float) -> str:
    length, unit = next((each for each in _TIME_UNITS if seconds >= each[0]), (1, "second"))
    return f"{pluralize(int(seconds // length), unit)} ago"
