"""Starts the interpreter's process, and answers its reads from the tensors on the device."""

import contextlib
import multiprocessing.connection
import os
import subprocess
import sys
import time
from collections.abc import Callable

from msprobe_lite.capture.sources.triton import messages
from msprobe_lite.capture.sources.triton.messages import Done, Launch, Read, Run
from msprobe_lite.errors import NotCapturable

# One program may take this long, and the process may take this long to start.
_TIMEOUT_SECONDS = 30.0


class InterpreterProcess:
    """A process that runs kernels in Triton's interpreter. It starts when it is needed, also after a failure.

    The interpreter changes `triton.language` for its whole process, so it cannot run in the user's.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._owner = os.getpid()
        self._launch: Launch | None = None

    def run(self, launch: Launch, run: Run, read: Callable[[Read], bytes]) -> Done:
        """Return the result of a run, whose reads are answered by `read`.

        Raises:
            NotCapturable: The process has ended, or has taken too long.
        """
        try:
            return self._run(launch, run, read)
        except BaseException:  # after an exception of the user's too, the two sides are out of step
            self.stop()
            raise

    def stop(self) -> None:
        """End the process. A forked child only forgets its parent's."""
        process, self._process, self._launch = self._process, None, None
        if process is not None:
            self._connection.close()
            if os.getpid() == self._owner:
                process.kill()
                process.wait()

    def _run(self, launch: Launch, run: Run, read: Callable[[Read], bytes]) -> Done:
        if self._process is None:
            self._start()
        connection, deadline = (
            self._connection,
            time.monotonic() + min(run.seconds, _TIMEOUT_SECONDS) + _TIMEOUT_SECONDS,
        )
        with contextlib.suppress(EOFError, ConnectionError):
            if launch is not self._launch:
                connection.send_bytes(messages.encode(launch))
                self._launch = launch
            connection.send_bytes(messages.encode(run))
            while time.monotonic() < deadline and connection.poll(max(deadline - time.monotonic(), 0)):
                if isinstance(message := messages.decode(connection.recv_bytes()), Done):
                    return message
                assert isinstance(message, Read)
                connection.send_bytes(read(message))
            raise NotCapturable(f"one of its programs takes the interpreter more than {_TIMEOUT_SECONDS:.0f} s")
        raise NotCapturable("the interpreter's process has crashed on it")

    def _start(self) -> None:
        self._connection, theirs = multiprocessing.connection.Pipe()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MSPROBE_")}
        environment |= {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        # Its own session keeps Ctrl-C from it. It ends when the connection closes.
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.interpreter", str(theirs.fileno())],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        self._owner = os.getpid()
        theirs.close()
