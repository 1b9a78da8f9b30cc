"""What runs in a worker process."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.queues import Queue

from msprobe_lite.dispatch.spool import Ticket
from msprobe_lite.records.result import Result

Judge = Callable[[bytearray], Result]
# Called once in each worker, with its device. It must be importable by name.
JudgeFactory = Callable[[str], Judge]


@dataclass(frozen=True)
class Stop:
    pass


@dataclass(frozen=True)
class Started:
    failure: str = ""


def work(new_judge: JudgeFactory, device: str, inbox: "Queue[Ticket | Stop]", outbox: Connection) -> None:
    # Ctrl-C and systemd signal every process; the server decides when the queue is finished.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        judge = new_judge(device)
    except Exception as error:
        outbox.send(Started(str(error).strip().partition("\n")[0] or type(error).__name__))
        return
    outbox.send(Started())
    while not isinstance(ticket := inbox.get(), Stop):
        outbox.send(judge(ticket.read()))
    os._exit(0)  # nothing is left to flush, and unloading torch takes a second


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
