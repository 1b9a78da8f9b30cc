"""Starts or joins this host's own server for one output folder.

Its users hold a shared lock on `users`. The server ends when it can take that lock alone, so it outlives none of them
by long, however they end. It holds a lock on `port` for as long as it lives.
"""

import contextlib
import fcntl
import hashlib
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from msprobe_lite.config.errors import MsprobeError, require_writable
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.transport.dialing import Address

_THREADS = 4


class EmbeddedServer:
    def __init__(self, options: AttachOptions) -> None:
        require_writable(options.out, "out")
        chosen = (options.config, options.headers, options.two_way)
        settings = [str(options.out.resolve()), *("" if each is None else str(each) for each in chosen)]
        settings += _own_references()
        self._folder = _meeting_place(settings)
        with (self._folder / "starting").open("a") as starting:
            fcntl.flock(starting, fcntl.LOCK_EX)
            self._users = (self._folder / "users").open("a")
            try:
                fcntl.flock(self._users, fcntl.LOCK_SH)
                self.address = Address("127.0.0.1", self._running_port() or self._start(settings))
            except BaseException:
                self._users.close()
                raise

    def release(self) -> None:
        """The last user waits for the server to go, so that nothing is left running in its output folder."""
        with self._users, contextlib.suppress(OSError), (self._folder / "port").open() as port:
            try:
                fcntl.flock(self._users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            finally:
                fcntl.flock(self._users, fcntl.LOCK_UN)  # a forked child may still have the file open
            ended = threading.Thread(target=fcntl.flock, args=(port.fileno(), fcntl.LOCK_SH), daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread can start while Python shuts down
                ended.start()
                ended.join(5)

    def abandon(self) -> None:
        self._users.close()

    def _running_port(self) -> int | None:
        with contextlib.suppress(FileNotFoundError), (self._folder / "port").open() as port:
            try:
                fcntl.flock(port, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(port.read())
        return None

    def _start(self, settings: list[str]) -> int:
        # A subprocess, because multiprocessing would run the user's script again.
        command = [sys.executable, "-m", "msprobe_lite.service.embedded", *settings]
        log = self._folder / "log"
        with log.open("w") as errors:
            server = subprocess.Popen(
                command,
                cwd=self._folder,
                env=_server_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,  # Ctrl-C is for the training job, which then collects its verdicts
            )
        assert server.stdout is not None
        with server.stdout:
            port = next((line for line in server.stdout if line.strip().isdigit()), None)
        threading.Thread(target=server.wait, daemon=True).start()
        if port is None:
            cause = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise MsprobeError(
                f"cannot start a server on this machine ({cause}); name one with server=, or use record="
            )
        return int(port)


def _own_references() -> tuple[str, ...]:
    if "msprobe_lite.bench_functions" not in sys.modules:
        return ()
    from msprobe_lite.bench_functions.loading import users_modules

    return users_modules()


def _meeting_place(settings: list[str]) -> Path:
    key = hashlib.sha256(os.fsencode("\0".join(settings))).hexdigest()[:16]
    home = Path(tempfile.gettempdir()) / f"msprobe-lite-{os.getuid()}"
    home.mkdir(mode=0o700, exist_ok=True)
    if home.lstat().st_uid != os.getuid():
        raise MsprobeError(f"{home} belongs to another user; set TMPDIR to a folder of your own")
    (home / key).mkdir(exist_ok=True)
    return home / key


def _server_environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MSPROBE_")}
    return environment | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, _search_path())),
        # The device under test is no reference, and its driver may not load twice.
        "CUDA_VISIBLE_DEVICES": "",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "OMP_NUM_THREADS": str(min(_THREADS, max(1, (os.cpu_count() or 1) // 2))),
    }


def _search_path() -> list[str]:
    """The script's own folder is left off, since it may shadow a library, unless a reference is found there."""
    own = sys.path[:1] if _own_references() else []
    return [*sys.path[1:], str(Path(__file__).parents[2]), *own]
