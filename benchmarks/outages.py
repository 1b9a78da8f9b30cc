"""Does a run whose server and workers are killed, and whose links are cut and garbled, give the same rows?

python benchmarks/outages.py --faults 50 --ranks 4
"""

import argparse
import contextlib
import dataclasses
import logging
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from functools import partial
from pathlib import Path

import psutil
import torch
from harness import capturing

from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.call_codec import encode_call
from msprobe_lite.records.messages import Hello
from msprobe_lite.records.origin import Origin
from msprobe_lite.records.summary import Tally
from msprobe_lite.session.outlets import LiveOutlet
from msprobe_lite.transport import client

LOOPBACK = "127.0.0.1"
CALLS_PER_ROUND = 300


class Server:
    """Without TLS, so that a flipped bit gets as far as the MD5."""

    def __init__(self, out):
        self.out, self.port = out, 0
        self.start()

    def start(self):
        options = ["--host", LOOPBACK, "--port", str(self.port), "--out", self.out, "--devices", "cpu,cpu"]
        command = [sys.executable, "-m", "msprobe_lite.cli.server", *options]
        self.process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.port = next(int(line.split()[3]) for line in self.process.stdout if line.startswith("listening on port"))
        threading.Thread(target=self.process.stdout.read, daemon=True).start()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def kill_a_worker(self, rng):
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            rng.choice([each for each in self.process.children() if "--multiprocessing-fork" in each.cmdline()]).kill()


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
    """Returns the bytes of each CSV, by its kind and rank."""
    rng, server, sent, done = random.Random(options.seed), Server(out), Counter(), Counter()
    proxy = Proxy(server.port, random.Random(options.seed))
    faults = {"server killed": server.restart, "worker killed": partial(server.kill_a_worker, rng)}
    faults |= {"links cut": proxy.cut, "bit flipped": proxy.flip}
    hellos = [Hello(uuid.uuid4().hex, "trial", rank=rank) for rank in range(options.ranks)]
    try:
        outlets = [LiveOutlet(AttachOptions(server=proxy.address), hello, announces=False) for hello in hellos]
        for step in range(options.faults):
            for number in range(step * CALLS_PER_ROUND, (step + 1) * CALLS_PER_ROUND):
                rank = number % options.ranks
                call = dataclasses.replace(calls[number % len(calls)], origin=Origin(rank, step))
                outlets[rank].send(partial(encode_call, call), rank, step)
                sent[rank] += 1
            if disturbed:
                time.sleep(rng.choice([0, 0.02, 0.5, 3]) * rng.random())
                faults[name := rng.choice(list(faults))]()
                done[name] += 1
        summaries = [outlet.finish(Tally(sent=sent[rank])) for rank, outlet in enumerate(outlets)]
    finally:
        server.kill()
    checked, complete = sum(summary.checked for summary in summaries), sum(summary.ok for summary in summaries)
    print(f"{dict(done) or 'undisturbed'}: {checked:,} of {sent.total():,} checked, {complete} ranks ok", flush=True)
    return sorted((path.name.split("_")[3::2], path.read_bytes()) for path in out.glob("*.csv"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    logging.disable()
    client.SILENCE_SECONDS = 10  # which is how long a flipped length holds a link up
    small, large = torch.randn(16, 16), torch.randn(20_000)
    with capturing(everything=True) as calls:
        (small @ small).tanh().sum(0).softmax(0).neg().abs(), large.neg()
    with tempfile.TemporaryDirectory() as folder:
        calm, stormy = (run(Path(folder, str(disturbed)), calls, options, disturbed) for disturbed in (False, True))
    print("the CSVs are", "the same, byte for byte" if calm == stormy else "DIFFERENT")
    sys.exit(calm != stormy)


if __name__ == "__main__":
    main()
