"""Runs `msprobe-server`: builds a server from its options, with a console."""

import ipaddress
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from msprobe_lite.config.options import ServerOptions
from msprobe_lite.dispatch.spool.lock import SpoolOwner
from msprobe_lite.errors import MsprobeError, require_writable
from msprobe_lite.service.console import ServerConsole
from msprobe_lite.service.core import ServerCore
from msprobe_lite.service.server import Server
from msprobe_lite.service.workers.devices import worker_devices
from msprobe_lite.transport.connect import Address
from msprobe_lite.transport.server.sockets import bind_tcp
from msprobe_lite.transport.tls.files import CA_FILE
from msprobe_lite.transport.tls.server import MutualTLS
from msprobe_lite.util import progress

# Makes the certificates in a folder if they are missing, and adds names to the server's.
PrepareCertificates = Callable[[Path, Sequence[str]], None]


class ServerInfo(NamedTuple):
    """What a running server has made of its options."""

    address: Address
    metrics_address: Address | None
    # One for each worker.
    devices: list[str]


def run_server(
    options: ServerOptions, prepare_certificates: PrepareCertificates, on_listening: Callable[[ServerInfo], None]
) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the queue.

    Args:
        options: The server's options.
        prepare_certificates: Called with `options.tls` and `options.cert_names`, unless no certificates are needed.
        on_listening: Called once, when clients can connect.

    Raises:
        MsprobeError: The server cannot start, or some verdicts could not be stored.
    """
    # Every option is tried before the workers start, since that takes seconds.
    listener = _open_listener(options)
    metrics_listener = None
    if options.metrics_port is not None:
        metrics_listener = bind_tcp(options.metrics_host, options.metrics_port, "--metrics-host", "--metrics-port")
    require_writable(options.out, "--out")
    if options.nfs:
        require_writable(options.nfs, "--nfs")
    tls = _load_tls(options, prepare_certificates)
    with progress.activity("starting the workers"):
        info = ServerInfo(
            _address_of(listener),
            _address_of(metrics_listener) if metrics_listener else None,
            worker_devices(options.devices, options.ray, needs_gpu_peer=options.policy.upstream_decides),
        )
        owner = SpoolOwner("server", info.address.port)
        core = ServerCore(options.out, info.devices, options.policy, evidence_bytes=options.evidence_bytes, owner=owner)
    server = Server(core, listener, tls)
    if metrics_listener:
        server.serve_metrics(metrics_listener)
    if options.nfs:
        server.poll_nfs(options.nfs)
    with ServerConsole(with_times=True) as console:

        def announce() -> None:
            with console.printing():
                on_listening(info)

        core.events.subscribe(console)
        server.serve(announce)


def _open_listener(options: ServerOptions) -> socket.socket:
    """Bind the port for clients. Without TLS or `--insecure`, it must be on loopback."""
    may_be_public = options.tls is not None or options.insecure
    listener = bind_tcp(options.host or ("" if may_be_public else "127.0.0.1"), options.port)
    if not may_be_public and not ipaddress.ip_address(_address_of(listener).host).is_loopback:
        listener.close()
        raise MsprobeError(
            f"without TLS, anyone who reaches {options.host} could send calls; add --tls DIR, or --insecure"
        )
    return listener


def _load_tls(options: ServerOptions, prepare_certificates: PrepareCertificates) -> MutualTLS | None:
    if options.tls is None:
        return None
    # mindstudio-probe 1.0.3's folder has a key pair and no CA. It is used as it is.
    lacks_ca = (options.tls / "server.crt").exists() and not (options.tls / CA_FILE).exists()
    if not (options.anonymous_clients and lacks_ca):
        prepare_certificates(options.tls, options.cert_names)
    return MutualTLS(options.tls, options.anonymous_clients)


def _address_of(listener: socket.socket) -> Address:
    return Address(*listener.getsockname()[:2])
