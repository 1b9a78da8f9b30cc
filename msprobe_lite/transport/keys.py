"""Private keys: their password, which is never asked for, and who may read them."""

import logging
import os
from pathlib import Path

from msprobe_lite.transport.errors import LinkError

log = logging.getLogger(__name__)

PASSWORD_VARIABLE = "MSPROBE_KEY_PASSWORD"
PASSWORD_FILE_VARIABLE = "MSPROBE_KEY_PASSWORD_FILE"
KEY_MODE = 0o600


def key_password() -> bytes:
    """Empty if there is none."""
    password, file = os.environ.get(PASSWORD_VARIABLE, ""), os.environ.get(PASSWORD_FILE_VARIABLE, "")
    if password or not file:
        return os.fsencode(password)
    try:
        with open(file, "rb") as lines:
            return lines.readline(1024).rstrip(b"\r\n")
    except OSError as error:
        raise LinkError(f"cannot read {file}: {error.strerror}; check {PASSWORD_FILE_VARIABLE}") from None


def password_for(key: Path) -> bytes:
    """Empty if that key needs none."""
    if key.stat().st_mode & 0o077:
        log.warning("other users can read %s; run chmod 600 on it", key)
    if b"ENCRYPTED" not in key.read_bytes():
        return b""
    if not (password := key_password()):
        raise LinkError(f"{key} is encrypted; set {PASSWORD_VARIABLE}, or {PASSWORD_FILE_VARIABLE}")
    return password


def wrong_password(key: Path) -> LinkError:
    return LinkError(f"the password does not open {key}; check {PASSWORD_VARIABLE}, or {PASSWORD_FILE_VARIABLE}")
