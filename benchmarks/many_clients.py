"""Connects many clients at once over TLS, and checks that no call is lost, memory stays flat and time stays linear.

python benchmarks/many_clients.py --clients 256 --calls 100000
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
from pathlib import Path

import torch
from harness import capturing
from servers import Server, cpu_seconds

from msprobe_lite.client.server_connection import ServerConnection
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.codec.control import Hello
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.tally import Tally

JOBS = 4
# For ten times the calls.
MAX_SLOWDOWN = 12


def sample_calls(nbytes):
    """Return small calls of several operators, or else one copy of `nbytes`, which is quick to check."""
    torch.manual_seed(0)
    values, large = torch.randn(24, 24), torch.ones(nbytes // 16, dtype=torch.int64)
    with capturing(sample_all=True) as calls:
        large.clone() if nbytes else (values @ values).tanh().neg().abs().softmax(0)
    return calls


def count_wrong_rows(connection):
    """Finish a client, and return how many of its rows are missing, doubled or out of order."""
    sent = connection.sent
    summary = connection.finish(Tally(sent=sent))
    rows = Path(summary.files[0]).read_text(encoding="utf-8").splitlines()[1:] if summary.files else []
    steps = [row.split(",")[4] for row in rows if ",pass," in row]
    return abs(len(steps) - sent) + sum(step != str(number) for number, step in enumerate(steps))


def send_calls(server, clients, count, nbytes):
    """Send calls from all the clients in turn. Return the wrong rows, the seconds, and samples of the server's MiB."""
    calls, options = sample_calls(nbytes), AttachOptions(server=server.address, tls=server.certs)
    hellos = [Hello(uuid.uuid4().hex, f"job {number % JOBS}", rank=number // JOBS) for number in range(clients)]
    connections = [ServerConnection(options, hello) for hello in hellos]
    memory, finished, started = [], threading.Event(), time.monotonic()

    def sample_memory():
        while not (memory and finished.wait(0.1)):
            memory.append(server.process.memory_info().rss >> 20)

    sampler = threading.Thread(target=sample_memory, daemon=True)
    sampler.start()
    for number in range(count):
        step, connection = number // clients, connections[number % clients]
        connection.send_call(dataclasses.replace(calls[step % len(calls)], origin=Origin(connection.hello.rank, step)))
    # A waiting client polls. Hundreds of them in this one process would take the server's cores.
    with ThreadPoolExecutor(8) as threads:
        wrong_rows = sum(threads.map(count_wrong_rows, connections))
    seconds = time.monotonic() - started
    finished.set()
    sampler.join()
    return wrong_rows, seconds, memory


def measure(options, count):
    """Send that many calls to a new server, and print the figures. Return the wrong rows and the seconds."""
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), options.devices, tls=True) as server:
        lost, seconds, memory = send_calls(server, options.clients, count, options.bytes)
        print(f"{count:,} calls: {lost} lost, {seconds:.1f} s, {count / seconds:,.0f} a second")
        print(f"  CPU seconds: server {cpu_seconds(server.process):.1f}, workers {cpu_seconds(*server.workers()):.1f}")
    tenths = [memory[(len(memory) - 1) * tenth // 10] for tenth in range(11)]
    print(f"  the server's MiB, by tenths of the time: {tenths}; at most {max(memory)}", flush=True)
    return lost, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--bytes", type=int, default=0, help="of each call; by default they are small")
    parser.add_argument("--devices", default="cpu")
    parser.add_argument("--once", action="store_true", help="do not compare the time with that of a tenth of the calls")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    logging.disable()
    if options.once:
        sys.exit(measure(options, options.calls)[0] > 0)
    lost_of_few, seconds_for_few = measure(options, options.calls // 10)
    lost, seconds = measure(options, options.calls)
    slowdown = seconds / seconds_for_few
    print(f"10 times the calls took {slowdown:.1f} times as long")
    sys.exit(lost_of_few + lost > 0 or slowdown > MAX_SLOWDOWN)


if __name__ == "__main__":
    main()
