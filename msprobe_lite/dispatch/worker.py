"""Runs the loop of a worker process, and defines what a worker replies."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

from msprobe_lite.dispatch.spool.segment import SpoolEntry
from msprobe_lite.records.codec.escaping import to_msgpack
from msprobe_lite.records.result import Result
from msprobe_lite.util.text import first_line

# Returns a result for each call in a body. Only the body of a collective has more than one.
CheckFn = Callable[[bytearray], tuple[Result, ...]]
# Called once in each worker, with the name of its device. It is pickled, so it must be importable by name.
CheckerFactory = Callable[[str], CheckFn]

# In place of a spool entry, it withdraws the entries before it that the worker has not begun.
WITHDRAW = b""
# The server withdraws entries only behind a slow call, so a worker looks for that only after one that took this long.
_LOOK_AHEAD_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1


class JobFailure(msgspec.Struct, frozen=True):
    """The reason why the server could not check a job."""

    message: str
    # Whether the body was deleted or damaged in the spool. Any other failure is a fault of the server.
    is_spool_loss: bool = False

    @classmethod
    def spool_loss(cls, error: OSError) -> "JobFailure":
        """Return the failure for a body that could not be read."""
        return cls(f"the call cannot be read from the spool: {error.strerror or error}", is_spool_loss=True)


JobOutcome = tuple[Result, ...] | JobFailure


class WorkerReply(msgspec.Struct, array_like=True):
    """What a worker sends once it has started, and then once for each job."""

    outcome: JobOutcome = ()
    # Why the worker cannot go on. If it is set, there is no outcome.
    exit_reason: str = ""

    @classmethod
    def exiting(cls, error: BaseException) -> "WorkerReply":
        """Return the last reply of a worker that this exception has ended."""
        return cls(exit_reason=describe_error(error))


_decode_reply = msgspec.msgpack.Decoder(WorkerReply).decode


def decode_reply(data: bytes) -> WorkerReply:
    """Decode a worker's reply. A result that does not fit its declared types becomes a `JobFailure`."""
    try:
        return _decode_reply(data)
    except msgspec.DecodeError as error:
        return WorkerReply(JobFailure(f"its result cannot be stored: {error}"))


def describe_error(error: BaseException) -> str:
    """Return one line that says what an exception means. A `MemoryError` has no message of its own."""
    return "out of memory" if isinstance(error, MemoryError) else first_line(error)


def run_worker(make_checker: CheckerFactory, device: str, pipe: Connection) -> None:
    """Check each spool entry that comes through the pipe, and reply. It ends the process instead of returning."""
    # Ctrl-C and systemd signal every process, but the server decides when the queue is finished.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _exit_with_parent()
    raise_oom_score()
    try:
        check = make_checker(device)
        pipe.send_bytes(to_msgpack(WorkerReply()))
        for entry in _entries_from(pipe):
            outcome = _check_entry(check, entry) if entry else ()
            pipe.send_bytes(to_msgpack(WorkerReply(outcome)))
    except Exception as error:
        with contextlib.suppress(OSError):
            pipe.send_bytes(to_msgpack(WorkerReply.exiting(error)))
    os._exit(1)  # nothing is left to flush, and unloading torch takes a second


def raise_oom_score() -> None:
    """Make Linux kill this process first when memory runs out, and not the server or the training job."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _entries_from(pipe: Connection) -> Iterator[SpoolEntry | None]:
    """Yield each entry that comes through the pipe, or None in place of one that was withdrawn in time."""
    waiting: deque[SpoolEntry | None] = deque()
    may_be_withdrawn = False
    while True:
        while not waiting or (may_be_withdrawn and pipe.poll()):
            if (message := pipe.recv_bytes()) == WITHDRAW:
                waiting = deque([None] * len(waiting))
            else:
                waiting.append(SpoolEntry.unpack(message))
        began = time.monotonic()
        yield waiting.popleft()
        may_be_withdrawn = time.monotonic() - began > _LOOK_AHEAD_SECONDS


def _check_entry(check: CheckFn, entry: SpoolEntry) -> JobOutcome:
    try:
        body = entry.read()
    except OSError as error:
        return JobFailure.spool_loss(error)
    return check(body)


def _exit_with_parent() -> None:
    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
    if sys.platform == "linux":  # an operator that hangs while it holds the GIL never lets that thread run
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
