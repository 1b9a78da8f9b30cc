"""The certificate folder, and the client's TLS settings."""

import ssl
from collections.abc import Sequence
from pathlib import Path

from msprobe_lite.transport.errors import LinkError

CLIENT_FILES = ("ca.crt", "client.crt", "client.key")
SERVER_FILES = ("ca.crt", "server.crt", "server.key")
COPY_ADVICE = "copy ca.crt, client.crt and client.key from the server's --tls folder"
_ADVICE = {CLIENT_FILES: COPY_ADVICE, SERVER_FILES: "restore them, or name an empty folder to make new ones"}


def require_files(directory: Path, names: Sequence[str]) -> list[Path]:
    if missing := [name for name in names if not (directory / name).is_file()]:
        advice = _ADVICE[CLIENT_FILES if names == CLIENT_FILES else SERVER_FILES]
        raise LinkError(f"the certificate folder {directory} lacks {', '.join(missing)}; {advice}")
    return [directory / name for name in names]


def client_context(directory: Path) -> ssl.SSLContext:
    """Trusts the folder's CA alone, and checks the server's name."""
    authority, certificate, key = require_files(directory, CLIENT_FILES)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_verify_locations(authority)
        context.load_cert_chain(certificate, key, password="")  # never a prompt inside a training job
    except OSError as error:
        reason = (getattr(error, "reason", None) or error.strerror or "").lower().replace("_", " ")
        raise LinkError(f"the certificates in {directory} cannot be used ({reason}); {COPY_ADVICE}") from None
    return context
