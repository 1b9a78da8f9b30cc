"""Which calls share a signature, and which signatures share a bucket."""

import pytest
import torch
from helpers.calls import capturing

pytestmark = pytest.mark.all_torch_versions


def test_changing_lengths_share_buckets():
    x = torch.ones(3000)
    with capturing(sample_all=False) as calls:
        for length in range(1024, 2048):
            x[:length].exp()
    assert calls.tally.coverage[:2] == (8, 8)


def test_the_last_two_axes_are_two_signatures():
    x = torch.ones(3, 3)
    with capturing(sample_all=False) as calls:
        x.softmax(-1), x.softmax(-2)
    assert calls.tally.coverage[:2] == (2, 2)
