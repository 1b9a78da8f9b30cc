"""Turns the name of a role, which may be any text, into a safe part of a file name."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Mapping

# At four bytes a character, the longest file name stays under 255 bytes.
_MAX_CHARACTERS = 40


def role_in_file_names(role: str, earlier: Mapping[str, str]) -> str:
    """Return the part of a file name that stands for a role. `earlier` has those of the run's roles so far.

    It keeps the letters and digits of any script. If another role has the same, in any letter case, a hash follows.
    """
    if role in earlier:
        return earlier[role]
    part = re.sub(r"[\W_]+", "-", unicodedata.normalize("NFC", role))[:_MAX_CHARACTERS]
    part = os.fsdecode(part.encode())  # the server's locale may lack these letters
    if part.casefold() in {other.casefold() for other in earlier.values()}:
        return f"{part}_{hashlib.sha256(role.encode(errors='surrogatepass')).hexdigest()[:12]}"
    return part
