"""How fast a server checks small calls.

python benchmarks/checking.py
    The calls that one CPU worker checks in a second, end to end, beside just running the replays that they need.
python benchmarks/checking.py --ranks 32 --model llama --device cuda --check-on cpu --check-on default
    How many ranks a server keeps up with, for each value of its --devices. It needs transformers.
"""

import argparse
import cProfile
import itertools
import multiprocessing
import os
import pstats
import random
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from harness import body_of, capturing, start_worker
from servers import Server, cpu_seconds, serving
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.client.factory import open_destination
from msprobe_lite.client.identity import new_hello
from msprobe_lite.compare.checking import check
from msprobe_lite.compare.replay.operator import Replay
from msprobe_lite.config.resolve import resolve_attach_options
from msprobe_lite.records.codec.call import decode_call, encode_call
from msprobe_lite.records.codec.envelope import PREFIX, BodyKind, pack_envelope, read_prefix
from msprobe_lite.records.tally import Tally

# What a rank sends with the default options, after its first step.
RANK_CALLS_A_SECOND = 60
SENDING_PROCESSES = 4


def small_calls():
    """A step of a small transformer, in fp32 and under bf16 autocast. The median call has a few KiB."""
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, activation="gelu", batch_first=True)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    with capturing(model, sample_all=True) as calls:
        for autocast in (False, True):
            with torch.autocast("cpu", enabled=autocast):
                model(torch.ones(2, 8, 32).cumsum(1).mul(torch.arange(32)).sin()).square().mean().backward()
            optimizer.step()
    return [decode_call(bytearray(body_of(call))) for call in calls]


def needed_replays(calls):
    """Each run of an operator that `check` makes, ready to be made again."""
    runs, run = [], Replay._run
    Replay._run = lambda *arguments: (outcome := run(*arguments), runs.append(arguments))[0]  # noqa: F841
    for call in calls:
        check(call)
    Replay._run = run
    return runs


def seconds_for(work, rounds):
    began = time.perf_counter()
    for _ in range(rounds):
        work()
    return time.perf_counter() - began


class CountedOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[str(op)] += 1
        return op(*args, **(kwargs or {}))


def bodies_of_a_step(model, device):
    """A body for each call of a step, with slices of 128 KB. Those of one operator repeat its captured signatures."""
    from real_models import Training

    training, by_operator = Training(model, device, small=device == "cpu"), defaultdict(list)
    training.step()
    with CountedOperators() as counted:
        training.step()
    with capturing(training.model, step_bytes=64 << 20) as calls:
        training.step()
    for call in calls:
        by_operator[call.op].append(body_of(call))
    repeated = (itertools.islice(itertools.cycle(each), counted.counts[op]) for op, each in by_operator.items())
    bodies = list(itertools.chain.from_iterable(repeated))
    random.Random(0).shuffle(bodies)
    return bodies


def send_as_ranks(server, ranks, bodies, count, connected, summaries):
    """Send `count` of the bodies from each rank as fast as they are taken, and wait for the verdicts."""
    options = resolve_attach_options({"server": server.address, "tls": server.certs, "run": f"{count} calls"})
    outlets = {rank: open_destination(options, new_hello(options.run, rank)) for rank in ranks}
    connected.wait()
    for number, rank in itertools.product(range(count), ranks):
        body = bodies[(rank * count + number) % len(bodies)]
        end = read_prefix(body).header_end
        header, tensors = body[PREFIX.size : end], memoryview(body)[end:]
        outlets[rank].send(lambda sequence: [pack_envelope(BodyKind.CALL, sequence, header), tensors], 0, 0)  # noqa: B023
    for summary in ThreadPoolExecutor(len(ranks)).map(lambda each: each.finish(Tally(sent=count)), outlets.values()):
        summaries.put(summary)


def measure_ranks(bodies, devices, ranks, count):
    """Print the rate at which a new server checks `count` calls for each worker, which the ranks send all at once."""
    fork, senders, ranks = multiprocessing.get_context("fork"), min(SENDING_PROCESSES, ranks), range(ranks)
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), devices, tls=True) as server:
        queue, workers = fork.SimpleQueue(), server.workers()
        for total in (count // 3, count):  # the first warms the workers up
            share = total * len(workers) // len(ranks)
            connected = fork.Barrier(senders + 1)
            for first in range(senders):
                arguments = (server, ranks[first::senders], bodies, share, connected, queue)
                fork.Process(target=send_as_ranks, args=arguments, daemon=True).start()
            connected.wait()
            before = time.perf_counter(), cpu_seconds(server.process), cpu_seconds(*workers)
            summaries = [queue.get() for _ in ranks]
            after = time.perf_counter(), cpu_seconds(server.process), cpu_seconds(*workers)
            while not any(server.out.glob("*.html")):  # writing the first run's page would slow the second
                time.sleep(0.05)
    seconds, in_server, in_workers = (end - start for start, end in zip(before, after, strict=True))
    checked, errors, skipped = (
        sum(getattr(each, name) for each in summaries) for name in ("checked", "errors", "skipped")
    )
    sent = share * len(ranks)
    print(
        f"--devices {devices or 'left out'}, {len(workers)} workers: {sent / seconds:,.0f} calls a second, which is "
        f"{sent / seconds / RANK_CALLS_A_SECOND:.1f} ranks. Of {sent:,} calls, {checked:,} were checked, "
        f"{errors} wrong and {skipped} skipped. CPU time of a call: {in_server / sent * 1e3:.2f} ms in the server, "
        f"{in_workers / sent * 1e3:.2f} ms in a worker.",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--ranks", type=int, help="measure how many ranks a server keeps up with, with this many clients"
    )
    parser.add_argument("--model", action="append", choices=("llama", "gpt2"))
    parser.add_argument("--device", default="cpu", help="where the model trains; a CPU gets a small one")
    parser.add_argument("--check-on", action="append", help="the server's --devices, or `default`")
    parser.add_argument("--calls", type=int, default=1000, help="how many calls the ranks send for each worker")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    start_worker()
    os.environ["OMP_NUM_THREADS"] = "1"
    if options.ranks:
        for model in options.model or ["llama"]:
            bodies = bodies_of_a_step(model, options.device)
            mean_bytes = sum(map(len, bodies)) / len(bodies)
            print(f"{model}: {len(bodies):,} calls a step, of {mean_bytes / 1e3:.0f} KB on average")
            for devices in options.check_on or ["default"]:
                measure_ranks(bodies, None if devices == "default" else devices, options.ranks, options.calls)
        return
    calls = small_calls()
    runs, count = needed_replays(calls), len(calls) * options.rounds
    if options.profile:
        with cProfile.Profile() as profile:
            seconds_for(lambda: [check(call) for call in calls], 3)
        pstats.Stats(profile).sort_stats("cumtime").print_stats(60)
    replays = seconds_for(lambda: [Replay._run(*arguments) for arguments in runs], options.rounds)
    checks = seconds_for(lambda: [check(call) for call in calls], options.rounds)
    with serving("cpu") as server:
        for rounds in (1, options.rounds):  # the first warms the worker up
            outlet, began = open_destination(resolve_attach_options(server), new_hello(None, 0)), time.perf_counter()
            for call in calls * rounds:
                outlet.send(lambda sequence, call=call: encode_call(call, sequence), 0, 0)
            summary = outlet.finish(Tally())
            whole = time.perf_counter() - began
    print(f"{summary.checked:,} of {count:,} calls checked, {len(runs) / len(calls):.1f} replays each")
    for what, seconds in (("the replays alone", replays), ("check alone", checks), ("end to end", whole)):
        print(f"{what}: {count / seconds:,.0f} calls a second, {seconds / replays:.2f}x the replays' time")


if __name__ == "__main__":
    main()
