"""Makes the certificates, and tells the user what to do with them."""

import os
import shlex
import socket
from collections.abc import Sequence
from pathlib import Path

from msprobe_lite.config.values import halfwidth_words
from msprobe_lite.transport.certificates import covered_names, ensure_certificates, issue, revoke
from msprobe_lite.transport.dialing import Address
from msprobe_lite.transport.tls import CLIENT_FILES, CRL_FILE
from msprobe_lite.util.text import printable


def prepare_certificates(folder: Path, names: Sequence[str]) -> None:
    outcome = ensure_certificates(folder, halfwidth_words(names))
    verb = {
        "made": "Made a CA and two key pairs",
        "extended": "Reissued the server's certificate",
        "kept": "Certificates",
    }
    print(f"{verb[outcome]} in {shown(folder)}, for {', '.join(covered_names(folder)) or 'no host name'}")


def change_certificates(folder: Path, revoked: Sequence[str], issued: Sequence[str]) -> None:
    for name in halfwidth_words(revoked):
        revoke(folder, name)
        effect = "copy it to the training hosts" if name == "server" else "a server on this folder obeys it within 2 s"
        print(f"Revoked {name} in {shown(folder / CRL_FILE)}; {effect}")
    for name in halfwidth_words(issued):
        home = issue(folder, name)
        files = " ".join(shlex.quote(shown(home / file)) for file in CLIENT_FILES)
        print(f"Issued {name}; " + ("restart the server" if name == "server" else f"copy to its hosts: {files}"))


def shown(path: Path) -> str:
    relative = os.path.relpath(path)
    return printable(str(path) if relative.startswith("..") else relative)


def instructions(host: str | None, port: int, tls: Path | None, names: Sequence[str] = ()) -> str:
    named = host if host and host not in ("0.0.0.0", "::") else None
    address = Address(next(iter(halfwidth_words(names)), named or socket.gethostname()), port)
    if tls is None:
        return (
            f'Add to the training script:\n    import msprobe_lite\n    msprobe_lite.attach(model, server="{address}")'
        )
    files = " ".join(shlex.quote(shown(tls / name)) for name in CLIENT_FILES)
    return (
        f"Copy these three files into certs/ on the NPU host:\n    {files}\n"
        "and add to the training script there:\n    import msprobe_lite\n"
        f'    msprobe_lite.attach(model, server="{address}", tls="certs/")'
    )
