"""The server that `attach` starts when it is given none. `session.embedded` describes the locks in its folder."""

import fcntl
import os
import sys
import threading
from pathlib import Path

from msgspec.structs import replace

from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.config.options import server_options
from msprobe_lite.records.policy import Scope
from msprobe_lite.service.serving import Server
from msprobe_lite.transport.server import bind


def main(out: str, config: str, headers: str, two_way: str, *bench_modules: str) -> None:
    options = server_options({"headers": headers or None, "two_way": two_way or None}, Path(config) if config else None)
    # Its clients have read the same file, and their arguments win over its lists.
    policy = replace(options.policy, bench_modules=(*options.policy.bench_modules, *bench_modules), scope=Scope())
    kind = " ".join(["embedded", config, *bench_modules]).strip()
    server = Server(bind("127.0.0.1", 0), None, Path(out), ["cpu"], policy, kind, options.evidence_bytes)
    Path("port").unlink(missing_ok=True)
    with open("port", "x") as port:
        fcntl.flock(port, fcntl.LOCK_EX)
        print(server.port, file=port, flush=True)
        threading.Thread(target=_stop_when_unused, args=(server,), daemon=True).start()
        server.serve(lambda: print(server.port, flush=True))


def _stop_when_unused(server: Server) -> None:
    with open("users", "a") as users:
        fcntl.flock(users, fcntl.LOCK_EX)
        os.unlink("port")
    server.stop()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except MsprobeError as error:
        sys.exit(str(error))
