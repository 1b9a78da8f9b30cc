"""Asserts the verdict on a call, and makes small changes for `tampered`."""

from dataclasses import replace

from helpers.calls import capturing
from msprobe_lite.compare.checking import check
from msprobe_lite.records.metadata import DeviceInfo
from msprobe_lite.records.policy import Policy
from msprobe_lite.testing.injection import _FaultyDevice

# A slice may then take 4 kB, and a call that cannot be sliced 128 kB.
SMALL_STEP = 1 << 21


def assert_verdict(call, status, words="", policy=None):
    """Check the call, assert its status and a part of its message, and return the result."""
    result = check(call, "cpu", policy or Policy())
    assert (result.status, words in result.message) == (status, True), result.message
    return result


def check_sliced(name, corrupt, work):
    """Run `work` with `corrupt` applied to the named operator's result, and check that call in slices."""

    def kernel(op, *args, **kwargs):
        return corrupt(op(*args, **kwargs))

    with _FaultyDevice({name: kernel}), capturing(sample_all=False, step_bytes=SMALL_STEP) as calls:
        work()
    assert calls.one(name).slices and not calls.tally.capture_faults
    return check(calls.one(name))


def add_at(index, amount=1):
    def change(values):
        values[index] += amount

    return change


def set_at(index, value):
    def change(values):
        values[index] = value

    return change


def with_mode(call, mode):
    """Return the call as if an NPU with this numeric mode had made it."""
    return replace(call, device=DeviceInfo("npu", modes={mode: "THE SWITCH"}))


def raise_error(*_arguments, **_keywords):
    raise ZeroDivisionError("on purpose")
