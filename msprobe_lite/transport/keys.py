"""Private keys: their password, which is never asked for, and who may read them."""

import contextlib
import io
import logging
import os
from pathlib import Path

from msprobe_lite.transport.errors import LinkError
from msprobe_lite.util.text import UnreadableFile, decode_text, read_bytes

log = logging.getLogger(__name__)

PASSWORD_VARIABLE = "MSPROBE_KEY_PASSWORD"
PASSWORD_FILE_VARIABLE = "MSPROBE_KEY_PASSWORD_FILE"
KEY_MODE = 0o600
_MAX_FILE_BYTES = 1 << 20
# OpenSSL takes no longer password.
_MAX_PASSWORD_BYTES = 1023


def new_key_password() -> bytes | None:
    """Return the password for new keys, or None if neither variable is set. An empty password is an error."""
    text, file = os.environ.get(PASSWORD_VARIABLE), os.environ.get(PASSWORD_FILE_VARIABLE)
    if text is None and file is None:
        return None
    if file and not text:
        source = f"the first line of {file}"
        try:
            password = _first_line(_read(Path(file)), Path(file))
        except UnreadableFile as error:
            raise LinkError(f"{error}; check {PASSWORD_FILE_VARIABLE}") from None
    else:
        source, password = PASSWORD_FILE_VARIABLE if text is None else PASSWORD_VARIABLE, os.fsencode(text or "")
    if not password.decode(errors="replace").strip():
        raise LinkError(
            f"{source} is empty; give a password, or unset {PASSWORD_VARIABLE} and {PASSWORD_FILE_VARIABLE} "
            "to make unencrypted keys"
        )
    if len(password) > _MAX_PASSWORD_BYTES:
        raise LinkError(f"{source} is too long for a password; the limit is {_MAX_PASSWORD_BYTES} bytes")
    return password


def password_for(key: Path) -> bytes:
    """Return the password that opens a key. It is empty if the key is not encrypted."""
    if key.stat().st_mode & 0o077:
        log.warning("other users can read %s; run chmod 600 on it", key)
    if b"ENCRYPTED" not in (pem := key.read_bytes()):
        return b""
    text, file = os.environ.get(PASSWORD_VARIABLE), os.environ.get(PASSWORD_FILE_VARIABLE)
    if text:
        return os.fsencode(text)
    if not file:
        raise LinkError(f"{key} is encrypted; set {PASSWORD_VARIABLE}, or {PASSWORD_FILE_VARIABLE}")
    data = _read(Path(file))
    # A key from an earlier release, or from `openssl -passout file:`, has the undecoded first line as its password.
    undecoded = io.BytesIO(data).readline(1024).rstrip(b"\r\n")
    password = undecoded
    with contextlib.suppress(UnreadableFile):
        password = _first_line(data, Path(file))
    if password != undecoded and _opens(pem, undecoded):
        return undecoded
    if not password:
        raise LinkError(f"{key} is encrypted, and the first line of {file} is empty; put the password there")
    return password


def _read(file: Path) -> bytes:
    try:
        return read_bytes(file, _MAX_FILE_BYTES)
    except UnreadableFile as error:
        raise LinkError(f"{error}; check {PASSWORD_FILE_VARIABLE}") from None


def _first_line(data: bytes, file: Path) -> bytes:
    """Return it in UTF-8, so that the password does not depend on how the file was saved."""
    return decode_text(data, file).partition("\n")[0].rstrip("\r").encode()


def _opens(pem: bytes, password: bytes) -> bool:
    from cryptography.hazmat.primitives.serialization import load_pem_private_key  # most jobs need not load it

    try:
        load_pem_private_key(pem, password)
    except (ValueError, TypeError):
        return False
    return True


def wrong_password(key: Path) -> LinkError:
    return LinkError(f"the password does not open {key}; check {PASSWORD_VARIABLE}, or {PASSWORD_FILE_VARIABLE}")
