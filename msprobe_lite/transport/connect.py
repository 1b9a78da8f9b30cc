"""Opens one connection to the server, and explains a failure in one line."""

import os
import socket
import ssl
import time
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from msprobe_lite.transport.errors import (
    CertificateRevoked,
    LocalServerGone,
    ServerUnreachable,
    StreamCorrupted,
    StreamRefused,
    TransportError,
)
from msprobe_lite.transport.frames import FrameId, Reply, ReplyCode, ReplyDecoder, ServerMessage, frame_header
from msprobe_lite.transport.tls.files import COPY_ADVICE

CONNECT_SECONDS = 6.0
DEFAULT_PORT = 8000
_NAME_MISMATCH_CODES = (62, 64)  # X509_V_ERR_HOSTNAME_MISMATCH, X509_V_ERR_IP_ADDRESS_MISMATCH
_UNIX_PREFIX = "unix:"
_MAX_SOCKET_PATH_BYTES = 103
# As much as TCP takes by itself. The kernel may grant less.
_UNIX_BUFFER_BYTES = 4 << 20
_CHECK_ADDRESS = "check the host and port against the server's 'listening' line"


class Address(NamedTuple):
    """A host and a TCP port, or the absolute path of a Unix socket and 0."""

    host: str
    port: int = 0

    @property
    def is_local(self) -> bool:
        """Whether it is a Unix socket, which only the local server has."""
        return self.host.startswith("/")

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read `HOST`, `HOST:PORT`, `[IPV6]:PORT` or `unix:/PATH`. Raise `TransportError` for anything else."""
        if text.startswith(f"{_UNIX_PREFIX}/"):
            return cls(os.fsdecode(unquote_to_bytes(os.fsencode(text.removeprefix(_UNIX_PREFIX)))))
        host, colon, port = text.rpartition(":")
        if not colon or text.endswith("]"):
            host, port = text, str(DEFAULT_PORT)
        is_bare_ipv6 = ":" in host and not host.startswith("[")
        if not host or "/" in host or is_bare_ipv6 or not port.isdecimal() or not 0 < int(port) < 65536:
            raise TransportError(
                f"{text!r} is not a server address; write HOST:PORT, as in gpu-host:8000 or [::1]:8000"
            )
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        if self.is_local:
            return _UNIX_PREFIX + quote(os.fsencode(self.host))
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class ClientSocket(NamedTuple):
    """An open socket, and the decoder that has read from it so far."""

    socket: socket.socket
    replies: ReplyDecoder


def open_connection(
    address: Address, tls: ssl.SSLContext | None, hello: bytes, on_message: Callable[[bytes], None]
) -> ClientSocket:
    """Connect, send `hello` as frame 0, and return once the server has accepted it.

    Args:
        address: Where the server listens.
        tls: The client's TLS settings, or None for plain TCP. A Unix socket ignores them.
        hello: The body that opens every connection.
        on_message: Gets the payload of each message that the server sends before it acknowledges the hello.

    Raises:
        TransportError: The connection failed. It is a `ServerUnreachable` if nothing answered.
    """
    stream = None
    try:
        if address.is_local:
            stream = socket.socket(socket.AF_UNIX)
            _connect_unix(stream, address.host)
        else:
            stream = socket.create_connection(address, timeout=CONNECT_SECONDS)
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls is not None and not address.is_local:
            stream = tls.wrap_socket(stream, server_hostname=address.host)
        connection = ClientSocket(stream, ReplyDecoder())
        _send_hello(connection, hello, on_message)
    except (OSError, UnicodeError, TransportError) as error:
        if stream is not None:
            stream.close()
        if address.is_local and isinstance(error, ConnectionRefusedError | FileNotFoundError):
            raise LocalServerGone(
                f"cannot connect to {address}: that local server has ended, or is on another host"
            ) from None
        is_unreachable = isinstance(error, TimeoutError) or (stream is None and isinstance(error, OSError))
        raise (ServerUnreachable if is_unreachable else TransportError)(
            f"cannot connect to {address}: {_explain_failure(error, address, tls is not None)}"
        ) from None
    return connection


def _connect_unix(stream: socket.socket, path: str) -> None:
    stream.settimeout(CONNECT_SECONDS)
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_BUFFER_BYTES)
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH_BYTES:
        stream.connect(path)
        return
    # The kernel accepts no longer path, so the folder is named by a file descriptor.
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        stream.connect(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
    finally:
        os.close(folder)


def _send_hello(connection: ClientSocket, hello: bytes, on_message: Callable[[bytes], None]) -> None:
    """Send the hello, again if it arrives corrupted, and wait for its acknowledgement."""
    frame = frame_header(FrameId(0), [hello]) + hello
    deadline, is_accepted = time.monotonic() + CONNECT_SECONDS, False
    connection.socket.sendall(frame)
    while not is_accepted:
        if time.monotonic() > deadline:
            raise TimeoutError
        if not (data := connection.socket.recv(1 << 16)):
            raise ConnectionResetError
        for event in connection.replies.feed(data):
            match event:
                case ServerMessage(ReplyCode.DENY, payload):
                    raise StreamRefused(payload.decode(errors="replace"))
                case ServerMessage(ReplyCode.MESSAGE, payload):
                    on_message(payload)
                case Reply(ReplyCode.OK):
                    is_accepted = True
                case Reply():
                    connection.socket.sendall(frame)


def _explain_failure(error: Exception, address: Address, with_tls: bool) -> str:
    """Return the likely cause of a failed connection, and what the user can do about it."""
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
        case ssl.SSLCertVerificationError() if error.verify_code in _NAME_MISMATCH_CODES:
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
        case StreamRefused():
            return f"the server refused us: {error}"
        case CertificateRevoked():
            return str(error)
        case StreamCorrupted():
            return f"what answers there is not an msprobe-server; {_CHECK_ADDRESS}"
    return f"{getattr(error, 'strerror', None) or error}; {_CHECK_ADDRESS}"
