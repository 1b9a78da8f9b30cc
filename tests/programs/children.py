"""Starts child processes in several ways under `attach`, and prints the open gaps of each run."""

import multiprocessing
import sys

import torch
from torch.utils.data import DataLoader

import msprobe_lite

SERVER = {"server": sys.argv[1], "tls": sys.argv[2]}


def compute():
    torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()


def attach_and_compute():
    torch.ones(2).exp()
    with msprobe_lite.attach(**SERVER):
        compute()


def normalize(batch):
    return torch.tensor(batch) / 255


def start(method, target):
    child = multiprocessing.get_context(method).Process(target=target)
    child.start()
    child.join()
    assert child.exitcode == 0


CASES = {
    "fork": lambda: start("fork", compute),
    "spawn": lambda: start("spawn", compute),
    "idle": lambda: start("fork", int),
    "attaches": lambda: start("fork", attach_and_compute),
    "loader": lambda: list(DataLoader(range(4), num_workers=1, collate_fn=normalize)),
}

if __name__ == "__main__":
    for name, case in CASES.items():
        with msprobe_lite.attach(**SERVER) as session:
            torch.ones(2).exp()
            case()
        print(f"{name}: {[gap.name for gap in session.summary.open_gaps]}", flush=True)
