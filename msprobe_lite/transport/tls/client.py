"""Builds the client's TLS settings with the standard library's `ssl`."""

import ssl
from pathlib import Path
from typing import Any

from msprobe_lite.transport.errors import CertificateRevoked, TransportError
from msprobe_lite.transport.tls.files import CLIENT_FILES, COPY_ADVICE, CRL_FILE, require_files
from msprobe_lite.transport.tls.passwords import password_for, wrong_password_error


def client_context(directory: Path) -> ssl.SSLContext:
    """Return a context that shows the folder's client certificate, trusts only its CA, and checks the server's name."""
    ca_certificate, certificate, key = require_files(directory, CLIENT_FILES)
    context, password = _ClientContext(ssl.PROTOCOL_TLS_CLIENT), b""
    context.minimum_version, context.crl = ssl.TLSVersion.TLSv1_2, directory / CRL_FILE
    try:
        context.load_verify_locations(ca_certificate)
        password = password_for(key)
        context.load_cert_chain(certificate, key, password)  # with None, OpenSSL would prompt inside a training job
    except (OSError, ValueError) as error:
        if password and getattr(error, "reason", None) != "KEY_VALUES_MISMATCH":
            raise wrong_password_error(key) from None
        reason = (getattr(error, "reason", None) or getattr(error, "strerror", None) or "").lower().replace("_", " ")
        raise TransportError(f"the certificates in {directory} cannot be used ({reason}); {COPY_ADVICE}") from None
    return context


class _ClientContext(ssl.SSLContext):
    """Reads the revocation list again for each connection. `ssl` would read it once, and refuse an old one."""

    crl: Path

    def wrap_socket(self, *args: Any, **kwargs: Any) -> ssl.SSLSocket:
        stream = super().wrap_socket(*args, **kwargs)
        try:
            if self.crl.exists():
                _require_not_revoked(stream.getpeercert(binary_form=True) or b"", self.crl)
        except BaseException:
            stream.close()
            raise
        return stream


def _require_not_revoked(certificate: bytes, crl: Path) -> None:
    from cryptography import x509  # most jobs have no list, and need not load this library

    from msprobe_lite.transport.tls.crl import certificate_id, read_revoked

    try:
        revoked = read_revoked(crl)
    except TransportError as error:
        raise CertificateRevoked(str(error)) from None
    if certificate_id(x509.load_der_x509_certificate(certificate)) in revoked:
        raise CertificateRevoked(f"the server's certificate is revoked in {crl}; restart the server with a new one")
