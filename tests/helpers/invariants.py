"""Runs a small program with and without the checker, and returns the invariants that it breaks."""

import random

import torch

from helpers.calls import capturing
from helpers.models import have_same_bits
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.result import Status

# With only the invariants included, no operator is copied, which keeps these tests quick.
ONLY_INVARIANTS = ("Invariant.*",)


def findings_of(program, *args, **options):
    """Return the errors of `program(*args)`. It returns tensors, which the checker must not have changed."""

    def run():
        torch.manual_seed(0)
        random.seed(0)
        return program(*args)

    expected = run()
    with capturing(**{"sample_all": False, "include": ONLY_INVARIANTS, **options}) as calls:
        got = run()
    assert have_same_bits(got, expected)
    assert not calls.tally.capture_faults
    verdicts = (call.verdict for call in calls if CallKind.of(call.op) is CallKind.INVARIANT)
    return [verdict for verdict in verdicts if verdict.status is Status.ERROR]


def assert_first_names(findings, invariant, *words):
    assert findings, "nothing was found"
    assert findings[0].op == invariant.op, findings[0].message
    assert all(word in findings[0].message for word in words), findings[0].message


def fit(model, steps=3, shape=(8, 16), device="cpu", after_forward=lambda step: None, forward=None):
    """Train on random rows, and return the weights."""
    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, foreach=False)  # on a GPU, overlapping updates would race
    for step in range(steps):
        batch = torch.randn(shape, device=device, requires_grad=True)
        loss = (forward or model)(batch).float().square().mean()
        after_forward(step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return [weight.detach() for weight in model.parameters()]


def named(**modules):
    model = torch.nn.Sequential()
    for name, module in modules.items():
        model.add_module(name, module)
    return model


def raw_write(tensor, values):
    """Write as a custom kernel does, without the version counter."""
    tensor.data.copy_(values)
