"""The one exception that users meet."""

import tempfile
from pathlib import Path


class MsprobeError(Exception):
    """The check cannot be set up. The message is one line that names the cause and the way out."""


def require_writable(directory: Path, option: str) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise MsprobeError(f"cannot write to {directory}: {reason}; give {option} a folder you can write to") from None
