"""Runs the local server, which `attach` starts when it is given no address.

`client.embedded_server` starts this module as a program, in a private folder, and describes the lock files there.
"""

import fcntl
import importlib
import secrets
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from msprobe_lite.config.resolve import resolve_server_options
from msprobe_lite.dispatch.spool.lock import SpoolOwner
from msprobe_lite.errors import MsprobeError
from msprobe_lite.records.policy import Scope
from msprobe_lite.service.core import ServerCore
from msprobe_lite.transport.server.sockets import bind_unix

# Each worker imports this module too, as the main one, and should not wait for Twisted.
_SERVER_MODULE = "msprobe_lite.service.server"


def main(out: str, config: str, headers: str, two_way: str, *bench_modules: str) -> None:
    """Serve on a Unix socket, whose name is printed, until no client is left. An empty argument means the default."""
    options = resolve_server_options({"config": config or None, "headers": headers or None, "two_way": two_way or None})
    # The clients have read the same file and choose the operators themselves, since their arguments override its lists.
    policy = replace(options.policy, bench_modules=(*options.policy.bench_modules, *bench_modules), scope=Scope())
    owner = SpoolOwner(" ".join(["embedded", config, *bench_modules]).strip())
    # The name is new each time, because a previous server that is still ending deletes its own socket.
    socket_name = f"{secrets.token_hex(4)}.sock"
    for stale in (Path("server"), *Path().glob("*.sock")):
        stale.unlink(missing_ok=True)
    with open("users", "a") as users_file, open("server", "x") as server_file:
        listener = bind_unix(socket_name)
        threading.Thread(target=importlib.import_module, args=(_SERVER_MODULE,)).start()  # while the worker starts
        core = ServerCore(Path(out), ["cpu"], policy, evidence_bytes=options.evidence_bytes, owner=owner)
        server = importlib.import_module(_SERVER_MODULE).Server(core, listener, None)
        Path(socket_name).chmod(0o600)  # not earlier, because Twisted sets 0666 when it starts to listen
        fcntl.flock(server_file, fcntl.LOCK_EX)
        print(socket_name, file=server_file, flush=True)
        threading.Thread(target=_stop_when_unused, args=(server.stop, users_file), daemon=True).start()
        server.serve(lambda: print(socket_name, flush=True))


def _stop_when_unused(stop: Callable[[], None], users_file: IO[str]) -> None:
    """Stop the server once no client holds its shared lock on the `users` file."""
    fcntl.flock(users_file, fcntl.LOCK_EX)
    try:
        Path("server").unlink(missing_ok=True)
        fcntl.flock(users_file, fcntl.LOCK_UN)
    finally:
        stop()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except MsprobeError as error:
        sys.exit(str(error))
