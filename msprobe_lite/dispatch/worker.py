"""What runs in a worker process."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

from msprobe_lite.dispatch.segments import Ticket
from msprobe_lite.records.escaping import to_msgpack
from msprobe_lite.records.result import Result

Judge = Callable[[bytearray], Result]
# Called once in each worker, with its device. It must be importable by name.
JudgeFactory = Callable[[str], Judge]

_PR_SET_PDEATHSIG = 1
UNREADABLE = "the call cannot be read from the spool"


class Report(msgspec.Struct, array_like=True):
    """A worker sends one when it has started, and one for each ticket."""

    # The result, or the reason why there can be none.
    answer: Result | str = ""
    # Why the worker is about to end.
    failure: str = ""


_decode_report = msgspec.msgpack.Decoder(Report).decode


def decode_report(data: bytes) -> Report:
    try:
        return _decode_report(data)
    except msgspec.DecodeError as error:
        return Report(f"its result cannot be stored: {error}")


def work(new_judge: JudgeFactory, device: str, line: Connection) -> None:
    # Ctrl-C and systemd signal every process; the server decides when the queue is finished.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _end_with_parent()
    go_first_when_memory_runs_out()
    try:
        judge = new_judge(device)
        line.send_bytes(to_msgpack(Report()))
        while True:
            line.send_bytes(to_msgpack(Report(_answer(judge, Ticket.unpack(line.recv_bytes())))))
    except Exception as error:
        with contextlib.suppress(OSError):
            line.send_bytes(to_msgpack(Report(failure=in_one_line(error))))
    os._exit(1)  # nothing is left to flush, and unloading torch takes a second


def go_first_when_memory_runs_out() -> None:
    """The kernel is to end us, not the server or the training."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def in_one_line(error: BaseException) -> str:
    line = "out of memory" if isinstance(error, MemoryError) else str(error).strip().partition("\n")[0]
    return line or type(error).__name__


def unreadable(error: OSError) -> str:
    return f"{UNREADABLE}: {error.strerror or error}"


def _answer(judge: Judge, ticket: Ticket) -> Result | str:
    try:
        body = ticket.read()
    except OSError as error:
        return unreadable(error)
    return judge(body)


def _end_with_parent() -> None:
    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
    if sys.platform == "linux":  # a kernel that hangs may never let that thread run
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
