"""The outputs of a call are its specified results, and the arguments that it writes."""

from dataclasses import replace

import torch
from helpers.calls import capturing, tampered
from helpers.verdicts import add_at, assert_verdict
from torch import nn
from torch.nn import functional

from msprobe_lite.records.result import Status


def test_unspecified_outputs_are_ignored():
    with capturing() as calls:
        functional.logsigmoid(torch.randn(5))
    call = calls.one("log_sigmoid_forward")
    assert_verdict(tampered(call, lambda values: values[:0], 1), Status.PASS)
    assert_verdict(tampered(call, add_at(0, 1), 0), Status.ERROR)


def test_running_statistics_are_checked_although_the_schema_does_not_declare_them():
    with capturing() as calls:
        nn.BatchNorm1d(3)(torch.randn(8, 3))
    call = calls.one("native_batch_norm")
    assert_verdict(tampered(call, add_at(1, 0.01), "running_var"), Status.ERROR, "running_var: 1 of 3")
    assert_verdict(replace(call, mutated={}), Status.ERROR, "still hold their old values")
