"""Tests the noise that large inputs get in tiles."""

import pytest
import torch
from helpers.calls import call_of

from msprobe_lite.compare.replay.operator import CPU, Replay
from msprobe_lite.compare.tolerance import sensitivity


def measured(call):
    return sensitivity.Sensitivities(Replay(call, CPU), ["output 0"]).to_all.of("output 0", 64)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(sensitivity, "_MAX_UNTILED", 100)
    monkeypatch.setattr(sensitivity, "_TILE", 37)


def test_the_noise_on_the_terms_of_a_sum_is_not_correlated():
    # One tile of noise without the signs would give 608.
    assert 75 < measured(call_of(torch.sum, torch.ones(100 * 100 + 5))) < 125


@pytest.mark.parametrize(("last", "expected"), [(3.0, 3.0), (-3e38, 0.0)])
def test_every_element_but_a_mask_value_is_perturbed(last, expected):
    values = torch.full((200,), 3.0)
    values[-1] = last
    assert measured(call_of(torch.add, values, 0)).tolist() == pytest.approx([3.0] * 199 + [expected], rel=0.5)
