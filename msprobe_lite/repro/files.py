"""Chooses the names of a reproducer's script and data, so that no file is ever overwritten."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

from msprobe_lite.errors import MsprobeError, require_writable
from msprobe_lite.repro.script import is_reproducer

log = logging.getLogger(__name__)

_DEFAULT_SCRIPT = Path("repro.py")


def require_usable(out: Path | None) -> None:
    """Raise `MsprobeError` if no reproducer can be written to `out`, or by default to the working directory."""
    if out and any(file.exists() for file in _files_of(out)) and not is_reproducer(out):
        raise MsprobeError(f"{out} or {out.with_suffix('.pt')} exists and is not a reproducer; give another --out")
    require_writable((out or _DEFAULT_SCRIPT).parent, "--out a file in")


@contextlib.contextmanager
def claim_script(out: Path | None) -> Iterator[Path]:
    """Yield the path for a new script. If the block fails, the script and its data are removed.

    By default that is the first free name of `repro.py`, `repro_2.py` and so on. A name that the user has chosen is
    kept, and an earlier reproducer that has it is renamed.
    """
    require_usable(out)
    if out and out.exists():
        renamed = _create_free_files(out)
        for old, new in zip(_files_of(out), _files_of(renamed), strict=True):
            if old.exists():
                old.replace(new)
            else:
                new.unlink()
        log.warning("the earlier %s is kept as %s", out, renamed)
    script = _create_free_files(out or _DEFAULT_SCRIPT)
    try:
        yield script
    except BaseException:
        for file in _files_of(script):
            file.unlink(missing_ok=True)
        raise


def _create_free_files(wanted: Path) -> Path:
    """Create an empty script and data file with the first free number, which no other process can then take."""
    numbers, script = itertools.count(2), wanted
    while True:
        with contextlib.suppress(FileExistsError), contextlib.ExitStack() as undo:
            for file in _files_of(script):
                file.touch(exist_ok=False)
                undo.callback(file.unlink)
            undo.pop_all()
            return script
        script = wanted.with_stem(f"{wanted.stem}_{next(numbers)}")


def _files_of(script: Path) -> tuple[Path, Path]:
    return script, script.with_suffix(".pt")
