"""Finds the password of a private key in the environment. It never prompts for one."""

import contextlib
import io
import logging
import os
from pathlib import Path

from msprobe_lite.transport.errors import TransportError
from msprobe_lite.util.text import UnreadableFile, decode_text, read_bytes

log = logging.getLogger(__name__)

PASSWORD_VARIABLE = "MSPROBE_KEY_PASSWORD"
PASSWORD_FILE_VARIABLE = "MSPROBE_KEY_PASSWORD_FILE"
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
            password = _decode_first_line(_read_password_file(Path(file)), Path(file))
        except UnreadableFile as error:
            raise TransportError(f"{error}; check {PASSWORD_FILE_VARIABLE}") from None
    else:
        source, password = PASSWORD_FILE_VARIABLE if text is None else PASSWORD_VARIABLE, os.fsencode(text or "")
    if not password.decode(errors="replace").strip():
        raise TransportError(
            f"{source} is empty; give a password, or unset {PASSWORD_VARIABLE} and {PASSWORD_FILE_VARIABLE} "
            "to make unencrypted keys"
        )
    if len(password) > _MAX_PASSWORD_BYTES:
        raise TransportError(f"{source} is too long for a password; the limit is {_MAX_PASSWORD_BYTES} bytes")
    return password


def password_for(key: Path) -> bytes:
    """Return the password that opens a key, or b"" if it is not encrypted. Warn if other users can read the key."""
    if key.stat().st_mode & 0o077:
        log.warning("other users can read %s; run chmod 600 on it", key)
    if b"ENCRYPTED" not in (pem := key.read_bytes()):
        return b""
    text, file = os.environ.get(PASSWORD_VARIABLE), os.environ.get(PASSWORD_FILE_VARIABLE)
    if text:
        return os.fsencode(text)
    if not file:
        raise TransportError(f"{key} is encrypted; set {PASSWORD_VARIABLE}, or {PASSWORD_FILE_VARIABLE}")
    data = _read_password_file(Path(file))
    # A key from an earlier release, or from `openssl -passout file:`, has the undecoded first line as its password.
    undecoded = io.BytesIO(data).readline(1024).rstrip(b"\r\n")
    password = undecoded
    with contextlib.suppress(UnreadableFile):
        password = _decode_first_line(data, Path(file))
    if password != undecoded and _is_password_of(pem, undecoded):
        return undecoded
    if not password:
        raise TransportError(f"{key} is encrypted, and the first line of {file} is empty; put the password there")
    return password


def _read_password_file(file: Path) -> bytes:
    try:
        return read_bytes(file, _MAX_FILE_BYTES)
    except UnreadableFile as error:
        raise TransportError(f"{error}; check {PASSWORD_FILE_VARIABLE}") from None


def _decode_first_line(data: bytes, file: Path) -> bytes:
    """Return the first line in UTF-8, so that the password does not depend on how the file was saved."""
    return decode_text(data, file).partition("\n")[0].rstrip("\r").encode()


def _is_password_of(pem: bytes, password: bytes) -> bool:
    from cryptography.hazmat.primitives.serialization import load_pem_private_key  # most jobs need not load this

    try:
        load_pem_private_key(pem, password)
    except (ValueError, TypeError):
        return False
    return True


def wrong_password_error(key: Path) -> TransportError:
    """Return the error to raise when the password does not open a key."""
    return TransportError(f"the password does not open {key}; check {PASSWORD_VARIABLE}, or {PASSWORD_FILE_VARIABLE}")
