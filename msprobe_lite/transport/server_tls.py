"""The server's TLS settings."""

from pathlib import Path
from typing import Any

from cryptography import x509
from OpenSSL import SSL
from twisted.internet.interfaces import IOpenSSLContextFactory
from zope.interface import implementer  # type: ignore[import-untyped]

from msprobe_lite.transport.certificates import load_key
from msprobe_lite.transport.errors import LinkError
from msprobe_lite.transport.revocation import Identity, Revocations, identity_of
from msprobe_lite.transport.tls import CRL_FILE, SERVER_FILES, require_files


@implementer(IOpenSSLContextFactory)
class MutualTLS:
    """Twisted's context factory: TLS 1.2 or later, and only clients that our CA signed.

    If it `admits_anonymous` ones too, it needs no CA, and `is_anonymous` tells them apart.
    """

    def __init__(self, directory: Path, admits_anonymous: bool = False) -> None:
        authority = directory / SERVER_FILES[0]
        has_authority = authority.exists() or not admits_anonymous
        *_, certificate, key = require_files(directory, SERVER_FILES if has_authority else SERVER_FILES[1:])
        self._context = context = SSL.Context(SSL.TLS_SERVER_METHOD)
        context.set_min_proto_version(SSL.TLS1_2_VERSION)
        if admits_anonymous:
            context.set_verify(SSL.VERIFY_PEER, _note_doubt)
        else:
            context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT)
        # Every connection shows its whole chain, once, so that each link of it can be revoked.
        context.set_options(SSL.OP_NO_TICKET | SSL.OP_NO_RENEGOTIATION)
        context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
        context.set_session_id(b"msprobe_lite")
        try:
            if has_authority:
                context.load_verify_locations(str(authority))
            context.use_certificate_chain_file(str(certificate))
            context.use_privatekey(load_key(key))
            context.check_privatekey()
            own = x509.load_pem_x509_certificate(certificate.read_bytes())
        except (SSL.Error, OSError, ValueError) as error:
            raise LinkError(
                f"the certificates in {directory} cannot be used ({reason_of(error)}); "
                "restore them, or give --tls an empty folder to make new ones"
            ) from None
        self.revocations = Revocations(directory / CRL_FILE)
        if identity_of(own) in self.revocations.revoked:
            raise LinkError(f"{certificate} is revoked; run msprobe-lite certs {directory} --issue server")

    def getContext(self) -> SSL.Context:
        return self._context


def _note_doubt(connection: Any, _certificate: Any, _error: int, _depth: int, is_valid: int) -> bool:
    if not is_valid:
        connection.is_in_doubt = True
    return True


def is_anonymous(connection: Any) -> bool:
    return connection.get_peer_certificate() is None or "is_in_doubt" in vars(connection)


def failure_of(error: Exception) -> str:
    """Of a handshake."""
    reason = reason_of(error)
    lacks_trust = reason in ("certificate verify failed", "peer did not return a certificate")
    return f"{reason}; if it is mindstudio-probe 1.0.3, --anonymous-clients admits it" if lacks_trust else reason


def chain_of(connection: Any) -> set[Identity]:
    """The peer's certificate and those above it."""
    return {identity_of(certificate.to_cryptography()) for certificate in connection.get_verified_chain() or ()}


def reason_of(error: Exception) -> str:
    details = error.args[0] if error.args else None
    return str(details[0][-1]) if isinstance(details, list) and details else str(error).partition(". ")[0]
