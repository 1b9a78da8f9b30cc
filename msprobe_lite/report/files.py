"""Creates the files of a report, which other users of the machine may not read."""

import os
from pathlib import Path

FILE_MODE = 0o640


def open_for_writing(path: Path, flags: int) -> int:
    """Open a file for writing with the given extra flags, and return its descriptor. A new file gets `FILE_MODE`."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | flags, FILE_MODE)
