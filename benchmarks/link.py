"""How fast do calls get into the spool, beside a bare socket and mindstudio-probe 8.1.2, on loopback?

pip install --no-deps --target /tmp/upstream mindstudio-probe==8.1.2 python-dateutil six
python benchmarks/link.py --upstream /tmp/upstream

Ours is the real client against a real msprobe-server, with mutual TLS and MD5, from the first send to the last OK___.
The rivals judge nothing, so for the ratios our worker is suspended; the rate with it at work is printed too.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from harness import capturing
from link_rivals import LOOPBACK, bare, upstream

from msprobe_lite.records.body import PREFIX, Kind, pack, read_prefix
from msprobe_lite.records.call_codec import encode_call
from msprobe_lite.records.messages import Goodbye, Hello, decode_message, encode_message
from msprobe_lite.records.summary import Tally
from msprobe_lite.transport.certificates import ensure_certificates
from msprobe_lite.transport.client import BUFFER_BYTES, Link
from msprobe_lite.transport.dialing import Address
from msprobe_lite.transport.frames import Label
from msprobe_lite.transport.tls import client_context

SMALL, LARGE = 4 << 10, 16 << 20
COUNTS = {SMALL: 9000, LARGE: 60}  # they must fit into the spool, for the worker is suspended
UPSTREAM_COUNTS = {SMALL: 140, LARGE: 20}  # over TLS it sends only whole windows of 20
JUDGED_COUNT = 4000


class Rate(NamedTuple):
    calls: float
    # Microseconds of CPU time for each call, which a busy machine disturbs less.
    client: float
    server: float
    worker: float


class Body:
    """A captured `neg` whose input and output come to `size` bytes."""

    def __init__(self, size):
        values = torch.randn(size // 8)
        with capturing(everything=True) as calls:
            values.neg()
        first, *self._tensors = encode_call(calls[-1], 1)
        self._header = first[PREFIX.size : read_prefix(first).header_end]

    def numbered(self, sequence):
        return [pack(Kind.CALL, sequence, self._header), *self._tensors]


@contextlib.contextmanager
def server(certs):
    with tempfile.TemporaryDirectory(dir=certs.parent) as out:
        options = ["--host", LOOPBACK, "--port", "0", "--tls", certs, "--out", out, "--devices", "cpu"]
        process = psutil.Popen([sys.executable, "-m", "msprobe_lite.cli.server", *options], stdout=subprocess.PIPE)
        try:
            port = next(int(line.split()[3]) for line in process.stdout if line.startswith(b"listening on port"))
            yield process, Address(LOOPBACK, port)
        finally:
            process.kill()
            process.wait()


def cpu_seconds(*processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def ours(certs, body, count, *, judging, until_judged=False):
    hello, final, news = Hello(uuid.uuid4().hex, "benchmark"), threading.Event(), []

    def on_note(payload):
        news.append(decode_message(payload))
        if news[-1].final:
            final.set()

    with server(certs) as (process, address):
        workers = [child for child in process.children() if "--multiprocessing-fork" in child.cmdline()]
        for worker in () if judging else workers:
            worker.suspend()
        link = Link(address, client_context(certs), lambda _: encode_message(hello), on_note)

        def clocks():
            return time.monotonic(), time.process_time(), cpu_seconds(process), cpu_seconds(*workers)

        before = clocks()
        for sequence in range(1, count + 1):
            parts = body.numbered(sequence)
            assert link.has_room(sum(map(len, parts)), 60)
            link.send(Label(sequence), parts)
        assert link.has_room(BUFFER_BYTES, 60)  # which there is only when every frame has its answer
        if until_judged:
            link.send(Label(count + 1), [encode_message(Goodbye(Tally(sent=count)), count + 1)])
            assert final.wait(600) and news[-1].summary.checked == count and news[-1].summary.ok
        seconds, *cpu = (after - start for start, after in zip(before, clocks(), strict=True))
        link.close()
    return Rate(count / seconds, *(spent / count * 1e6 for spent in cpu))


def median(rates):
    return sorted(rates)[len(rates) // 2]


def show(what, size, rate):
    calls = rate.calls if isinstance(rate, Rate) else rate
    figures = (
        "stalls" if calls is None else f"{calls:,.1f} calls/s" if size == SMALL else f"{calls * size / 1e6:.0f} MB/s"
    )
    if isinstance(rate, Rate):
        figures += f"  (CPU a call: client {rate.client:,.0f} us, server {rate.server:,.0f}, worker {rate.worker:,.0f})"
    print(f"  {what:<28}{figures}", flush=True)


def compare(options, certs, size):
    print(f"{size >> 10:,} KiB calls")
    body, count = Body(size), COUNTS[size]
    rounds = [(ours(certs, body, count, judging=False), bare(certs, size, count)) for _ in range(options.rounds)]
    rate = median([our for our, _ in rounds])
    show("ours", size, rate)
    show("ours, its worker judging", size, ours(certs, body, count, judging=True))
    show("bare ssl socket", size, median([rival for _, rival in rounds]))
    rivals = []
    for name, tls in (("plain TCP", None), ("TLS", certs)) if options.upstream else ():
        # Its pace with small calls is set by a sleep. With large ones it varies as much as ours.
        tries = (upstream(options.upstream, tls, size, UPSTREAM_COUNTS[size]) for _ in range(options.rounds))
        rates = list(itertools.islice(itertools.takewhile(bool, tries), 1 if size == SMALL else None))
        rivals.append(median(rates) if rates else None)
        show(f"upstream, {name}", size, rivals[-1])
    print(f"  ours / bare                 {statistics.median(our.calls / rival for our, rival in rounds):.0%}")
    if best := max(filter(None, rivals), default=None):
        print(f"  ours / upstream's best      {rate.calls / best:,.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--upstream", type=Path, help="the folder that holds its msprobe/")
    parser.add_argument("--rounds", type=int, default=3, help="of each measurement; medians are shown")
    parser.add_argument("--only", choices=("small", "large", "judged"))
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        certs = Path(folder, "certs")
        ensure_certificates(certs)
        for name, size in (("small", SMALL), ("large", LARGE)):
            if options.only in (None, name):
                compare(options, certs, size)
        if options.only in (None, "judged"):
            print("4 KiB calls, to the last verdict")
            show("ours", SMALL, ours(certs, Body(SMALL), JUDGED_COUNT, judging=True, until_judged=True))


if __name__ == "__main__":
    main()
