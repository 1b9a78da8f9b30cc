"""The certificate folder, and the client's TLS settings."""

import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msprobe_lite.transport.errors import LinkError, Revoked
from msprobe_lite.transport.keys import password_for, wrong_password

CLIENT_FILES = ("ca.crt", "client.crt", "client.key")
SERVER_FILES = ("ca.crt", "server.crt", "server.key")
CRL_FILE = "crl.pem"
COPY_ADVICE = "copy ca.crt, client.crt and client.key from the server's --tls folder"
_ADVICE = {CLIENT_FILES: COPY_ADVICE, SERVER_FILES: "restore them, or name an empty folder to make new ones"}


def require_files(directory: Path, names: Sequence[str]) -> list[Path]:
    if missing := [name for name in names if not (directory / name).is_file()]:
        advice = _ADVICE[CLIENT_FILES if names == CLIENT_FILES else SERVER_FILES]
        if names == SERVER_FILES and missing == ["ca.crt"]:
            advice += "; mindstudio-probe 1.0.3's folder has none, and needs --anonymous-clients"
        raise LinkError(f"the certificate folder {directory} lacks {', '.join(missing)}; {advice}")
    return [directory / name for name in names]


class _ClientContext(ssl.SSLContext):
    """Reads the revocation list anew for each connection. `ssl` would read it once, and refuse one that is old."""

    crl: Path

    def wrap_socket(self, *arguments: Any, **keywords: Any) -> ssl.SSLSocket:
        stream = super().wrap_socket(*arguments, **keywords)
        try:
            if self.crl.exists():
                _require_unrevoked(stream.getpeercert(binary_form=True) or b"", self.crl)
        except BaseException:
            stream.close()
            raise
        return stream


def _require_unrevoked(certificate: bytes, crl: Path) -> None:
    from cryptography import x509  # most jobs have no list, and need not load it

    from msprobe_lite.transport.revocation import identity_of, revoked_in

    try:
        revoked = revoked_in(crl)
    except LinkError as error:
        raise Revoked(str(error)) from None
    if identity_of(x509.load_der_x509_certificate(certificate)) in revoked:
        raise Revoked(f"the server's certificate is revoked in {crl}; restart the server with a new one")


def client_context(directory: Path) -> ssl.SSLContext:
    """Trusts the folder's CA alone, and checks the server's name."""
    authority, certificate, key = require_files(directory, CLIENT_FILES)
    context, password = _ClientContext(ssl.PROTOCOL_TLS_CLIENT), b""
    context.minimum_version, context.crl = ssl.TLSVersion.TLSv1_2, directory / CRL_FILE
    try:
        context.load_verify_locations(authority)
        password = password_for(key)
        context.load_cert_chain(certificate, key, password)  # with None, OpenSSL would prompt inside a training job
    except (OSError, ValueError) as error:
        if password and getattr(error, "reason", None) != "KEY_VALUES_MISMATCH":
            raise wrong_password(key) from None
        reason = (getattr(error, "reason", None) or getattr(error, "strerror", None) or "").lower().replace("_", " ")
        raise LinkError(f"the certificates in {directory} cannot be used ({reason}); {COPY_ADVICE}") from None
    return context
