"""Opens listening sockets, and works out how many connections the process can hold."""

import contextlib
import errno
import resource
import socket

from msprobe_lite.transport.errors import TransportError

MAX_CONNECTIONS = 4096
# Its socket, half a socket for a connection that has sent no hello yet, and two files for its run's store.
_FILES_PER_CONNECTION = 4
_BACKLOG = 1024


def bind_tcp(host: str, port: int, host_flag: str = "--host", port_flag: str = "--port") -> socket.socket:
    """Return a listening TCP socket. An empty host means every interface. The flags are named in error messages."""
    try:
        if not host and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"port {port} is already in use; stop the program that has it, or choose another {port_flag}"
        elif error.errno == errno.EACCES:
            message = f"port {port} needs privileges; choose a {port_flag} above 1023"
        else:
            message = f"cannot listen on {host!r}: {error.strerror}; give {host_flag} an address of this machine"
        raise TransportError(message) from None


def bind_unix(name: str) -> socket.socket:
    """Return a listening Unix socket in the working directory, whose permissions decide who can connect."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(name)
    listener.listen(_BACKLOG)
    return listener


def raise_connection_limit() -> int:
    """Raise the limit on open files as far as needed and allowed, and return how many clients that is enough for."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS * _FILES_PER_CONNECTION
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_CONNECTIONS if soft < 0 else min(MAX_CONNECTIONS, soft // _FILES_PER_CONNECTION)
