"""Does the work of `msprobe-lite view`: starts the server, and says how to reach it."""

import contextlib
import errno
import gc
import getpass
import os
import shlex
import socket
import sys
import threading
from pathlib import Path

from msprobe_lite.errors import MsprobeError
from msprobe_lite.util.text import escape_controls
from msprobe_lite.view.folder import Folder
from msprobe_lite.view.server import LOOPBACK, ViewServer


def serve(directory: Path, port: int | None, default_port: int) -> None:
    """Serve a folder until Ctrl-C. Without a `port`, any free one stands in for a `default_port` that is taken.

    Raises:
        MsprobeError: The folder cannot be read, or the port cannot be used.
    """
    folder = Folder(directory)
    with _listen(folder, port, default_port) as server, contextlib.suppress(KeyboardInterrupt):
        _tune_process()
        # The runs are read while the user opens the tunnel.
        threading.Thread(target=lambda: folder.runs(folder.contents()), daemon=True).start()
        print(
            f"Serving the runs in {escape_controls(str(folder.root))}. Open this address; Ctrl-C ends the server.",
            f"    {server.url}",
            "From another machine, first start this tunnel there:",
            f"    {tunnel_command(server.port)}",
            sep="\n",
            flush=True,
        )
        server.serve_forever()


def tunnel_command(port: int) -> str:
    """Return the command that makes the server reachable at the same address on the user's own machine."""
    host = socket.gethostname()
    with contextlib.suppress(KeyError, OSError):  # in a container, the user may have no name
        host = f"{getpass.getuser()}@{host}"
    return shlex.join(["ssh", "-N", "-L", f"{port}:{LOOPBACK}:{port}", host])


def _listen(folder: Folder, port: int | None, default_port: int) -> ViewServer:
    try:
        return ViewServer(folder, default_port if port is None else port)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return ViewServer(folder, 0)
        advice = "give another --port, or --port 0 for any free one"
        raise MsprobeError(f"cannot listen on port {port or default_port}: {error.strerror}; {advice}") from None


def _tune_process() -> None:
    # The job on this host has priority.
    os.nice(5)
    # A request gives up the GIL hundreds of times, and each time it waits this long for a thread that reads a run.
    sys.setswitchinterval(0.0002)
    # A batch of rows is many small objects without cycles, and collecting them would double the time to read it.
    gc.set_threshold(200_000)
