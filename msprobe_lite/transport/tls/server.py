"""Builds the server's TLS settings with pyOpenSSL, and inspects a client's TLS session."""

from pathlib import Path
from typing import Any

from cryptography import x509
from OpenSSL import SSL
from twisted.internet.interfaces import IOpenSSLContextFactory
from zope.interface import implementer  # type: ignore[import-untyped]

from msprobe_lite.transport.errors import TransportError
from msprobe_lite.transport.tls.certificates import load_key
from msprobe_lite.transport.tls.crl import CertificateId, RevocationList, certificate_id
from msprobe_lite.transport.tls.files import CA_FILE, CRL_FILE, SERVER_FILES, require_files

# pyOpenSSL gives the reason of an error only as OpenSSL's fixed string.
_UNTRUSTED_CLIENT_REASONS = ("certificate verify failed", "peer did not return a certificate")


@implementer(IOpenSSLContextFactory)
class MutualTLS:
    """Tells Twisted to accept TLS 1.2 or later, and only from clients whose certificate our CA has signed.

    With `admits_anonymous`, other clients complete the handshake too and the folder needs no CA. `is_anonymous` tells
    the two kinds apart.
    """

    def __init__(self, directory: Path, admits_anonymous: bool = False) -> None:
        has_ca = (directory / CA_FILE).exists() or not admits_anonymous
        *_, certificate, key = require_files(directory, SERVER_FILES if has_ca else SERVER_FILES[1:])
        self._context = context = SSL.Context(SSL.TLS_SERVER_METHOD)
        context.set_min_proto_version(SSL.TLS1_2_VERSION)
        if admits_anonymous:
            context.set_verify(SSL.VERIFY_PEER, _accept_but_mark_unverified)
        else:
            context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT)
        # Every connection shows its whole chain exactly once, so that each certificate in it can be revoked.
        context.set_options(SSL.OP_NO_TICKET | SSL.OP_NO_RENEGOTIATION)
        context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
        context.set_session_id(b"msprobe_lite")
        try:
            if has_ca:
                context.load_verify_locations(str(directory / CA_FILE))
            context.use_certificate_chain_file(str(certificate))
            context.use_privatekey(load_key(key))
            context.check_privatekey()
            own_certificate = x509.load_pem_x509_certificate(certificate.read_bytes())
        except (SSL.Error, OSError, ValueError) as error:
            raise TransportError(
                f"the certificates in {directory} cannot be used ({_openssl_reason(error)}); "
                "restore them, or give --tls an empty folder to make new ones"
            ) from None
        self.revocations = RevocationList(directory / CRL_FILE)
        if certificate_id(own_certificate) in self.revocations.revoked:
            raise TransportError(f"{certificate} is revoked; run msprobe-lite certs {directory} --issue server")

    def getContext(self) -> SSL.Context:
        """Return the context, for Twisted."""
        return self._context


def is_anonymous(session: Any) -> bool:
    """Return whether the client showed no certificate, or one that our CA has not signed."""
    return session.get_peer_certificate() is None or "is_unverified" in vars(session)


def certificate_chain(session: Any) -> set[CertificateId]:
    """Return the client's certificate and those of its issuers."""
    return {certificate_id(certificate.to_cryptography()) for certificate in session.get_verified_chain() or ()}


def explain_handshake_error(error: Exception) -> str:
    """Return the reason of a failed handshake, with advice if the client had no trusted certificate."""
    reason = _openssl_reason(error)
    if reason in _UNTRUSTED_CLIENT_REASONS:
        return f"{reason}; if it is mindstudio-probe 1.0.3, --anonymous-clients admits it"
    return reason


def _accept_but_mark_unverified(session: Any, _certificate: Any, _error: int, _depth: int, is_valid: int) -> bool:
    if not is_valid:
        session.is_unverified = True
    return True


def _openssl_reason(error: Exception) -> str:
    details = error.args[0] if error.args else None
    return str(details[0][-1]) if isinstance(details, list) and details else str(error).partition(". ")[0]
