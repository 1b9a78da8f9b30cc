"""A small model and its training loop, and a way to make one of torch's CPU kernels wrong on every thread."""

import contextlib
import warnings

import pytest
import torch
from torch import nn


def small_model():
    torch.manual_seed(0)
    model = nn.Sequential()
    for name, module in {"up": nn.Linear(16, 32), "act": nn.GELU(), "down": nn.Linear(32, 4)}.items():
        model.add_module(name, module)
    return model


def train(model, steps=3, rows=8, before_step=lambda step: None):
    """Return the losses and the last weights."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    dtype = next(model.parameters()).dtype
    for step, batch in enumerate(torch.randn(steps, rows, 16, generator=torch.Generator().manual_seed(1))):
        before_step(step)
        optimizer.zero_grad()
        losses.append(model(batch.to(dtype)).float().square().mean())
        losses[-1].backward()
        optimizer.step()
    return [each.detach() for each in (*losses, *model.parameters())]


def have_same_bits(ones, others):
    return all(torch.equal(one, other) for one, other in zip(ones, others, strict=True))


@contextlib.contextmanager
def wrong_kernel(name, spoil=lambda right: right * 1.1):
    """Make an aten operator return `spoil` of its right result on the CPU."""
    if not hasattr(torch.library, "get_kernel"):
        pytest.skip("needs torch 2.9")
    right, library = torch.library.get_kernel(f"aten::{name}", "CPU"), torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(name, lambda keys, *a, **k: spoil(right.call_boxed(keys, *a, **k)), "CPU", with_keyset=True)
    try:
        yield
    finally:
        library._destroy()
