"""The dtype helpers are safe on every supported release of torch."""

import gc
import sys

import pytest
import torch
from helpers.calls import call_of
from helpers.verdicts import assert_verdict

from msprobe_lite.records.result import Status

pytestmark = pytest.mark.all_torch_versions


def test_checking_a_complex_call_loses_no_reference_to_a_dtype():
    call = call_of(torch.exp, torch.randn(4, dtype=torch.complex64))

    def references_after_check():
        assert_verdict(call, Status.PASS)
        gc.collect()
        return [sys.getrefcount(dtype) for dtype in (torch.float32, torch.complex128)]

    first, second = references_after_check(), references_after_check()
    assert all(after >= before for before, after in zip(first, second, strict=True))
