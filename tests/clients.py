"""A client that needs no training job, and a look into its server."""

import dataclasses
import uuid
from functools import partial

import psutil
import torch
from support import call_of, read_csv, wait_until

from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.call_codec import encode_call
from msprobe_lite.records.messages import Hello
from msprobe_lite.records.origin import Origin
from msprobe_lite.records.summary import Tally
from msprobe_lite.session import outlets


class Rank:
    """A client whose calls carry their own number as their step."""

    def __init__(self, server, rank=0, job="job", **hello):
        options = AttachOptions(server=server.address, tls=server.certs)
        self.outlet = outlets.LiveOutlet(options, Hello(uuid.uuid4().hex, job, rank=rank, **hello), announces=False)
        self.rank, self.sent = rank, 0

    def send(self, count, elements=100, call=None, **origin):
        call = call or call_of(torch.neg, torch.rand(elements))
        for _ in range(count):
            place = Origin(**{"rank": self.rank, "step": self.sent} | origin)
            self.outlet.send(partial(encode_call, dataclasses.replace(call, origin=place)), self.rank, self.sent)
            self.sent += 1

    def wait_for_answers(self):
        wait_until(lambda: not self.outlet._link.idle_for(-1))

    def finish(self):
        summary = self.outlet.finish(Tally(sent=self.sent))
        assert (summary.ok, summary.checked) == (True, self.sent), summary
        self.assert_rows(*summary.files)

    def assert_rows(self, *paths):
        for path in paths:
            rows = read_csv(path)
            assert [(row["API Name"].split(".")[2], row["Step"]) for row in rows] == [
                (str(number), str(number)) for number in range(self.sent)
            ]
            assert not any(None in row or None in row.values() for row in rows)


def worker_of(server):
    (worker,) = (
        child for child in psutil.Process(server.process.pid).children() if "spawn_main" in str(child.cmdline())
    )
    return worker


def rows_in(server):
    return sum(len(read_csv(path)) for path in server.out.glob("*result*.csv"))
