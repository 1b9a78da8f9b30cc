"""Opens one connection to the server, and explains a failure in one line."""

import os
import socket
import ssl
import time
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from msprobe_lite.transport.errors import Damaged, Gone, LinkError, Refused, Revoked, Unreachable
from msprobe_lite.transport.frames import Label, Note, Reply, ReplyDecoder, Word, frame_header
from msprobe_lite.transport.tls import COPY_ADVICE

CONNECT_SECONDS = 6.0
DEFAULT_PORT = 8000
_NAME_MISMATCH = (62, 64)  # X509_V_ERR_HOSTNAME_MISMATCH, X509_V_ERR_IP_ADDRESS_MISMATCH
_LOCAL = "unix:"
_MOST_SOCKET_PATH_BYTES = 103
# As much as TCP takes by itself. The kernel may grant less.
_LOCAL_BUFFER_BYTES = 4 << 20
_CHECK_ADDRESS = "check the host and port against the server's 'listening' line"


class Address(NamedTuple):
    """A host and a TCP port, or the absolute path of a Unix socket and 0."""

    host: str
    port: int = 0

    @property
    def is_local(self) -> bool:
        return self.host.startswith("/")

    @classmethod
    def parse(cls, text: str) -> "Address":
        if text.startswith(f"{_LOCAL}/"):
            return cls(os.fsdecode(unquote_to_bytes(os.fsencode(text.removeprefix(_LOCAL)))))
        host, colon, port = text.rpartition(":")
        if not colon or text.endswith("]"):
            host, port = text, str(DEFAULT_PORT)
        bare_ipv6 = ":" in host and not host.startswith("[")
        if not host or "/" in host or bare_ipv6 or not port.isdecimal() or not 0 < int(port) < 65536:
            raise LinkError(f"{text!r} is not a server address; write HOST:PORT, as in gpu-host:8000 or [::1]:8000")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        if self.is_local:
            return _LOCAL + quote(os.fsencode(self.host))
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Connection(NamedTuple):
    socket: socket.socket
    replies: ReplyDecoder


def dial(address: Address, tls: ssl.SSLContext | None, hello: bytes, on_note: Callable[[bytes], None]) -> Connection:
    """Returns once the server has accepted `hello`, which is frame 0 of every connection."""
    stream = None
    try:
        if address.is_local:
            stream = socket.socket(socket.AF_UNIX)
            _connect_locally(stream, address.host)
        else:
            stream = socket.create_connection(address, timeout=CONNECT_SECONDS)
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls is not None and not address.is_local:
            stream = tls.wrap_socket(stream, server_hostname=address.host)
        connection = Connection(stream, ReplyDecoder())
        _greet(connection, hello, on_note)
    except (OSError, UnicodeError, LinkError) as error:
        if stream is not None:
            stream.close()
        if address.is_local and isinstance(error, ConnectionRefusedError | FileNotFoundError):
            raise Gone(f"cannot connect to {address}: that local server has ended, or is on another host") from None
        is_silent = isinstance(error, TimeoutError) or (stream is None and isinstance(error, OSError))
        raise (Unreachable if is_silent else LinkError)(
            f"cannot connect to {address}: {_explain(error, address, tls is not None)}"
        ) from None
    return connection


def _connect_locally(stream: socket.socket, path: str) -> None:
    stream.settimeout(CONNECT_SECONDS)
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LOCAL_BUFFER_BYTES)
    if len(os.fsencode(path)) <= _MOST_SOCKET_PATH_BYTES:
        stream.connect(path)
        return
    # The kernel takes no longer address, so the folder is named by a descriptor.
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        stream.connect(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
    finally:
        os.close(folder)


def _greet(connection: Connection, hello: bytes, on_note: Callable[[bytes], None]) -> None:
    frame = frame_header(Label(0), [hello]) + hello
    deadline, accepted = time.monotonic() + CONNECT_SECONDS, False
    connection.socket.sendall(frame)
    while not accepted:
        if time.monotonic() > deadline:
            raise TimeoutError
        if not (data := connection.socket.recv(1 << 16)):
            raise ConnectionResetError
        for event in connection.replies.feed(data):
            match event:
                case Note(Word.DENY, payload):
                    raise Refused(payload.decode(errors="replace"))
                case Note(Word.NOTE, payload):
                    on_note(payload)
                case Reply(Word.OK):
                    accepted = True
                case Reply():
                    connection.socket.sendall(frame)


def _explain(error: Exception, address: Address, with_tls: bool) -> str:
    match error:
        case PermissionError() if address.is_local:
            return "a local server admits only the user who started it"
        case OSError() if address.is_local:
            return f"the local server does not answer ({error.strerror or type(error).__name__})"
        case socket.gaierror() | UnicodeError():
            return "the host name is unknown; check its spelling, or use the server's IP address"
        case ConnectionRefusedError():
            return f"nothing listens on that port; start msprobe-server there, or {_CHECK_ADDRESS}"
        case TimeoutError():
            return f"no answer in {CONNECT_SECONDS:.0f} s; {_CHECK_ADDRESS}, and any firewall between"
        case ssl.SSLCertVerificationError() if error.verify_code in _NAME_MISMATCH:
            return (
                f"the server's certificate does not cover {address.host!r}; "
                f"restart the server with --cert-name {address.host}"
            )
        case ssl.SSLCertVerificationError():
            return f"the server's certificate is not trusted here ({error.verify_message}); {COPY_ADVICE}"
        case ssl.SSLError() if "ALERT" not in str(error.reason) and not isinstance(error, ssl.SSLEOFError):
            return f"that port does not speak TLS; start the server with --tls, or {_CHECK_ADDRESS}"
        case ssl.SSLError() | ConnectionError() if with_tls:
            return f"the server rejected this client's certificate; {COPY_ADVICE}"
        case ConnectionError():
            return "the server hung up; if it runs with --tls, pass tls= a folder with its client certificate"
        case Refused():
            return f"the server refused us: {error}"
        case Revoked():
            return str(error)
        case Damaged():
            return f"what answers there is not an msprobe-server; {_CHECK_ADDRESS}"
    return f"{getattr(error, 'strerror', None) or error}; {_CHECK_ADDRESS}"
