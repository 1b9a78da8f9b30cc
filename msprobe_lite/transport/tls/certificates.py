"""Makes a certificate authority (CA) in a folder, and issues and revokes key pairs with it."""

import contextlib
import fcntl
import ipaddress
import os
import re
import socket
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any, Literal

import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from msprobe_lite.transport.errors import TransportError
from msprobe_lite.transport.tls.crl import certificate_id, read_crls, read_revoked
from msprobe_lite.transport.tls.files import CA_FILE, CRL_FILE, SERVER_FILES, require_files
from msprobe_lite.transport.tls.passwords import new_key_password, password_for, wrong_password_error

LIFETIME = timedelta(days=3650)
# Hosts without a network often have a wrong clock.
BACKDATING = timedelta(days=2)
_KEY_MODE = 0o600
_PEM = serialization.Encoding.PEM
# The certificates that the server had before names were added. They have its key, so they are revoked with it.
_FORMER_CERTIFICATES = "server.former.crt"


def ensure_certificates(directory: Path, extra_names: Iterable[str] = ()) -> Literal["made", "extended", "kept"]:
    """Fill a missing or empty folder with a CA and two key pairs, and return what was done.

    In a filled folder, only reissue `server.crt`, and only if it lacks one of the extra host names or addresses.
    """
    extra = [_alternative_name(name) for name in extra_names]
    try:
        if not directory.exists() or all(path.name.startswith(".") for path in directory.iterdir()):
            _create_ca_and_key_pairs(directory, [*_local_names(), *extra])
            return "made"
        require_files(directory, SERVER_FILES)
        if not extra or set(extra) <= set(covered := _server_names(directory)):
            return "kept"
        _reissue_server_certificate(directory, [*covered, *extra])
    except OSError as error:
        raise TransportError(
            f"cannot keep certificates in {directory}: {error.strerror}; name another folder"
        ) from None
    except (ValueError, TypeError, x509.ExtensionNotFound) as error:
        raise TransportError(f"cannot add names to {directory / 'server.crt'}: {error}; name an empty folder") from None
    return "extended"


def issue(directory: Path, name: str) -> Path:
    """Make a key pair for `server`, `client` or a further client of that name, and return its folder.

    Raises:
        TransportError: It has a certificate that is not revoked, or the folder has no CA key.
    """
    certificate = _certificate_path(directory, name)
    with _locked_ca(directory, f"issue {certificate}") as (issuer, ca_key):
        if certificate.exists() and certificate_id(_read_certificates(certificate)[0]) not in read_revoked(
            directory / CRL_FILE
        ):
            raise ValueError("it is there, and valid until it is revoked")
        password = new_key_password()
        key, folder = ec.generate_private_key(ec.SECP256R1()), certificate.parent
        names = (
            [*_local_names(), *(_server_names(directory) if certificate.exists() else ())] if name == "server" else []
        )
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        _write_key(certificate.with_suffix(".key"), key, password)
        _write(certificate, _sign_certificate(certificate.stem, key.public_key(), issuer, ca_key, names, name))
        for shared in (CA_FILE, CRL_FILE) if folder != directory else ():
            if (directory / shared).exists():
                _write(folder / shared, (directory / shared).read_bytes())
    return folder


def revoke(directory: Path, name: str) -> None:
    """Add the certificate of `server`, `client` or a further client to the folder's `crl.pem`."""
    certificate, now = _certificate_path(directory, name), datetime.now(timezone.utc)
    with _locked_ca(directory, f"revoke {certificate}") as (issuer, ca_key):
        former = (
            _read_certificates(directory / _FORMER_CERTIFICATES)
            if name == "server" and (directory / _FORMER_CERTIFICATES).exists()
            else []
        )
        if (current := _read_certificates(certificate)[0]).issuer != issuer:
            raise ValueError("ca.crt did not sign it")
        crls = read_crls(directory / CRL_FILE)
        entries = {entry.serial_number: entry for each in crls if each.issuer == issuer for entry in each}
        for serial in (each.serial_number for each in (current, *former)):
            entries.setdefault(serial, x509.RevokedCertificateBuilder(serial, now).build())
        builder = x509.CertificateRevocationListBuilder(
            issuer, now - BACKDATING, now + LIFETIME, revoked_certificates=list(entries.values())
        )
        crls = [builder.sign(ca_key, hashes.SHA256()), *(each for each in crls if each.issuer != issuer)]
        _write(directory / CRL_FILE, b"".join(each.public_bytes(_PEM) for each in crls))


def load_key(path: Path) -> Any:
    """Return a private key, decrypted with the password from the environment if it needs one."""
    password = password_for(path)
    try:
        return serialization.load_pem_private_key(path.read_bytes(), password or None)
    except ValueError:
        if password:
            raise wrong_password_error(path) from None
        raise


def covered_names(directory: Path) -> list[str]:
    """Return the host names and addresses for which the server's certificate is valid."""
    try:
        return [str(name.value) for name in _server_names(directory)]
    except (ValueError, x509.ExtensionNotFound):
        return []


def _server_names(directory: Path) -> list[x509.GeneralName]:
    certificate = x509.load_pem_x509_certificate((directory / "server.crt").read_bytes())
    return list(certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)


def _local_names() -> list[x509.GeneralName]:
    """Return the names and addresses of this host, including loopback."""
    host = socket.gethostname()
    addresses = [
        entry.address.partition("%")[0]
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
    names = [host, host.partition(".")[0], socket.getfqdn(), "localhost", "127.0.0.1", "::1", *addresses]
    return [_alternative_name(name) for name in names if name]


def _alternative_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        pass
    try:
        if name and not set(name) & set(" :/,"):
            return x509.DNSName(name.encode("idna").decode().lower())
    except UnicodeError:
        pass
    raise TransportError(f"{name!r} is neither a host name nor an IP address; give one of those, without a port")


def _create_ca_and_key_pairs(directory: Path, names: list[x509.GeneralName]) -> None:
    password = new_key_password()
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    keys = {role: ec.generate_private_key(ec.SECP256R1()) for role in ("ca", "server", "client")}
    # With a unique name, another server's CA is reported as unknown, which is a clearer error than a bad signature.
    issuer = _subject(f"CA {os.urandom(4).hex()}")
    for role, key in keys.items():
        _write_key(directory / f"{role}.key", key, password)
        _write(directory / f"{role}.crt", _sign_certificate(role, key.public_key(), issuer, keys["ca"], names))


def _reissue_server_certificate(directory: Path, names: list[x509.GeneralName]) -> None:
    certificate, former = directory / "server.crt", directory / _FORMER_CERTIFICATES
    with _locked_ca(directory, f"add names to {certificate}") as (issuer, ca_key):
        if certificate_id(old := _read_certificates(certificate)[0]) in read_revoked(directory / CRL_FILE):
            raise ValueError("it is revoked; msprobe-lite certs --issue server makes a new one")
        _write(former, (former.read_bytes() if former.exists() else b"") + old.public_bytes(_PEM))
        _write(certificate, _sign_certificate("server", old.public_key(), issuer, ca_key, names))


@contextlib.contextmanager
def _locked_ca(directory: Path, task: str) -> Iterator[tuple[x509.Name, Any]]:
    """Yield the CA's name and key, to one process at a time. Any error inside becomes "cannot `task`: ..."."""
    try:
        if not (directory / "ca.key").is_file():
            raise ValueError("ca.key is not there to sign it; name the folder that msprobe-lite certs filled")
        with (directory / "ca.key").open("rb") as lock:
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield _read_certificates(directory / CA_FILE)[0].subject, load_key(directory / "ca.key")
    except (OSError, ValueError, TypeError, x509.ExtensionNotFound) as error:
        raise TransportError(f"cannot {task}: {getattr(error, 'strerror', None) or error}") from None


def _certificate_path(directory: Path, name: str) -> Path:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}", name):
        raise TransportError(f"{name!r} cannot name a certificate; use up to 40 letters, digits, dots and dashes")
    return directory / f"{name}.crt" if name in ("server", "client") else directory / "clients" / name / "client.crt"


def _read_certificates(path: Path) -> list[x509.Certificate]:
    return x509.load_pem_x509_certificates(path.read_bytes())


def _write_key(path: Path, key: ec.EllipticCurvePrivateKey, password: bytes | None) -> None:
    encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    _write(path, key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, encryption), _KEY_MODE)


def _write(path: Path, data: bytes, mode: int = 0o644) -> None:
    """Replace a file atomically, since a server may be reading it."""
    temporary = path.with_name(f".{path.name}.draft")
    temporary.unlink(missing_ok=True)
    with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(data)
    temporary.replace(path)


def _subject(role: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"msprobe_lite {role}")])


def _sign_certificate(
    role: str, public_key: Any, issuer: x509.Name, ca_key: Any, names: list[x509.GeneralName], holder: str = ""
) -> bytes:
    """Return a certificate in PEM for the role `ca`, `server` or `client`. Only a server's has the `names`."""
    now, is_ca = datetime.now(timezone.utc), role == "ca"
    usage = x509.KeyUsage(
        digital_signature=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder()
        .subject_name(issuer if is_ca else _subject(holder or role))
        .issuer_name(issuer)
        .public_key(public_key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - BACKDATING)
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), critical=False)
    )
    if not is_ca:
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if role == "server" else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
    if role == "server":
        builder = builder.add_extension(x509.SubjectAlternativeName(dict.fromkeys(names)), critical=False)
    return builder.sign(ca_key, hashes.SHA256()).public_bytes(_PEM)
