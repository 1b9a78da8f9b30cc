"""Runs our commands and servers as separate processes."""

import os
import queue
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

BIN = Path(shutil.which("msprobe-lite", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")).parent
NEVER = 10**6
_PATCHED_SERVER = """
import msprobe_lite.cli.server, msprobe_lite.dispatch.local
msprobe_lite.dispatch.local.SLOW_SECONDS = {}
msprobe_lite.cli.server.main()
"""


def run(*command, cwd=None, env=None):
    """Run a command to its end. Our own programs are taken from this interpreter's environment."""
    program = BIN / command[0] if (BIN / command[0]).exists() else command[0]
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | (env or {})
    return subprocess.run([program, *map(str, command[1:])], cwd=cwd, env=environment, capture_output=True, text=True)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return answer


class ServerProcess:
    """A call counts as slow after `slow_seconds`, if given. A test that suspends the worker gives `NEVER`."""

    def __init__(self, folder, *options, tls=True, port=0, slow_seconds=None):
        self.out, self.certs = folder / "reports", folder / "certs" if tls else None
        program = (
            [sys.executable, "-c", _PATCHED_SERVER.format(slow_seconds)] if slow_seconds else [BIN / "msprobe-server"]
        )
        command = [*program, "--host", "127.0.0.1", "--port", port, "--out", self.out, *options]
        command += ["--devices", "cpu"] if "--devices" not in options else []
        command += ["--tls", self.certs] if tls else []
        self.process = subprocess.Popen(map(str, command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.output, started = "", queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, args=(started,), daemon=True)
        self._reader.start()
        self.port = started.get(timeout=120)
        assert self.port, self.output
        self.address = f"127.0.0.1:{self.port}"
        self.options = {"server": self.address, "tls": self.certs}

    def _read(self, started):
        for line in self.process.stdout:
            self.output += line
            if match := re.match(r"listening on port (\d+)", line):
                started.put(int(match[1]))
        started.put(None)

    def stop(self, number=15):
        self.process.send_signal(number)
        status = self.process.wait(120)
        self._reader.join(30)
        return status

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()
