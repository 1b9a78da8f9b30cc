"""Provides the basepipes of `transport_speed.py`: a bare `ssl` socket, and mindstudio-probe 8.1.2's transport."""

import contextlib
import hashlib
import importlib
import logging
import multiprocessing
import os
import queue
import socket
import ssl
import sys
import tempfile
import time
import types
from pathlib import Path

from servers import LOOPBACK

from msprobe_lite.transport.tls.client import client_context

SPAWN = multiprocessing.get_context("spawn")
UPSTREAM_LAYER = "msprobe.pytorch.api_accuracy_checker.tensor_transport_layer"
UPSTREAM_WINDOW = 20
UPSTREAM_TIMEOUT_SECONDS = 10


@contextlib.contextmanager
def child(function, *arguments):
    """Run `function(pipe, *arguments)` in a new process, and yield our end of the pipe."""
    ours, theirs = SPAWN.Pipe()
    process = SPAWN.Process(target=function, args=(theirs, *arguments), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def bare_server(pipe, certs, folder, size, count):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(certs / "ca.crt")
    context.load_cert_chain(certs / "server.crt", certs / "server.key")
    listener = socket.create_server((LOOPBACK, 0))
    pipe.send(listener.getsockname()[1])
    buffer = memoryview(bytearray(1 << 20))
    with context.wrap_socket(listener.accept()[0], server_side=True) as stream, open(folder / "bare", "wb", 0) as file:
        reader = stream.makefile("rb")
        for _ in range(count):
            expected, digest = reader.read(16), hashlib.md5()
            for start in range(0, size, len(buffer)):
                chunk = buffer[: reader.readinto(buffer[: size - start])]
                digest.update(chunk)
                file.write(chunk)
            assert digest.digest() == expected
        stream.sendall(b"!")


def bare(certs, size, count):
    """Return the bodies a second of a bare socket, with mutual TLS, an MD5 at both ends and a write to a file."""
    body = os.urandom(size)
    with (
        tempfile.TemporaryDirectory(dir=certs.parent) as folder,
        child(bare_server, certs, Path(folder), size, count) as pipe,
        socket.create_connection((LOOPBACK, pipe.recv())) as plain,
        client_context(certs).wrap_socket(plain, server_hostname=LOOPBACK) as stream,
    ):
        start = time.monotonic()
        for _ in range(count):
            stream.sendall(hashlib.md5(body).digest())
            stream.sendall(body)
        assert stream.recv(1) == b"!"
        return count / (time.monotonic() - start)


def import_upstream(root, name):
    """Import a module of its transport, unchanged. The packages around it are stubs, to avoid pandas and a prompt."""
    sys.path.append(str(root))
    sys.dont_write_bytecode = True
    quiet = logging.getLogger("upstream")
    quiet.disabled = True
    steps = UPSTREAM_LAYER.split(".")
    stubs = {".".join(steps[:depth]): {"__path__": [str(root.joinpath(*steps[:depth]))]} for depth in (1, 2, 3, 4)}
    stubs |= {
        "msprobe.pytorch.common.utils": {"logger": quiet},
        "msprobe.core.common.log": {"logger": quiet},
        "msprobe.core.common.file_utils": {"FileOpen": open},
        "pwinput": {"pwinput": lambda *_, **__: "unused"},
    }
    for module, contents in stubs.items():
        sys.modules[module] = types.ModuleType(module)
        vars(sys.modules[module]).update(contents)
    module = importlib.import_module(f"{UPSTREAM_LAYER}.{name}")
    # It calls a function that pyOpenSSL has dropped.
    sys.modules[f"{UPSTREAM_LAYER}.utils"].check_certificate_match = lambda *_: None
    return module


def upstream_server(pipe, root, certs, count):
    from twisted.internet import reactor

    listen = reactor.listenTCP

    def on_loopback(port, factory, backlog=50, interface=""):
        listening = listen(port, factory, backlog, LOOPBACK)
        pipe.send(listening.getHost().port)
        return listening

    reactor.listenTCP = on_loopback
    bodies, arrivals = queue.Queue(50), []
    import_upstream(root, "server").TCPServer(0, bodies, True, certs).start()
    with contextlib.suppress(queue.Empty):
        while len(arrivals) < count:
            if len(bodies.get(timeout=UPSTREAM_TIMEOUT_SECONDS)) > 100:  # not one of its control words
                arrivals.append(time.monotonic())
    pipe.send(arrivals)


def upstream_client(pipe, root, certs, port, size, count):
    client = import_upstream(root, "client").TCPClient(LOOPBACK, port, True, certs)
    client.start()
    while not client.tcp_manager.is_connected:
        time.sleep(0.01)
    time.sleep(0.3)  # for the handshake
    body = os.urandom(size)
    pipe.send(time.monotonic())
    for _ in range(count):
        client.add_to_sending_queue(body)
    pipe.recv()


def upstream(root, certs, size, count):
    """Return the bodies a second that reach its server's queue, or None if it stalls. Without `certs`, use TCP."""
    tls = certs and str(certs)
    with (
        child(upstream_server, root, tls, count) as server,
        child(upstream_client, root, tls, server.recv(), size, count) as client,
    ):
        start, arrivals = client.recv(), server.recv()
    if len(arrivals) < count:
        return None
    if count > 2 * UPSTREAM_WINDOW:  # its first two windows go out at once, which says nothing about its speed
        start, arrivals = arrivals[2 * UPSTREAM_WINDOW - 1], arrivals[2 * UPSTREAM_WINDOW :]
    return len(arrivals) / (arrivals[-1] - start)
