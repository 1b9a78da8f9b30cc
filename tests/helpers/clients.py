"""Provides clients that need no training job, and ways to look into their server."""

import dataclasses
import uuid
from functools import partial

import psutil
import torch

from helpers.calls import call_of
from helpers.files import read_csv
from helpers.processes import wait_until
from msprobe_lite.client.server_connection import ServerConnection, Timeouts
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.codec.call import encode_call
from msprobe_lite.records.codec.control import Hello
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import OutputResult, Result, Status
from msprobe_lite.records.tally import Tally
from msprobe_lite.transport.frames import FrameId, frame_header


class FakeRank:
    """A client whose calls carry their own number as their step, so that a lost or doubled row shows."""

    def __init__(self, server, rank=0, job="job", **hello):
        options = AttachOptions(server=server.address, tls=server.certs)
        hello = Hello(uuid.uuid4().hex, job, rank=rank, **hello)
        self.connection = ServerConnection(options, hello, timeouts=Timeouts(stalled=120))
        self.rank, self.sent = rank, 0

    @property
    def frame_client(self):
        return self.connection._frame_client

    @property
    def has_unacknowledged_frames(self):
        return self.frame_client.is_stalled_for(-1)

    def send(self, count, elements=100, call=None, **origin):
        call = call or call_of(torch.neg, torch.rand(elements))
        for _ in range(count):
            numbered = dataclasses.replace(call, origin=Origin(**{"rank": self.rank, "step": self.sent} | origin))
            self.connection.send(partial(encode_call, numbered), self.rank, self.sent)
            self.sent += 1

    def wait_for_acks(self):
        wait_until(lambda: not self.has_unacknowledged_frames)

    def finish(self):
        """Say goodbye, and assert that every call has passed and has one row."""
        summary = self.connection.finish(Tally(sent=self.sent))
        assert (summary.ok, summary.checked) == (True, self.sent), summary
        self.assert_rows(*summary.files)

    def assert_rows(self, *paths):
        for path in paths:
            rows = read_csv(path)
            assert [(row["API Name"].split(".")[2], row["Step"]) for row in rows] == [
                (str(number), str(number)) for number in range(self.sent)
            ]
            assert not any(None in row or None in row.values() for row in rows)


def frame(sequence, *body):
    """Return the bytes that a client sends for a body."""
    return b"".join([frame_header(FrameId(sequence), body), *body])


def make_result(status=Status.PASS, rank=0):
    outputs = (OutputResult("output 0", status, "bound", "why", "float32", (2,)),)
    return Result("aten.mm.default", Origin(rank), status, "why", outputs)


def worker_of(server):
    """Return the process of the server's only worker, not that of a spare."""
    workers = (child for child in psutil.Process(server.process.pid).children() if "spawn_main" in str(child.cmdline()))
    return min(workers, key=psutil.Process.create_time)


def count_rows(server):
    return sum(len(read_csv(path)) for path in server.out.glob("*result*.csv"))
