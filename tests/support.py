"""What several test files share."""

import contextlib
import csv
import os
import queue
import re
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from msprobe_lite.capture.selection import Selection
from msprobe_lite.capture.snapshots import unobserved
from msprobe_lite.capture.watcher import Watcher
from msprobe_lite.compare import check
from msprobe_lite.records.call import leaves, map_leaves
from msprobe_lite.records.call_codec import decode_call, encode_call
from msprobe_lite.records.result import Status

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "tests" / "samples"
PROGRAMS = ROOT / "tests" / "programs"
UPSTREAM = ROOT / ".venv" / "upstream"
BIN = Path(shutil.which("msprobe-lite", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")).parent


class Captured(list):
    """The calls that a watcher sent, each having been through its bytes."""

    suspects = MappingProxyType({})

    def has_room(self, nbytes):
        return True

    def send(self, call):
        with unobserved():
            self.append(decode_call(bytearray(b"".join(encode_call(call, 1)))))

    def named(self, name, phase=None):
        return [call for call in self if call.op.split(".")[1] == name and phase in (None, call.origin.phase)]

    def one(self, name, phase=None):
        (call,) = self.named(name, phase)
        return call

    def not_passing(self):
        results = (check(call) for call in self)
        return [(result.op, result.status.word, result.message) for result in results if result.status != Status.PASS]


def capturing(*models, everything=True, **selection):
    return watched_into(Captured(), models, Selection(everything, **selection))


@contextlib.contextmanager
def watched_into(calls, models, selection, send_values=None):
    calls.watcher = Watcher(models, selection, calls, lambda: None, send_values)
    calls.watcher.start()
    try:
        yield calls
    finally:
        calls.watcher.stop(same_block_as_start=True)
        calls.watcher.finish()
        calls.tally = calls.watcher.tally()


def call_of(function, *args, **kwargs):
    """The last call that `function` makes."""
    with capturing() as calls:
        function(*args, **kwargs)
    return calls[-1]


def tampered(call, change, which=0):
    """The call with `change` applied to a copy of one result, or of the argument that `which` labels."""
    old = call.changed[which] if isinstance(which, str) else [value for _, value in leaves(call.result)][which]
    values = old.values.clone()
    values = values if (returned := change(values)) is None else returned.contiguous()
    new = replace(old, values=values, shape=tuple(values.shape), strides=values.stride())
    result, changed = map_leaves(lambda value: new if value is old else value, [call.result, call.changed])
    return replace(call, result=result, changed=changed)


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def status_of(row):
    return (row["Forward Test Success"] + row["Backward Test Success"]).strip()


def run(*command, cwd=None, env=None):
    """Our own programs are taken from this interpreter's environment."""
    program = BIN / command[0] if (BIN / command[0]).exists() else command[0]
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | (env or {})
    return subprocess.run([program, *map(str, command[1:])], cwd=cwd, env=environment, capture_output=True, text=True)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return answer


class ServerProcess:
    def __init__(self, folder, *options, tls=True, port=0):
        self.out, self.certs = folder / "reports", folder / "certs" if tls else None
        command = [BIN / "msprobe-server", "--host", "127.0.0.1", "--port", port, "--out", self.out, *options]
        command += ["--devices", "cpu"] if "--devices" not in options else []
        command += ["--tls", self.certs] if tls else []
        self.process = subprocess.Popen(map(str, command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.output, started = "", queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, args=(started,), daemon=True)
        self._reader.start()
        self.port = started.get(timeout=120)
        assert self.port, self.output
        self.address = f"127.0.0.1:{self.port}"
        self.options = {"server": self.address, "tls": self.certs}

    def _read(self, started):
        for line in self.process.stdout:
            self.output += line
            if match := re.match(r"listening on port (\d+)", line):
                started.put(int(match[1]))
        started.put(None)

    def stop(self, number=15):
        self.process.send_signal(number)
        status = self.process.wait(120)
        self._reader.join(30)
        return status

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()
