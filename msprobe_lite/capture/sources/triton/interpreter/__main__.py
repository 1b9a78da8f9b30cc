"""Interprets the launches that arrive on the connection whose descriptor is the only argument."""

import contextlib
import sys
import time
import traceback
import warnings
from multiprocessing.connection import Connection

from msprobe_lite.capture.sources.triton import messages
from msprobe_lite.capture.sources.triton.messages import Done, Launch, Read, Run


def serve(connection: Connection) -> None:
    """Answer each run, until the connection closes."""

    def read(request: Read) -> bytes:
        connection.send_bytes(messages.encode(request))
        return connection.recv_bytes()

    launch = kernel = None
    while True:
        message = messages.decode(connection.recv_bytes())
        if isinstance(message, Launch):
            launch, kernel = message, None
            continue
        assert launch is not None and isinstance(message, Run)
        try:
            # Imported here, so that a release of Triton which they do not fit gives a message.
            from msprobe_lite.capture.sources.triton.interpreter import arithmetic, language
            from msprobe_lite.capture.sources.triton.interpreter.memory import Memory

            kernel = kernel or language.Kernel(launch)
            arithmetic.configure(message)
            memory, deadline, count = Memory(launch.tensors, read), time.monotonic() + message.seconds, 0
            for program in message.programs:
                if count and time.monotonic() > deadline:
                    break
                kernel.run(program, memory)
                count += 1
            done = memory.result(count)
        except Exception as error:
            while error.__cause__ is not None and isinstance(error.__cause__, Exception):
                error = error.__cause__
            done = Done(failure=traceback.format_exception_only(error)[-1].strip()[:200])
        connection.send_bytes(messages.encode(done))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
