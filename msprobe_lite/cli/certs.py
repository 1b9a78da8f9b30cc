"""Defines the command `msprobe-lite certs`, and tells the user what to do with the certificates."""

import os
import shlex
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from msprobe_lite.cli.flags import Flags, option_flags
from msprobe_lite.config.options import ServerOptions
from msprobe_lite.config.parsers import ascii_names
from msprobe_lite.transport.connect import Address
from msprobe_lite.transport.tls.files import CLIENT_FILES, CRL_FILE
from msprobe_lite.util.text import escape_controls

ALL_INTERFACES = ("0.0.0.0", "::")
_OUTCOME_TEXT = {
    "made": "Made a CA and two key pairs",
    "extended": "Reissued the server's certificate",
    "kept": "Certificates",
}
_Names = list[str] | None


@option_flags("flags", ServerOptions, "cert_names")
def certs(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="The folder of the certificates.  [default: certs]")] = Path(
        "certs"
    ),
    *,
    flags: Flags,
    issue: Annotated[
        _Names, Option(metavar="NAME", help="Make a key pair for another client, or replace a revoked one.")
    ] = None,
    revoke: Annotated[
        _Names, Option(metavar="NAME", help="Revoke a certificate: client, server, or the name of another client.")
    ] = None,
) -> None:
    """Make, issue and revoke the TLS certificates.

    With no option, it makes a certificate authority, and a key pair each for the server and for the clients.
    Certificates that exist are kept.
    """
    from msprobe_lite.transport.tls import certificates

    for name in ascii_names(revoke or ()):
        certificates.revoke(folder, name)
        effect = "copy it to the training hosts" if name == "server" else "a server on this folder obeys it within 2 s"
        print(f"Revoked {name} in {display_path(folder / CRL_FILE)}; {effect}")
    for name in ascii_names(issue or ()):
        files = _client_files(certificates.issue(folder, name))
        print(f"Issued {name}; " + ("restart the server" if name == "server" else f"copy to its hosts: {files}"))
    if flags["cert_names"] or not (issue or revoke):
        cert_names = ascii_names(flags["cert_names"] or ())
        prepare_certificates(folder, cert_names)
        print(attach_instructions(None, ServerOptions().port, folder, cert_names))


def prepare_certificates(folder: Path, cert_names: Sequence[str]) -> None:
    """Make the certificates if they are missing, add these names to the server's, and print what was done."""
    from msprobe_lite.transport.tls.certificates import covered_names, ensure_certificates

    outcome = ensure_certificates(folder, cert_names)
    names = ", ".join(covered_names(folder)) or "no host name"
    print(f"{_OUTCOME_TEXT[outcome]} in {display_path(folder)}, for {names}")


def attach_instructions(host: str | None, port: int, tls: Path | None, cert_names: Sequence[str]) -> str:
    """Return the lines that tell a user how to connect a training script to the server."""
    host = host if host and host not in ALL_INTERFACES else socket.gethostname()
    address = Address(cert_names[0] if cert_names else host, port)
    if tls is None:
        return (
            f'Add to the training script:\n    import msprobe_lite\n    msprobe_lite.attach(model, server="{address}")'
        )
    return (
        f"Copy these three files into certs/ on the NPU host:\n    {_client_files(tls)}\n"
        "and add to the training script there:\n    import msprobe_lite\n"
        f'    msprobe_lite.attach(model, server="{address}", tls="certs/")'
    )


def display_path(path: Path) -> str:
    """Return a path for printing: relative if it is within the working directory, and with no control characters."""
    relative = os.path.relpath(path)
    return escape_controls(str(path) if relative.startswith("..") else relative)


def _client_files(folder: Path) -> str:
    return " ".join(shlex.quote(display_path(folder / name)) for name in CLIENT_FILES)
