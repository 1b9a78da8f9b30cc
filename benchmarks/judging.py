"""Small calls judged a second by one CPU worker, end to end, beside just running the replays that their verdicts need.

python benchmarks/judging.py
"""

import argparse
import cProfile
import os
import pstats
import time

import torch
from harness import body_of, capturing, start_worker
from servers import serving
from torch import nn

from msprobe_lite.compare import check
from msprobe_lite.compare.replay import Replay
from msprobe_lite.config.options import attach_options
from msprobe_lite.records.call_codec import decode_call, encode_call
from msprobe_lite.records.summary import Tally
from msprobe_lite.session.identity import new_hello
from msprobe_lite.session.outlets import open_outlet


def small_calls():
    """A step of a small transformer, in fp32 and under bf16 autocast. The median call has a few KiB."""
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, activation="gelu", batch_first=True)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    with capturing(model, everything=True) as calls:
        for narrow in (False, True):
            with torch.autocast("cpu", enabled=narrow):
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    start_worker()
    os.environ["OMP_NUM_THREADS"] = "1"
    calls = small_calls()
    runs, count = needed_replays(calls), len(calls) * options.rounds
    if options.profile:
        with cProfile.Profile() as profile:
            seconds_for(lambda: [check(call) for call in calls], 3)
        pstats.Stats(profile).sort_stats("cumtime").print_stats(60)
    replays = seconds_for(lambda: [Replay._run(*arguments) for arguments in runs], options.rounds)
    checks = seconds_for(lambda: [check(call) for call in calls], options.rounds)
    with serving("cpu") as link:
        for rounds in (1, options.rounds):  # the first warms the worker up
            outlet, began = open_outlet(attach_options(link), new_hello(None, 0)), time.perf_counter()
            for call in calls * rounds:
                outlet.send(lambda sequence, call=call: encode_call(call, sequence), 0, 0)
            summary = outlet.finish(Tally())
            whole = time.perf_counter() - began
    print(f"{summary.checked:,} of {count:,} calls checked, {len(runs) / len(calls):.1f} replays each")
    for what, seconds in (("the replays alone", replays), ("check alone", checks), ("end to end", whole)):
        print(f"{what}: {count / seconds:,.0f} calls a second, {seconds / replays:.2f}x the replays' time")


if __name__ == "__main__":
    main()
