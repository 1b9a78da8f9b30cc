"""The certificates that `crl.pem` lists. A list counts for as long as it is there, whatever its dates say."""

import logging
import re
from pathlib import Path
from typing import Any

from cryptography import x509

from msprobe_lite.transport.errors import LinkError

log = logging.getLogger(__name__)

_BLOCK = re.compile(rb"-----BEGIN X509 CRL-----.*?-----END X509 CRL-----", re.DOTALL)

# A certificate's issuer and serial number.
Identity = tuple[x509.Name, int]


def identity_of(certificate: x509.Certificate) -> Identity:
    return certificate.issuer, certificate.serial_number


def read_lists(file: Path) -> list[x509.CertificateRevocationList]:
    """Each must be signed by a CA in the `ca.crt` beside it: another's list would revoke nothing, in silence."""
    try:
        if not file.exists():
            return []
        lists = [x509.load_pem_x509_crl(block) for block in _BLOCK.findall(file.read_bytes())]
        authorities: list[Any] = x509.load_pem_x509_certificates(file.with_name("ca.crt").read_bytes())
        if not lists:
            raise ValueError("it holds no revocation list")
        for each in lists:
            if not any(ca.subject == each.issuer and each.is_signature_valid(ca.public_key()) for ca in authorities):
                raise ValueError("ca.crt did not sign it")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise LinkError(f"{file} cannot be used ({reason}); restore it from the folder that has ca.key") from None
    return lists


def revoked_in(file: Path) -> set[Identity]:
    return {(each.issuer, entry.serial_number) for each in read_lists(file) for entry in each}


class Revocations:
    """Follows the file as it changes."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._version = self._version_on_disk()
        self.revoked = revoked_in(file)

    def refresh(self) -> None:
        if (version := self._version_on_disk()) != self._version:
            self._version = version
            try:
                self.revoked = revoked_in(self._file)
            except LinkError as error:
                log.warning("%s; until then the list before it holds", error)

    def _version_on_disk(self) -> tuple[int, ...]:
        try:
            status = self._file.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_ctime_ns, status.st_size
