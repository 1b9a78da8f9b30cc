"""Measures how fast calls get into the spool on loopback, beside a bare socket and mindstudio-probe 8.1.2.

pip install --no-deps --target /tmp/upstream mindstudio-probe==8.1.2 python-dateutil six
python benchmarks/transport_speed.py --upstream /tmp/upstream

Ours is the real client against a real msprobe-server, with mutual TLS and MD5, from the first send to the last OK___.
The baselines check nothing, so our worker is suspended for the ratios. The rate with it running is printed too.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import threading
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import torch
from harness import capturing
from servers import Server, cpu_seconds
from transport_baselines import bare, upstream

from msprobe_lite.records.codec.call import encode_call
from msprobe_lite.records.codec.control import Goodbye, Hello, decode_message, encode_message
from msprobe_lite.records.codec.envelope import PREFIX, BodyKind, pack_envelope, read_prefix
from msprobe_lite.records.tally import Tally
from msprobe_lite.transport.client import BUFFER_BYTES, FrameClient
from msprobe_lite.transport.connect import Address
from msprobe_lite.transport.frames import FrameId
from msprobe_lite.transport.tls.certificates import ensure_certificates
from msprobe_lite.transport.tls.client import client_context

SMALL, LARGE = 4 << 10, 16 << 20
COUNTS = {SMALL: 9000, LARGE: 60}  # they must fit into the spool, since the worker is suspended
UPSTREAM_COUNTS = {SMALL: 140, LARGE: 20}  # over TLS it sends only whole windows of 20
CHECKED_COUNT = 4000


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
        with capturing(sample_all=True) as calls:
            values.neg()
        first, *self._tensors = encode_call(calls[-1], 1)
        self._header = first[PREFIX.size : read_prefix(first).header_end]

    def numbered(self, sequence):
        return [pack_envelope(BodyKind.CALL, sequence, self._header), *self._tensors]


def ours(certs, body, count, *, checking, until_checked=False):
    """Return the `Rate` of our client and a new server, to the last acknowledgement or to the last verdict."""
    hello, final, updates = Hello(uuid.uuid4().hex, "benchmark"), threading.Event(), []

    def on_message(payload):
        updates.append(decode_message(payload))
        if updates[-1].final:
            final.set()

    with tempfile.TemporaryDirectory(dir=certs.parent) as out, Server(Path(out), "cpu", tls=True) as server:
        workers = server.workers()
        for worker in () if checking else workers:
            worker.suspend()
        address, tls = Address.parse(server.address), client_context(server.certs)
        client = FrameClient(address, tls, lambda resume_from: encode_message(hello), on_message)

        def clocks():
            return time.monotonic(), time.process_time(), cpu_seconds(server.process), cpu_seconds(*workers)

        before = clocks()
        for sequence in range(1, count + 1):
            buffers = body.numbered(sequence)
            assert client.has_room(sum(map(len, buffers)), 60)
            client.send(FrameId(sequence), buffers)
        assert client.has_room(BUFFER_BYTES, 60)  # there is that much room only when every frame is acknowledged
        if until_checked:
            client.send(FrameId(count + 1), [encode_message(Goodbye(Tally(sent=count)), count + 1)])
            assert final.wait(600) and updates[-1].summary.checked == count and updates[-1].summary.ok
        seconds, *cpu = (after - start for start, after in zip(before, clocks(), strict=True))
        client.close()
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
    rounds = [(ours(certs, body, count, checking=False), bare(certs, size, count)) for _ in range(options.rounds)]
    rate = median([our for our, _ in rounds])
    show("ours", size, rate)
    show("ours, its worker checking", size, ours(certs, body, count, checking=True))
    show("bare ssl socket", size, median([baseline for _, baseline in rounds]))
    baselines = []
    for name, tls in (("plain TCP", None), ("TLS", certs)) if options.upstream else ():
        # Its speed with small calls is set by a sleep. With large ones it varies as much as ours.
        tries = (upstream(options.upstream, tls, size, UPSTREAM_COUNTS[size]) for _ in range(options.rounds))
        rates = list(itertools.islice(itertools.takewhile(bool, tries), 1 if size == SMALL else None))
        baselines.append(median(rates) if rates else None)
        show(f"upstream, {name}", size, baselines[-1])
    print(f"  ours / bare                 {statistics.median(our.calls / baseline for our, baseline in rounds):.0%}")
    if best := max(filter(None, baselines), default=None):
        print(f"  ours / upstream's best      {rate.calls / best:,.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--upstream", type=Path, help="the folder that holds its msprobe/")
    parser.add_argument("--rounds", type=int, default=3, help="of each measurement; medians are shown")
    parser.add_argument("--only", choices=("small", "large", "checked"))
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        certs = Path(folder, "certs")
        ensure_certificates(certs)
        for name, size in (("small", SMALL), ("large", LARGE)):
            if options.only in (None, name):
                compare(options, certs, size)
        if options.only in (None, "checked"):
            print("4 KiB calls, to the last verdict")
            show("ours", SMALL, ours(certs, Body(SMALL), CHECKED_COUNT, checking=True, until_checked=True))


if __name__ == "__main__":
    main()
