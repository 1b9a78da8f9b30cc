"""Removes what could identify a user or a machine from text that goes into a bug report."""

import contextlib
import getpass
import os
import re
import socket

_SECRET_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|PROXY", re.IGNORECASE)
_MIN_SECRET_LENGTH = 6
_URL = re.compile(r"\b\w+://\S+")
_PATH = re.compile(r"(?<![\w/.)\]])(~\w*|\.\.?)?/[\w.@+~-][^\s'\"`,;:()<>\[\]]*")
# The name of such a file says where an error was raised, and nothing about the user.
_LIBRARY_FILE = re.compile(r"/([\w.+-]+\.(c|cc|cpp|cu|cuh|h|hpp|so[.\d]*))$")
_IP_ADDRESS = re.compile(r"(?<![\w.])(\d{1,3}\.){3}\d{1,3}(?!\.?\w)")


def redact(text: str) -> str:
    """Replace paths, addresses, this host's and this user's names, and the values of secret variables."""
    for secret in _secrets():
        text = text.replace(secret, "<secret>")
    text = _URL.sub("<url>", text)
    for folder in (os.getcwd(), os.path.expanduser("~")):  # these may have spaces, at which `_PATH` stops
        text = text.replace(folder, "/folder") if " " in folder else text
    text = _PATH.sub(lambda path: file[1] if (file := _LIBRARY_FILE.search(path[0])) else "<path>", text)
    text = _IP_ADDRESS.sub("<address>", text)
    for name, replacement in _names():
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", replacement, text)
    return text


def _secrets() -> list[str]:
    values = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
    return sorted((value for value in values if len(value) >= _MIN_SECRET_LENGTH), key=len, reverse=True)


def _names() -> list[tuple[str, str]]:
    host = socket.gethostname()
    names = [(host, "<host>"), (host.partition(".")[0], "<host>")]
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names.append((getpass.getuser(), "<user>"))
    # "root" names nobody, and messages speak of square roots.
    return [(name, replacement) for name, replacement in names if name not in ("", "root")]
