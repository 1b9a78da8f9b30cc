"""The server that `attach` starts when it is given none. `session.embedded` describes the locks in its folder."""

import fcntl
import secrets
import sys
import threading
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.config.options import server_options
from msprobe_lite.records.policy import Scope
from msprobe_lite.service.serving import Server
from msprobe_lite.transport.server import bind_locally


def main(out: str, config: str, headers: str, two_way: str, *bench_modules: str) -> None:
    options = server_options({"headers": headers or None, "two_way": two_way or None}, Path(config) if config else None)
    # Its clients have read the same file, and their arguments win over its lists.
    policy = replace(options.policy, bench_modules=(*options.policy.bench_modules, *bench_modules), scope=Scope())
    kind = " ".join(["embedded", config, *bench_modules]).strip()
    # The working directory is the private folder. The name is new, because a server that is ending deletes its own.
    name = f"{secrets.token_hex(4)}.sock"
    for stale in (Path("server"), *Path().glob("*.sock")):
        stale.unlink(missing_ok=True)
    with open("users", "a") as users, open("server", "x") as announcement:
        server = Server(bind_locally(name), None, Path(out), ["cpu"], policy, kind, options.evidence_bytes)
        Path(name).chmod(0o600)  # not earlier, because Twisted sets 0666 when it starts to listen
        fcntl.flock(announcement, fcntl.LOCK_EX)
        print(name, file=announcement, flush=True)
        threading.Thread(target=_stop_when_unused, args=(server, users), daemon=True).start()
        server.serve(lambda: print(name, flush=True))


def _stop_when_unused(server: Server, users: IO[str]) -> None:
    fcntl.flock(users, fcntl.LOCK_EX)
    try:
        Path("server").unlink(missing_ok=True)
        fcntl.flock(users, fcntl.LOCK_UN)
    finally:
        server.stop()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except MsprobeError as error:
        sys.exit(str(error))
