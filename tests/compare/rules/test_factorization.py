"""The factors of a matrix must reproduce it, whatever signs the device chooses."""

import pytest
import torch
from helpers.calls import call_of, tampered
from helpers.verdicts import add_at, assert_verdict

from msprobe_lite.records.result import Status


@pytest.mark.parametrize(("factor", "vectors"), [(torch.linalg.eigh, 1), (torch.linalg.eig, 1), (torch.linalg.svd, 0)])
def test_an_eigenvector_may_have_either_sign_but_only_one_direction(factor, vectors):
    call = call_of(factor, torch.randn(2, 6, 6))
    flipped = tampered(call, torch.neg, vectors)
    assert_verdict(tampered(flipped, torch.neg, 2) if factor is torch.linalg.svd else flipped, Status.PASS)
    assert_verdict(tampered(call, add_at((1, 2, 3), 0.01), vectors), Status.ERROR, "is not")
