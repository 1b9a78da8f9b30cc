"""Defines the exceptions that the packages share, and the causes of a skipped call."""

import tempfile
from enum import Enum
from pathlib import Path


class MsprobeError(Exception):
    """Reports that a command or a session cannot do its job.

    The message is one line. It names the cause, and says what the user can do.
    """


def require_writable(directory: Path, option: str) -> None:
    """Create the folder if needed, and raise `MsprobeError` if no file can be written in it.

    `option` is the flag or option that named the folder, for the message.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise MsprobeError(f"cannot write to {directory}: {reason}; give {option} a folder you can write to") from None


class SkipCause(Enum):
    """Says why a call has no verdict.

    The cause decides whether the run is incomplete, and what the report advises. The values are stored.
    """

    OTHER = ""
    # The server's config leaves the call out.
    EXCLUDED = "excluded"
    # The call has no output with a specified value, so nothing went unchecked.
    NO_VALUES = "no values"
    NO_REFERENCE = "no reference"
    # A user's reference raised an exception.
    REFERENCE_FAILED = "reference failed"
    # The kernel draws a dropout mask and does not return it.
    DROPOUT = "dropout"
    TOO_LARGE = "too large"
    # Another member of a collective is part of the run, but did not sample this call.
    NOT_SAMPLED_BY_ALL = "not sampled by all"
    # Our own code raised an exception.
    INTERNAL_ERROR = "internal error"


class CannotCheck(Exception):
    """Ends the check of a call, which becomes a SKIP with this message and cause."""

    def __init__(self, reason: str, cause: SkipCause = SkipCause.OTHER) -> None:
        super().__init__(reason)
        self.cause = cause


class FormatError(MsprobeError, ValueError):
    """Reports that a file or a record is not in a format that this release can read."""


class NotCapturable(Exception):
    """Reports that a call has an argument or a result that a record cannot store."""
