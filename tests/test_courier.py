"""The queue of work that waits for the device's copies."""

import itertools
import sys
import threading

import pytest
import torch

from msprobe_lite.capture import courier as courier_module
from msprobe_lite.capture import devices
from msprobe_lite.capture.courier import Courier

FAILURE = RuntimeError("a kernel failed asynchronously")


class Alarm(RuntimeError):
    pass


def raise_again(error):
    raise error


def test_finish_returns_at_its_timeout_and_counts_what_is_left():
    courier, release, ran = Courier(raise_again), threading.Event(), []
    courier.when_copied((), release.wait, 10)
    courier.when_copied((), lambda: ran.append(1), 10)
    courier.poll()
    try:
        assert (courier.finish(0.05), courier.backlog) == (2, 0)
    finally:
        release.set()
    courier.when_copied((), lambda: ran.append(2), 10)
    assert (courier.finish(), ran) == (0, [2])


def test_an_exception_at_any_line_loses_no_errand_and_repeats_no_call():
    for position in itertools.count():
        courier, ran, lines = Courier(raise_again), [], itertools.count()
        for number, nbytes in enumerate((5, 0, 7)):
            courier.when_copied((), lambda number=number, ran=ran: ran.append(number), nbytes)

        def interrupt(frame, event, argument, position=position, lines=lines):
            if event == "line" and next(lines) == position:
                raise KeyboardInterrupt
            return interrupt if frame.f_code.co_filename == courier_module.__file__ else None

        earlier = sys.gettrace()
        sys.settrace(interrupt)
        try:
            courier.poll()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(earlier)
            assert (courier.finish(), courier.backlog) == (0, 0)
        assert [number for number in ran if number != 1] == [0, 2] and 1 in ran
    assert position > 20


def test_a_quick_errand_that_the_users_exception_interrupts_runs_again():
    courier, outcomes, ran = Courier(raise_again), [Alarm(), None], []

    def errand():
        if error := outcomes.pop(0):
            raise error
        ran.append(1)

    courier.when_copied((), errand)
    with pytest.raises(Alarm):
        courier.poll()
    assert (courier.finish(), ran) == (0, [1])


def test_a_device_failure_met_on_our_thread_reaches_the_training_thread():
    courier, ran = Courier(raise_again), []
    courier.when_copied((), lambda: raise_again(FAILURE), 1)
    courier.when_copied((), lambda: ran.append(1), 1)
    with pytest.raises(RuntimeError, match="asynchronously"):
        courier.finish()
    assert ran == [1]


def test_its_thread_widens_its_affinity(monkeypatch):
    threads, courier = [], Courier(raise_again)
    monkeypatch.setattr(courier_module, "widen_affinity", lambda: threads.append(threading.current_thread().name))
    courier.when_copied((), lambda: None, 1)
    courier.finish()
    assert threads == ["msprobe-courier"]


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
def test_failures_of_the_device_are_told_from_refusals_of_our_own_calls(text, expected):
    assert devices.is_earlier_failure(RuntimeError(text)) is expected


def test_a_question_to_the_device_does_not_swallow_its_failure(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: raise_again(FAILURE))
    with pytest.raises(RuntimeError, match="asynchronously"):
        devices.wait_for(torch.device("cuda"))
