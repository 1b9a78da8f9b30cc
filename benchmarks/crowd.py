"""Many clients at once, over TLS: is any call lost, does the server's memory grow, and does its time stay linear?

python benchmarks/crowd.py --clients 256 --calls 100000
"""

import argparse
import dataclasses
import logging
import os
import sys
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import torch
from harness import capturing
from servers import Server

from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.call_codec import encode_call
from msprobe_lite.records.messages import Hello
from msprobe_lite.records.origin import Origin
from msprobe_lite.records.summary import Tally
from msprobe_lite.session.outlets import LiveOutlet

JOBS = 4
MOST_SLOWDOWN = 12


def calls_of(nbytes):
    """Small ones of several operators, or else a copy of that size, which is quick to judge."""
    torch.manual_seed(0)
    values, large = torch.randn(24, 24), torch.ones(nbytes // 16, dtype=torch.int64)
    with capturing(everything=True) as calls:
        large.clone() if nbytes else (values @ values).tanh().neg().abs().softmax(0)
    return calls


def trial(server, clients, count, nbytes=0):
    """Returns how many calls are lost or doubled, the seconds, and the server's memory along the way in MiB."""
    calls, options, job = calls_of(nbytes), AttachOptions(server=server.address, tls=server.certs), uuid.uuid4().hex
    hellos = [Hello(uuid.uuid4().hex, f"{job} {number % JOBS}", rank=number // JOBS) for number in range(clients)]
    outlets = [LiveOutlet(options, hello, announces=False) for hello in hellos]
    shares = [len(range(number, count, clients)) for number in range(clients)]
    memory, over, started = [], threading.Event(), time.monotonic()

    def watch():
        while not over.wait(0.1):
            memory.append(psutil.Process(server.process.pid).memory_info().rss >> 20)

    def misses(outlet, share):
        summary = outlet.finish(Tally(sent=share))
        rows = Path(summary.files[0]).read_text(encoding="utf-8").splitlines()[1:] if summary.files else []
        steps = [row.split(",")[4] for row in rows if ",pass," in row]
        return abs(len(steps) - share) + sum(step != str(number) for number, step in enumerate(steps))

    threading.Thread(target=watch, daemon=True).start()
    for number in range(count):
        step, outlet = number // clients, outlets[number % clients]
        call = dataclasses.replace(calls[step % len(calls)], origin=Origin(outlet.hello.rank, step))
        outlet.send(partial(encode_call, call), outlet.hello.rank, step)
    with ThreadPoolExecutor(clients) as threads:
        lost = sum(threads.map(misses, outlets, shares))
    over.set()
    return lost, time.monotonic() - started, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--bytes", type=int, default=0, help="of each call; by default they are small")
    parser.add_argument("--devices", default="cpu")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    logging.disable()
    results = []
    for count in (options.calls // 10, options.calls):
        with tempfile.TemporaryDirectory() as folder, Server(Path(folder), options.devices, tls=True) as server:
            lost, seconds, memory = trial(server, options.clients, count, options.bytes)
            spent = sum(sum(each.cpu_times()[:2]) for each in server.process.children())
            print(f"{count:,} calls: {lost} lost, {seconds:.1f} s, {count / seconds:,.0f} a second")
            print(f"  CPU seconds: server {sum(server.process.cpu_times()[:2]):.1f}, workers {spent:.1f}")
        tenths = [memory[(len(memory) - 1) * tenth // 10] for tenth in range(11)]
        print(f"  the server's MiB, by tenths of the time: {tenths}; at most {max(memory)}", flush=True)
        results.append((lost, seconds))
    slowdown = results[1][1] / results[0][1]
    print(f"10 times the calls took {slowdown:.1f} times as long")
    sys.exit(any(lost for lost, _ in results) or slowdown > MOST_SLOWDOWN)


if __name__ == "__main__":
    main()
