"""Makes a CA and the two key pairs."""

import ipaddress
import os
import socket
from collections.abc import Iterable
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any, Literal

import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from msprobe_lite.transport.errors import LinkError
from msprobe_lite.transport.tls import SERVER_FILES, require_files

LIFETIME = timedelta(days=3650)
# Hosts without a network often have a wrong clock.
BACKDATING = timedelta(days=2)
_PEM = serialization.Encoding.PEM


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
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    keys = {role: ec.generate_private_key(ec.SECP256R1()) for role in ("ca", "server", "client")}
    # A name of its own makes another server's CA an unknown one, which is the clearer error.
    issuer = _subject(f"CA {os.urandom(4).hex()}")
    for role, key in keys.items():
        pem = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        with open(os.open(directory / f"{role}.key", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(pem)
        (directory / f"{role}.crt").write_bytes(_issue(role, key.public_key(), issuer, keys["ca"], names))


def _extend(directory: Path, names: list[x509.GeneralName]) -> None:
    if not (directory / "ca.key").is_file():
        raise ValueError("ca.key is not there to sign it")
    authority = serialization.load_pem_private_key((directory / "ca.key").read_bytes(), None)
    old = x509.load_pem_x509_certificate((directory / "server.crt").read_bytes())
    new = directory / "server.crt.new"
    new.write_bytes(_issue("server", old.public_key(), old.issuer, authority, names))
    new.replace(directory / "server.crt")


def _subject(role: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"msprobe_lite {role}")])


def _issue(role: str, public_key: Any, issuer: x509.Name, authority: Any, names: list[x509.GeneralName]) -> bytes:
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
        .subject_name(issuer if is_authority else _subject(role))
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
    extensions: dict[str, list[x509.ExtensionType]] = {
        "ca": [],
        "client": [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])],
        "server": [
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            x509.SubjectAlternativeName(dict.fromkeys(names)),
        ],
    }
    for extension in extensions[role]:
        builder = builder.add_extension(extension, critical=False)
    return builder.sign(authority, hashes.SHA256()).public_bytes(_PEM)
