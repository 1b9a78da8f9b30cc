"""Starts a real msprobe-server on loopback for a benchmark."""

import contextlib
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"


class Server:
    """A server process whose output is collected in `lines`. With `tls`, its certificates are in `certs`."""

    def __init__(self, out, devices, tls=False):
        self.out, self.port, self.certs, self.lines = out, 0, out / "certs" if tls else None, []
        self._options = ["--host", LOOPBACK, "--out", out, *(["--devices", devices] if devices else [])]
        self._options += ["--tls", self.certs] if tls else []
        self.start()

    def start(self):
        """Start the process, on the same port as before, and wait until it listens."""
        command = [sys.executable, "-m", "msprobe_lite.cli.server", "--port", str(self.port), *self._options]
        self.process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        while not (line := self.process.stdout.readline()).startswith("listening on port"):
            if not line:
                raise RuntimeError(f"the server has ended before it listened:\n{''.join(self.lines)}")
            self.lines.append(line)
        self.port = int(line.split()[3])
        self.address = f"{LOOPBACK}:{self.port}"
        threading.Thread(target=self.lines.extend, args=(self.process.stdout,), daemon=True).start()

    def kill(self):
        """End the process with SIGKILL, if it still runs."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()

    def restart(self):
        """Kill the process, and start another that takes its spool over."""
        self.kill()
        self.start()

    def workers(self):
        """Return the worker processes."""
        return [child for child in self.process.children() if "--multiprocessing-fork" in child.cmdline()]

    def kill_a_worker(self, rng):
        """Kill a random worker, if any is running."""
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            rng.choice(self.workers()).kill()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


def cpu_seconds(*processes):
    """Return the user and system time that the processes have used."""
    return sum(sum(process.cpu_times()[:2]) for process in processes)


@contextlib.contextmanager
def serving(devices):
    """Run a server with TLS, and yield the options of `attach` that reach it."""
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), devices, tls=True) as server:
        yield {"server": server.address, "tls": server.certs}
