"""Starts or joins this host's own server for one output folder.

Its users hold a shared lock on `users`. The server ends when it can take that lock alone, so it outlives none of them
by long, however they end. It holds a lock on `server`, which names its Unix socket, for as long as it lives.
All of these are in a folder that only this user can enter.
"""

import contextlib
import fcntl
import hashlib
import os
import socket
import stat
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO

from msprobe_lite.config.errors import MsprobeError, require_writable
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.transport.client import wait_for
from msprobe_lite.transport.dialing import Address
from msprobe_lite.util.affinity import widen_affinity

_THREADS = 4
_END_SECONDS = 5.0
_OTHER_TMPDIR = "delete it, or set TMPDIR to another folder"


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
                self.address = Address(str(self._folder / (self._running_socket() or self._start(settings))))
            except BaseException:
                self._users.close()
                raise

    def release(self, timeout: float = _END_SECONDS) -> None:
        """The last user waits for the server to end, so that nothing is left running in its output folder."""
        path = self._folder / "server"
        with self._users, contextlib.suppress(BlockingIOError, FileNotFoundError), path.open() as announcement:
            try:
                fcntl.flock(self._users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            finally:
                fcntl.flock(self._users, fcntl.LOCK_UN)  # a forked child may still have the file open
            wait_for(lambda: not _is_locked(announcement), min(timeout, _END_SECONDS))

    def last_words(self) -> str:
        """Returns the last line of the server's log, which says why it has ended."""
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
        return ""

    def abandon(self) -> None:
        self._users.close()

    def _running_socket(self) -> str:
        with contextlib.suppress(FileNotFoundError), (self._folder / "server").open() as announcement:
            # A server that has stopped taking calls has deleted its socket.
            if _is_locked(announcement) and (self._folder / (name := announcement.read().strip())).is_socket():
                return name
        return ""

    def _start(self, settings: list[str]) -> str:
        # A subprocess, because multiprocessing would run the user's script again.
        command = [sys.executable, "-m", "msprobe_lite.service.embedded", *settings]
        with (self._folder / "log").open("w") as errors:
            server = subprocess.Popen(
                command,
                cwd=self._folder,
                env=_server_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,  # Ctrl-C is for the training job, which then collects its verdicts
            )
        widen_affinity(server.pid)
        threading.Thread(target=server.wait, name="msprobe-reaper", daemon=True).start()
        assert server.stdout is not None
        with server.stdout:
            name = next((line.strip() for line in server.stdout if line.endswith(b".sock\n")), None)
        if name is None:
            raise MsprobeError(
                f"cannot start a server on this machine ({self.last_words()}); name one with server=, or use record="
            )
        return name.decode()


def _is_locked(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _own_references() -> tuple[str, ...]:
    if "msprobe_lite.bench_functions" not in sys.modules:
        return ()
    from msprobe_lite.bench_functions.loading import users_modules

    return users_modules()


def _meeting_place(settings: list[str]) -> Path:
    # Hosts may share TMPDIR, but not a socket.
    key = hashlib.sha256(os.fsencode("\0".join([socket.gethostname(), *settings]))).hexdigest()[:16]
    home = Path(tempfile.gettempdir()).absolute() / f"msprobe-lite-{os.geteuid()}"
    for folder in (home, home / key):
        _make_private(folder)
    for entry in (home / key).iterdir():  # others may have put them there while the folder was open
        with contextlib.suppress(FileNotFoundError):
            _require_own(entry)
    return home / key


def _make_private(folder: Path) -> None:
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    _require_own(folder)
    folder.chmod(0o700)
    if (mode := folder.stat().st_mode) & 0o077 or not stat.S_ISDIR(mode):
        raise MsprobeError(f"{folder} cannot be made a private folder; {_OTHER_TMPDIR}")


def _require_own(path: Path) -> None:
    found = path.lstat()
    if found.st_uid != os.geteuid():
        raise MsprobeError(f"{path} belongs to another user; set TMPDIR to a folder of your own")
    if stat.S_ISLNK(found.st_mode):
        raise MsprobeError(f"{path} is a symbolic link, which may lead to a shared folder; {_OTHER_TMPDIR}")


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
