"""Helps the tests on the simulated NPU. Importing it installs that device for the rest of the process."""

import torch

import msprobe_lite
from msprobe_lite.testing import simulate_npu

DEVICE = simulate_npu()
npu = torch.ops.npu


def attached(server, model=None, **options):
    return msprobe_lite.attach(model, **server.options, **{"sample": "all"} | options)


def findings(session):
    """Return the first message of each operator that did not pass."""
    summary = session.summary
    assert summary.checked and not (summary.dropped or summary.unanswered or summary.tally.capture_faults)
    return {(finding.status, finding.operator): finding.message for finding in summary.findings}


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(dtype).to(DEVICE).requires_grad_(grad)


def same_bits(ones, others):
    pairs = zip(ones, others, strict=True)
    return all(torch.equal(*(t.detach().cpu().flatten().view(torch.uint8) for t in pair)) for pair in pairs)
