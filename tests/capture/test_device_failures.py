"""A failure of the device always reaches the user."""

import pytest
import torch

from msprobe_lite.capture import devices


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("UCE ERROR, ERR00100 PTA call acl api failed", True),
        ("HBM MULTI BIT ECC ERROR, ", True),
        ("NPU function error: FORCE STOP, error code is 107022", True),
        ("SUSPECT MEM ERROR", True),
        ("SUSPECT REMOTE ERROR", True),
        ("HCCS LINK ERROR", True),
        ("HCCL OP RETRY FAILED", True),
        ("ACL stream synchronize failed, error code:507035", True),
        ("NPU out of memory. Tried to allocate 2 GiB", False),
        ("call aclnnIndex failed", False),
    ],
)
def test_a_device_failure_is_distinguished_from_a_refused_call(text, expected):
    assert devices.is_earlier_failure(RuntimeError(text)) is expected


def test_a_query_does_not_swallow_a_device_failure(monkeypatch):
    def fail(device):
        raise RuntimeError("a kernel failed asynchronously")

    monkeypatch.setattr(torch.cuda, "current_stream", fail)
    with pytest.raises(RuntimeError, match="asynchronously"):
        devices.synchronize_stream(torch.device("cuda"))
