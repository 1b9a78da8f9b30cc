"""Drives a worker pool whose workers follow orders. It imports no torch, so that those workers start quickly."""

import ctypes
import os
import queue
import subprocess
import sys
import time

import psutil

from helpers.files import ROOT
from helpers.processes import wait_until
from msprobe_lite.dispatch.pool import WorkerPool
from msprobe_lite.dispatch.queues import Job
from msprobe_lite.dispatch.spool.segment import SpoolEntry
from msprobe_lite.dispatch.worker import JobFailure
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import Result, Status

# For a process that must import this module.
PYTHONPATH = f"{ROOT}{os.pathsep}{ROOT / 'tests'}"


def make_scripted_checker(device):
    """Return a checker for bodies such as `crash` or `wait PATH`. A result's op is the device, its message the pid."""
    if device == "broken":
        raise ValueError("no such device")

    def check(body):
        order, _, path = body.decode().partition(" ")
        if order == "count":
            with open(path, "a") as file:
                file.write("x")
        if order == "crash":
            os.kill(os.getpid(), 9)
        if order == "crash-once" and not os.path.exists(path):
            open(path, "x").close()
            os.kill(os.getpid(), 9)
        if order == "hang":
            if path:
                with open(path, "x") as file:
                    print(os.getpid(), file=file)
            ctypes.PyDLL(None).sleep(1000)  # with the GIL held
        if order == "allocate":
            bytearray(1 << 60)
        while order == "wait" and not os.path.exists(path):
            time.sleep(0.01)
        return (Result(device, Origin(), Status.PASS, str(os.getpid())),)

    return check


class ScriptedPool:
    """A pool of scripted checkers, with a file that stands for the spool."""

    def __init__(self, devices, folder):
        self.pool = WorkerPool(devices, make_scripted_checker)
        self._outcomes, self._bodies = queue.SimpleQueue(), os.path.join(folder, "bodies")

    def submit(self, order, missing_bytes=0, **job):
        with open(self._bodies, "ab") as file:
            entry = SpoolEntry(file.name, file.tell(), file.write(order.encode()) + missing_bytes)
        self.pool.submit([Job(entry, self._outcomes.put, **job)])

    def next_outcome(self):
        """Return the next job's one `Result`, or its `JobFailure`."""
        outcome = self._outcomes.get(timeout=60)
        return outcome if isinstance(outcome, JobFailure) else outcome[0]

    def next_outcomes(self, count):
        return [self.next_outcome() for _ in range(count)]

    def close(self):
        self.pool.close()


def failures_in(outcomes):
    return [outcome for outcome in outcomes if isinstance(outcome, JobFailure)]


def kill_server_with_hung_worker(device, folder):
    """Start a pool in a new process, make its worker hang, and kill that process.

    Returns the worker's pid, and those of all the children that the process had.
    """
    pid_file = folder / "hanging"
    script = f"""if True:
        from helpers.workers import ScriptedPool
        ScriptedPool([{device!r}], {str(folder)!r}).submit({f"hang {pid_file}"!r})
        input()"""
    environment = os.environ | {"PYTHONPATH": PYTHONPATH}
    with psutil.Popen([sys.executable, "-c", script], env=environment, stdin=subprocess.PIPE) as server:
        worker = int(wait_until(lambda: pid_file.exists() and pid_file.read_text().strip()))
        children = [child.pid for child in server.children(recursive=True)]
        server.kill()
    return worker, children


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
