"""A training script that does not import msprobe_lite, unless it is given `--attach`."""

import argparse
import contextlib
import os

import torch
import torch.distributed as distributed
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.bend, self.head = nn.Linear(6, 8), nn.Hardswish(), nn.Linear(8, 2)

    def forward(self, batch):
        return self.head(self.bend(self.hidden(batch).round()))


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.full((6,), float(index)).cos().square() * 8  # `cos` runs nowhere else


def train(options):
    torch.manual_seed(0)
    model = Net()
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
    wrapped = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if options.attach:
        import msprobe

        msprobe.attach(model)
    loader = torch.utils.data.DataLoader(
        Squares(), batch_size=4, num_workers=int(bool(options.workers)), multiprocessing_context=options.workers
    )
    for batch in loader if options.workers else torch.randn(3, 4, 6) * 4:
        optimizer.zero_grad()
        wrapped(batch).square().mean().backward()
        optimizer.step()
    if distributed.is_initialized():
        distributed.destroy_process_group()
    print("trained")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--attach", action="store_true")
    parser.add_argument("--workers")
    parser.add_argument("--child")
    parser.add_argument("--die", action="store_true")
    options = parser.parse_args()
    if options.child:
        child = torch.multiprocessing.get_context(options.child).Process(target=train, args=(options,))
        child.start()
        child.join()
    else:
        train(options)
    if options.die:
        with contextlib.suppress(EOFError):
            input()
        os.kill(os.getpid(), 9)
