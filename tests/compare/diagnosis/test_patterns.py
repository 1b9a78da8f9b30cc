"""The message of an error says where the wrong elements are."""

import torch
from helpers.calls import call_of, tampered
from helpers.verdicts import add_at, assert_verdict

from msprobe_lite.records.result import Status


def test_the_message_names_a_region():
    call = call_of(torch.exp, torch.rand(5, 512))
    assert_verdict(tampered(call, add_at((..., slice(-128, None)), 1)), Status.ERROR, "only in the last 128 columns")
