"""Makes a CA, and issues and revokes key pairs."""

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

from msprobe_lite.transport.errors import LinkError
from msprobe_lite.transport.keys import KEY_MODE, new_key_password, password_for, wrong_password
from msprobe_lite.transport.revocation import identity_of, read_lists, revoked_in
from msprobe_lite.transport.tls import CRL_FILE, SERVER_FILES, require_files

LIFETIME = timedelta(days=3650)
# Hosts without a network often have a wrong clock.
BACKDATING = timedelta(days=2)
_PEM = serialization.Encoding.PEM
# Those that the server had before it got further names. They have its key, and are revoked with it.
_FORMER = "server.former.crt"


def ensure_certificates(directory: Path, extra_names: Iterable[str] = ()) -> Literal["made", "extended", "kept"]:
    """Fills a missing or empty folder. In a filled one, reissues `server.crt` if it lacks one of the extra names."""
    extra = [_alternative_name(name) for name in extra_names]
    try:
        if not directory.exists() or all(path.name.startswith(".") for path in directory.iterdir()):
            _make_all(directory, [*_local_names(), *extra])
            return "made"
        require_files(directory, SERVER_FILES)
        if not extra or set(extra) <= set(covered := _covered(directory)):
            return "kept"
        _extend(directory, [*covered, *extra])
    except OSError as error:
        raise LinkError(f"cannot keep certificates in {directory}: {error.strerror}; name another folder") from None
    except (ValueError, TypeError, x509.ExtensionNotFound) as error:
        raise LinkError(f"cannot add names to {directory / 'server.crt'}: {error}; name an empty folder") from None
    return "extended"


def issue(directory: Path, name: str) -> Path:
    """A new key pair for `server`, `client` or a further client, unless it has a valid one. Returns its folder."""
    certificate = _certificate_of(directory, name)
    with _as_authority(directory, f"issue {certificate}") as (issuer, authority):
        if certificate.exists() and identity_of(_read(certificate)[0]) not in revoked_in(directory / CRL_FILE):
            raise ValueError("it is there, and valid until it is revoked")
        password = new_key_password()
        key, folder = ec.generate_private_key(ec.SECP256R1()), certificate.parent
        names = [*_local_names(), *(_covered(directory) if certificate.exists() else ())] if name == "server" else []
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        _write_key(certificate.with_suffix(".key"), key, password)
        _write(certificate, _issue(certificate.stem, key.public_key(), issuer, authority, names, name))
        for shared in ("ca.crt", CRL_FILE) if folder != directory else ():
            if (directory / shared).exists():
                _write(folder / shared, (directory / shared).read_bytes())
    return folder


def revoke(directory: Path, name: str) -> None:
    certificate, now = _certificate_of(directory, name), datetime.now(timezone.utc)
    with _as_authority(directory, f"revoke {certificate}") as (issuer, authority):
        former = _read(directory / _FORMER) if name == "server" and (directory / _FORMER).exists() else []
        if (current := _read(certificate)[0]).issuer != issuer:
            raise ValueError("ca.crt did not sign it")
        lists = read_lists(directory / CRL_FILE)
        entries = {entry.serial_number: entry for each in lists if each.issuer == issuer for entry in each}
        for serial in (each.serial_number for each in (current, *former)):
            entries.setdefault(serial, x509.RevokedCertificateBuilder(serial, now).build())
        builder = x509.CertificateRevocationListBuilder(
            issuer, now - BACKDATING, now + LIFETIME, revoked_certificates=list(entries.values())
        )
        lists = [builder.sign(authority, hashes.SHA256()), *(each for each in lists if each.issuer != issuer)]
        _write(directory / CRL_FILE, b"".join(each.public_bytes(_PEM) for each in lists))


def load_key(path: Path) -> Any:
    password = password_for(path)
    try:
        return serialization.load_pem_private_key(path.read_bytes(), password or None)
    except ValueError:
        if password:
            raise wrong_password(path) from None
        raise


def covered_names(directory: Path) -> list[str]:
    try:
        return [str(name.value) for name in _covered(directory)]
    except (ValueError, x509.ExtensionNotFound):
        return []


def _covered(directory: Path) -> list[x509.GeneralName]:
    certificate = x509.load_pem_x509_certificate((directory / "server.crt").read_bytes())
    return list(certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)


def _local_names() -> list[x509.GeneralName]:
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
    raise LinkError(f"{name!r} is neither a host name nor an IP address; give one of those, without a port")


def _make_all(directory: Path, names: list[x509.GeneralName]) -> None:
    password = new_key_password()
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    keys = {role: ec.generate_private_key(ec.SECP256R1()) for role in ("ca", "server", "client")}
    # A name of its own makes another server's CA an unknown one, which is the clearer error.
    issuer = _subject(f"CA {os.urandom(4).hex()}")
    for role, key in keys.items():
        _write_key(directory / f"{role}.key", key, password)
        _write(directory / f"{role}.crt", _issue(role, key.public_key(), issuer, keys["ca"], names))


def _extend(directory: Path, names: list[x509.GeneralName]) -> None:
    certificate, former = directory / "server.crt", directory / _FORMER
    with _as_authority(directory, f"add names to {certificate}") as (issuer, authority):
        if identity_of(old := _read(certificate)[0]) in revoked_in(directory / CRL_FILE):
            raise ValueError("it is revoked; msprobe-lite certs --issue server makes a new one")
        _write(former, (former.read_bytes() if former.exists() else b"") + old.public_bytes(_PEM))
        _write(certificate, _issue("server", old.public_key(), issuer, authority, names))


@contextlib.contextmanager
def _as_authority(directory: Path, task: str) -> Iterator[tuple[x509.Name, Any]]:
    """The CA's name and key, for one process at a time."""
    try:
        if not (directory / "ca.key").is_file():
            raise ValueError("ca.key is not there to sign it; name the folder that msprobe-lite certs filled")
        with (directory / "ca.key").open("rb") as lock:
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield _read(directory / "ca.crt")[0].subject, load_key(directory / "ca.key")
    except (OSError, ValueError, TypeError, x509.ExtensionNotFound) as error:
        raise LinkError(f"cannot {task}: {getattr(error, 'strerror', None) or error}") from None


def _certificate_of(directory: Path, name: str) -> Path:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}", name):
        raise LinkError(f"{name!r} cannot name a certificate; use up to 40 letters, digits, dots and dashes")
    return directory / f"{name}.crt" if name in ("server", "client") else directory / "clients" / name / "client.crt"


def _read(path: Path) -> list[x509.Certificate]:
    return x509.load_pem_x509_certificates(path.read_bytes())


def _write_key(path: Path, key: ec.EllipticCurvePrivateKey, password: bytes | None) -> None:
    encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    _write(path, key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, encryption), KEY_MODE)


def _write(path: Path, data: bytes, mode: int = 0o644) -> None:
    """All at once, since a server may be reading it."""
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(data)
    draft.replace(path)


def _subject(role: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"msprobe_lite {role}")])


def _issue(
    role: str, public_key: Any, issuer: x509.Name, authority: Any, names: list[x509.GeneralName], holder: str = ""
) -> bytes:
    now, is_authority = datetime.now(timezone.utc), role == "ca"
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder()
        .subject_name(issuer if is_authority else _subject(holder or role))
        .issuer_name(issuer)
        .public_key(public_key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - BACKDATING)
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()), critical=False)
    )
    if not is_authority:
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if role == "server" else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
    if role == "server":
        builder = builder.add_extension(x509.SubjectAlternativeName(dict.fromkeys(names)), critical=False)
    return builder.sign(authority, hashes.SHA256()).public_bytes(_PEM)
