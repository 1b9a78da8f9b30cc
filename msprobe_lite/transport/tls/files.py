"""Names the files in a certificate folder, and checks that they are there."""

from collections.abc import Sequence
from pathlib import Path

from msprobe_lite.transport.errors import TransportError

CA_FILE = "ca.crt"
CLIENT_FILES = (CA_FILE, "client.crt", "client.key")
SERVER_FILES = (CA_FILE, "server.crt", "server.key")
CRL_FILE = "crl.pem"
COPY_ADVICE = "copy ca.crt, client.crt and client.key from the server's --tls folder"


def require_files(directory: Path, names: Sequence[str]) -> list[Path]:
    """Return the paths of those files in the folder. Raise `TransportError` with advice if any is missing."""
    if missing := [name for name in names if not (directory / name).is_file()]:
        advice = COPY_ADVICE if names == CLIENT_FILES else "restore them, or name an empty folder to make new ones"
        if names == SERVER_FILES and missing == [CA_FILE]:
            advice += "; mindstudio-probe 1.0.3's folder has none, and needs --anonymous-clients"
        raise TransportError(f"the certificate folder {directory} lacks {', '.join(missing)}; {advice}")
    return [directory / name for name in names]
