"""Starts a server on this host for a client that names none, or joins the one that is already running.

Clients with the same settings share a server. They find it through a runtime folder that only this user can enter:

    starting   Locked by a client while it looks for the server or starts it.
    users      Each client holds a shared lock on it. The server exits once it can get an exclusive one, so it ends
               soon after its last client, however that ends.
    server     Holds the name of the server's Unix socket. The server keeps it locked for as long as it lives.
    log        The server's stderr.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import socket
import stat
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO

from msprobe_lite.config.options import AttachOptions
from msprobe_lite.errors import MsprobeError, require_writable
from msprobe_lite.transport.client import poll_until
from msprobe_lite.transport.connect import Address
from msprobe_lite.util import progress
from msprobe_lite.util.affinity import widen_affinity

log = logging.getLogger(__name__)

_MAX_SERVER_THREADS = 4
_MAX_EXIT_WAIT_SECONDS = 5.0
_IMPORT_ROOT = Path(__file__).parents[2]
_TMPDIR_ADVICE = "delete it, or set TMPDIR to another folder"


class EmbeddedServer:
    """One client's hold on this host's server, which listens at `address` until every client has released it."""

    def __init__(self, options: AttachOptions) -> None:
        require_writable(options.out, "out")
        optional = (options.config, options.headers, options.two_way)
        arguments = [str(options.out.resolve()), *("" if each is None else str(each) for each in optional)]
        arguments += _bench_modules()
        self._folder = runtime_folder(arguments)
        with (self._folder / "starting").open("a") as starting:
            fcntl.flock(starting, fcntl.LOCK_EX)
            self._users = (self._folder / "users").open("a")
            try:
                fcntl.flock(self._users, fcntl.LOCK_SH)
                self.address = Address(str(self._folder / (self._find_socket() or self._start(arguments))))
            except BaseException:
                self._users.close()
                raise

    def release(self, timeout: float = _MAX_EXIT_WAIT_SECONDS) -> None:
        """Stop using the server. The last client waits for it to exit, so that nothing still writes to its folder."""
        path = self._folder / "server"
        with self._users, contextlib.suppress(BlockingIOError, FileNotFoundError), path.open() as server_file:
            try:
                fcntl.flock(self._users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            finally:
                fcntl.flock(self._users, fcntl.LOCK_UN)  # a forked child may still have the file open
            poll_until(lambda: not _is_locked(server_file), min(timeout, _MAX_EXIT_WAIT_SECONDS))

    def last_log_line(self) -> str:
        """Return the last line of the server's log, which says why it has exited."""
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
        return ""

    def detach_after_fork(self) -> None:
        """In a forked child, close the copy of the parent's lock, which would keep the server alive."""
        self._users.close()

    def _find_socket(self) -> str:
        """Return the name of a running server's socket, or nothing if there is none."""
        with contextlib.suppress(FileNotFoundError), (self._folder / "server").open() as server_file:
            # A server that no longer accepts calls has deleted its socket.
            if _is_locked(server_file) and (self._folder / (name := server_file.read().strip())).is_socket():
                return name
        return ""

    def _start(self, arguments: list[str]) -> str:
        """Start a server, and return the name of its socket once it listens."""
        # Not with multiprocessing, which would run the user's script again.
        command = [sys.executable, "-m", "msprobe_lite.service.embedded", *arguments]
        with (self._folder / "log").open("w") as log_file:
            server = subprocess.Popen(
                command,
                cwd=self._folder,
                env=_server_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log_file,
                start_new_session=True,  # Ctrl-C is for the training job, which then collects its verdicts
            )
        widen_affinity(server.pid)
        threading.Thread(target=server.wait, name="msprobe-reaper", daemon=True).start()
        assert server.stdout is not None
        log.debug("started a server as process %d; its log is %s", server.pid, self._folder / "log")
        with server.stdout, progress.activity("starting a server on this machine"):
            name = next((line.strip() for line in server.stdout if line.endswith(b".sock\n")), None)
        if name is None:
            raise MsprobeError(
                f"cannot start a server on this machine ({self.last_log_line()}); name one with server=, or use record="
            )
        return name.decode()


def runtime_folder(arguments: list[str]) -> Path:
    """Return the private folder of the server with these arguments, after creating it if needed.

    Raises:
        MsprobeError: Another user could have tampered with it.
    """
    # Hosts may share TMPDIR, but they cannot share a socket.
    key = hashlib.sha256(os.fsencode("\0".join([socket.gethostname(), *arguments]))).hexdigest()[:16]
    home = Path(tempfile.gettempdir()).absolute() / f"msprobe-lite-{os.geteuid()}"
    for folder in (home, home / key):
        _make_private(folder)
    for entry in (home / key).iterdir():  # another user may have put them there while the folder was open
        with contextlib.suppress(FileNotFoundError):
            _require_ours(entry)
    return home / key


def _make_private(folder: Path) -> None:
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    _require_ours(folder)
    folder.chmod(0o700)
    if (mode := folder.stat().st_mode) & 0o077 or not stat.S_ISDIR(mode):
        raise MsprobeError(f"{folder} cannot be made a private folder; {_TMPDIR_ADVICE}")


def _require_ours(path: Path) -> None:
    status = path.lstat()
    if status.st_uid != os.geteuid():
        raise MsprobeError(f"{path} belongs to another user; set TMPDIR to a folder of your own")
    if stat.S_ISLNK(status.st_mode):
        raise MsprobeError(f"{path} is a symbolic link, which may lead to a shared folder; {_TMPDIR_ADVICE}")


def _is_locked(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _bench_modules() -> tuple[str, ...]:
    """Return the modules in which this process has registered references. The server must load them too."""
    if "torch" not in sys.modules:  # then there are none, and the launcher need not load torch to find that out
        return ()
    from msprobe_lite.operators.user_references import registered_bench_modules

    return registered_bench_modules()


def _server_environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MSPROBE_")}
    # The script's own folder may shadow a library, so it is searched last, and only if a reference may be there.
    search_path = [*sys.path[1:], str(_IMPORT_ROOT), *(sys.path[:1] if _bench_modules() else [])]
    return environment | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, search_path)),
        # The device under test cannot be its own reference, and its driver may not load twice.
        "CUDA_VISIBLE_DEVICES": "",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "OMP_NUM_THREADS": str(min(_MAX_SERVER_THREADS, max(1, (os.cpu_count() or 1) // 2))),
    }
