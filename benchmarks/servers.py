"""A real server, for one benchmark."""

import contextlib
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"


class Server:
    def __init__(self, out, devices, tls=False):
        self.out, self.port, self.certs, self.lines = out, 0, out / "certs" if tls else None, []
        self._options = [
            "--host",
            LOOPBACK,
            "--out",
            out,
            "--devices",
            devices,
            *(["--tls", self.certs] if tls else []),
        ]
        self.start()

    def start(self):
        command = [sys.executable, "-m", "msprobe_lite.cli.server", "--port", str(self.port), *self._options]
        self.process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.port = next(int(line.split()[3]) for line in self.process.stdout if line.startswith("listening on port"))
        self.address = f"{LOOPBACK}:{self.port}"
        threading.Thread(target=self.lines.extend, args=(self.process.stdout,), daemon=True).start()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def kill_a_worker(self, rng):
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            rng.choice([each for each in self.process.children() if "--multiprocessing-fork" in each.cmdline()]).kill()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


@contextlib.contextmanager
def serving(judge):
    """The options of `attach` for a server with TLS."""
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), judge, tls=True) as server:
        yield {"server": server.address, "tls": server.certs}
