"""Checks that a run gives the same rows when its server and workers are killed and its connections cut or corrupted.

python benchmarks/outages.py --faults 50 --ranks 4 [--tls]

Without TLS a flipped bit gets as server_side as the MD5. With it, the record fails its MAC, which ends the connection.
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

from msprobe_lite.client.server_connection import ServerConnection
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.codec.control import Hello
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.tally import Tally
from msprobe_lite.transport import client

WRONG_EVERY = 97


class Proxy:
    """Forwards connections to the server, and cuts them or flips a bit on request."""

    def __init__(self, port, rng):
        self._port, self._rng, self._sockets, self.flips = port, rng, [], 0
        self._listener = socket.create_server((LOOPBACK, 0), backlog=1024)
        self.address = f"{LOOPBACK}:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        sockets, self._sockets = self._sockets, []
        shut_down(*sockets)

    def flip(self):
        self.flips += 1

    def _accept(self):
        while True:
            client_side = self._listener.accept()[0]
            try:
                server_side = socket.create_connection((LOOPBACK, self._port))
            except OSError:
                client_side.close()
                continue
            self._sockets += [client_side, server_side]
            for pair in ((client_side, server_side), (server_side, client_side)):
                threading.Thread(target=self._forward, args=pair, daemon=True).start()

    def _forward(self, source, sink):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                if self.flips > 0:
                    self.flips -= 1
                    data[self._rng.randrange(len(data))] ^= 1 << self._rng.randrange(8)
                sink.sendall(data)
        shut_down(source, sink)


def shut_down(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def run(out, calls, options, with_faults):
    """Send the calls, with or without faults. Return the bytes of the CSVs and the evidence."""
    rng, server = random.Random(options.seed), Server(out, options.devices, options.tls)
    sent, injected = Counter(), Counter()
    proxy = Proxy(server.port, random.Random(options.seed))
    wrong = dataclasses.replace(calls[-1], result=calls[-1].arguments["self"])
    faults = {"server killed": server.restart, "worker killed": partial(server.kill_a_worker, rng)}
    faults |= {"connections cut": proxy.cut, "bit flipped": proxy.flip}
    hellos = [Hello(uuid.uuid4().hex, "trial", rank=rank) for rank in range(options.ranks)]
    try:
        connections = [
            ServerConnection(AttachOptions(server=proxy.address, tls=server.certs), hello) for hello in hellos
        ]
        for step in range(options.faults):
            for number in range(step * options.calls, (step + 1) * options.calls):
                rank = number % options.ranks
                call = dataclasses.replace(calls[number % len(calls)], origin=Origin(rank, step))
                if number % WRONG_EVERY == 0:
                    call = dataclasses.replace(wrong, origin=call.origin, signature=number)
                connections[rank].send_call(call)
                sent[rank] += 1
            if with_faults:
                time.sleep(rng.choice([0, 0.02, 0.5, 3]) * rng.random())
                faults[name := rng.choice(list(faults))]()
                injected[name] += 1
        summaries = [connection.finish(Tally(sent=sent[rank])) for rank, connection in enumerate(connections)]
    finally:
        server.kill()
    checked = sum(summary.checked for summary in summaries)
    complete = sum(not summary.incomplete for summary in summaries)
    print(
        f"{dict(injected) or 'no faults'}: {checked:,} of {sent.total():,} checked, {complete} ranks complete",
        flush=True,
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
    client.SILENCE_SECONDS = 10  # a flipped bit in a length stalls a connection for this long
    torch.manual_seed(options.seed)
    small, large = torch.randn(16, 16), torch.randn(20_000)
    with capturing(sample_all=True) as calls:
        (small @ small).tanh().sum(0).softmax(0).neg().abs(), large.neg()
    with tempfile.TemporaryDirectory() as folder:
        expected = run(Path(folder, "clean"), calls, options, with_faults=False)
        actual = run(Path(folder, "faults"), calls, options, with_faults=True)
    are_equal = bool(expected) and expected == actual
    print("the CSVs and the evidence are", "the same, byte for byte" if are_equal else "DIFFERENT")
    sys.exit(not are_equal)


if __name__ == "__main__":
    main()
