"""Reads the certificate revocation lists in `crl.pem`. A list applies while it is there, whatever its dates say."""

import logging
import re
from pathlib import Path
from typing import Any

from cryptography import x509

from msprobe_lite.transport.errors import TransportError
from msprobe_lite.transport.tls.files import CA_FILE

log = logging.getLogger(__name__)

_PEM_BLOCK = re.compile(rb"-----BEGIN X509 CRL-----.*?-----END X509 CRL-----", re.DOTALL)

# A certificate's issuer and serial number.
CertificateId = tuple[x509.Name, int]


def certificate_id(certificate: x509.Certificate) -> CertificateId:
    """Return the key under which a revocation list would name the certificate."""
    return certificate.issuer, certificate.serial_number


def read_crls(file: Path) -> list[x509.CertificateRevocationList]:
    """Return the lists in a file, or none if there is no such file.

    Raises:
        TransportError: The file is damaged, or a list is not signed by a CA in the `ca.crt` beside it. The list of
            another CA would silently revoke nothing.
    """
    try:
        if not file.exists():
            return []
        crls = [x509.load_pem_x509_crl(block) for block in _PEM_BLOCK.findall(file.read_bytes())]
        authorities: list[Any] = x509.load_pem_x509_certificates(file.with_name(CA_FILE).read_bytes())
        if not crls:
            raise ValueError("it holds no revocation list")
        for crl in crls:
            if not any(ca.subject == crl.issuer and crl.is_signature_valid(ca.public_key()) for ca in authorities):
                raise ValueError("ca.crt did not sign it")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise TransportError(f"{file} cannot be used ({reason}); restore it from the folder that has ca.key") from None
    return crls


def read_revoked(file: Path) -> set[CertificateId]:
    """Return the certificates that the lists in a file revoke."""
    return {(crl.issuer, entry.serial_number) for crl in read_crls(file) for entry in crl}


class RevocationList:
    """Keeps the set `revoked` up to date with a file that may change while the server runs."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._version = self._version_on_disk()
        self.revoked = read_revoked(file)

    def refresh(self) -> None:
        """Read the file again if it has changed. If it is now unusable, log that and keep the previous set."""
        if (version := self._version_on_disk()) != self._version:
            self._version = version
            try:
                self.revoked = read_revoked(self._file)
            except TransportError as error:
                log.warning("%s; until then the previous list applies", error)

    def _version_on_disk(self) -> tuple[int, ...]:
        try:
            status = self._file.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_ctime_ns, status.st_size
