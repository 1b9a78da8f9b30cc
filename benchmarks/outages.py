"""Does a run whose server and workers are killed, and whose links are cut and garbled, give the same rows?

python benchmarks/outages.py --faults 50 --ranks 4 [--tls]

Without TLS a flipped bit gets as far as the MD5. With it, the record fails its MAC, which ends the connection.
"""

import argparse
import contextlib
import dataclasses
import logging
import os
import random
import socket
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from harness import capturing
from servers import LOOPBACK, Server

from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.call_codec import encode_call
from msprobe_lite.records.messages import Hello
from msprobe_lite.records.origin import Origin
from msprobe_lite.records.summary import Tally
from msprobe_lite.session.outlets import LiveOutlet
from msprobe_lite.transport import client

WRONG_EVERY = 97


class Proxy:
    def __init__(self, port, rng):
        self._port, self._rng, self._ends, self.flips = port, rng, [], 0
        self._listener = socket.create_server((LOOPBACK, 0), backlog=1024)
        self.address = f"{LOOPBACK}:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        ends, self._ends = self._ends, []
        shut(*ends)

    def flip(self):
        self.flips += 1

    def _accept(self):
        while True:
            near = self._listener.accept()[0]
            try:
                far = socket.create_connection((LOOPBACK, self._port))
            except OSError:
                near.close()
                continue
            self._ends += [near, far]
            for pair in ((near, far), (far, near)):
                threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                if self.flips > 0:
                    self.flips -= 1
                    data[self._rng.randrange(len(data))] ^= 1 << self._rng.randrange(8)
                sink.sendall(data)
        shut(source, sink)


def shut(*ends):
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def run(out, calls, options, disturbed):
    """Returns the bytes of each CSV, by its kind and rank, and those of the evidence."""
    rng, server, sent, done = (
        random.Random(options.seed),
        Server(out, options.devices, options.tls),
        Counter(),
        Counter(),
    )
    proxy = Proxy(server.port, random.Random(options.seed))
    wrong = dataclasses.replace(calls[-1], result=calls[-1].arguments["self"])
    faults = {"server killed": server.restart, "worker killed": partial(server.kill_a_worker, rng)}
    faults |= {"links cut": proxy.cut, "bit flipped": proxy.flip}
    hellos = [Hello(uuid.uuid4().hex, "trial", rank=rank) for rank in range(options.ranks)]
    try:
        outlets = [
            LiveOutlet(AttachOptions(server=proxy.address, tls=server.certs), hello, announces=False)
            for hello in hellos
        ]
        for step in range(options.faults):
            for number in range(step * options.calls, (step + 1) * options.calls):
                rank = number % options.ranks
                call = dataclasses.replace(calls[number % len(calls)], origin=Origin(rank, step))
                if number % WRONG_EVERY == 0:
                    call = dataclasses.replace(wrong, origin=call.origin, signature=number)
                outlets[rank].send(partial(encode_call, call), rank, step)
                sent[rank] += 1
            if disturbed:
                time.sleep(rng.choice([0, 0.02, 0.5, 3]) * rng.random())
                faults[name := rng.choice(list(faults))]()
                done[name] += 1
        summaries = [outlet.finish(Tally(sent=sent[rank])) for rank, outlet in enumerate(outlets)]
    finally:
        server.kill()
    checked, complete = (
        sum(summary.checked for summary in summaries),
        sum(not summary.incomplete for summary in summaries),
    )
    print(
        f"{dict(done) or 'undisturbed'}: {checked:,} of {sent.total():,} checked, {complete} ranks complete", flush=True
    )
    tables = sorted((path.name.split("_")[3::2], path.read_bytes()) for path in out.glob("*.csv"))
    return checked == sent.total() and (tables, sorted(path.read_bytes() for path in out.glob("*.evidence/*.call")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--calls", type=int, default=300, help="before each fault")
    parser.add_argument("--devices", default="cpu,cpu")
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    logging.disable()
    client.SILENCE_SECONDS = 10  # which is how long a flipped length holds a link up
    torch.manual_seed(options.seed)
    small, large = torch.randn(16, 16), torch.randn(20_000)
    with capturing(everything=True) as calls:
        (small @ small).tanh().sum(0).softmax(0).neg().abs(), large.neg()
    with tempfile.TemporaryDirectory() as folder:
        calm, stormy = (run(Path(folder, str(disturbed)), calls, options, disturbed) for disturbed in (False, True))
    print("the CSVs and the evidence are", "the same, byte for byte" if calm and calm == stormy else "DIFFERENT")
    sys.exit(not calm or calm != stormy)


if __name__ == "__main__":
    main()
