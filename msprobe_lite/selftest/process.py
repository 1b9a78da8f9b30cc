"""Starts a worker, reads its messages with a time limit, and says how it has ended."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from msprobe_lite.selftest.messages import Message, Part, Request

_IMPORT_ROOT = Path(__file__).parents[2]
# A process that is stuck in a driver may not end even when it is killed.
_EXIT_WAIT_SECONDS = 10
_POLL_SECONDS = 1.0
_LOG_LINES, _LOG_BYTES = 3, 4096
_decode = msgspec.json.Decoder(Message).decode


class WorkerProcess:
    """One worker, which is killed at the end of the `with` block."""

    def __init__(self, request: Request) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it is closed in `__exit__`)
        self._unread = b""
        self._pipe, write_end = os.pipe()
        with tempfile.TemporaryFile() as stdin:
            stdin.write(msgspec.json.encode(request))
            stdin.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-m", "msprobe_lite.selftest.worker", str(write_end)],
                env=_environment(request),
                stdin=stdin,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[write_end],
                start_new_session=True,  # so that its compilers' processes can be killed with it
            )
        os.close(write_end)

    def receive(self, timeout: float) -> Message | None:
        """Return the next message, or None if the process has ended.

        Raises:
            TimeoutError: None has come in that many seconds.
        """
        deadline = time.monotonic() + timeout
        while b"\n" not in self._unread:
            has_ended = self._process.poll() is not None  # a child of it may keep the pipe open
            if select.select([self._pipe], [], [], 0 if has_ended else min(timeout, _POLL_SECONDS))[0]:
                if not (data := os.read(self._pipe, 1 << 16)):
                    return None
                self._unread += data
            elif has_ended:
                return None
            elif time.monotonic() > deadline:
                raise TimeoutError
        line, _, self._unread = self._unread.partition(b"\n")
        message: Message = _decode(line)
        return message

    def describe_end(self) -> str:
        """Return how the process has ended, with the last lines that it wrote."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_SECONDS)
        status = self._process.returncode or 0
        cause = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        start = max(os.fstat(self._log.fileno()).st_size - _LOG_BYTES, 0)
        lines = os.pread(self._log.fileno(), _LOG_BYTES, start).decode(errors="replace").splitlines()
        last_lines = " / ".join([*filter(None, map(str.strip, lines))][-_LOG_LINES:])
        return f"the process {cause}" + (f"; its last output: {last_lines}" if last_lines else "")

    def __enter__(self) -> "WorkerProcess":
        return self

    def __exit__(self, *_exception: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_SECONDS)
        os.close(self._pipe)
        self._log.close()


def _environment(request: Request) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MSPROBE_")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(_IMPORT_ROOT))))
    environment.setdefault("OMP_NUM_THREADS", "1")  # the tensors are too small to gain from threads
    if request.simulate:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    # The features run with an NPU's task queue, as a job does. With it, a kernel's refusal would end the process.
    if request.part is Part.OPERATORS:
        environment["TASK_QUEUE_ENABLE"] = "0"
    return environment
