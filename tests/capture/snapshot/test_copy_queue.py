"""The queue of callbacks that wait for the device's copies."""

import itertools
import sys
import threading

import pytest
import torch

from msprobe_lite.capture.snapshot import copy_queue
from msprobe_lite.capture.snapshot.copy_queue import CopyQueue

FAILURE = RuntimeError("a kernel failed asynchronously")


class Alarm(RuntimeError):
    pass


def raise_again(error):
    raise error


def test_finish_returns_at_its_timeout_and_counts_what_is_left():
    pending, release, ran = CopyQueue(raise_again), threading.Event(), []
    pending.on_complete((), release.wait, 10)
    pending.on_complete((), lambda: ran.append(1), 10)
    pending.poll()
    try:
        assert (pending.finish(0.05), pending.backlog) == (2, 0)
    finally:
        release.set()
    pending.on_complete((), lambda: ran.append(2), 10)
    assert (pending.finish(), ran) == (0, [2])


def test_a_call_that_may_wait_starts_once_the_device_is_behind_or_it_has_waited_long(monkeypatch):
    class Event:
        is_done = True

        def query(self):
            return self.is_done

    events, ran, device = [], [], torch.device("meta")
    monkeypatch.setattr(copy_queue.devices, "has_events", lambda _device: True)
    monkeypatch.setattr(copy_queue.devices, "record_event", lambda _device: events.append(Event()) or events[-1])
    monkeypatch.setattr(CopyQueue, "_start_thread", lambda _self: None)
    monkeypatch.setattr(copy_queue, "_MAX_HELD_SECONDS", 1e9)
    pending = CopyQueue(raise_again)
    pending.on_complete([device], lambda: ran.append("call"), 10, may_wait=True)
    pending.on_complete([device], lambda: ran.append("norms"))
    pending.poll()
    assert (ran, pending.backlog) == (["norms"], 10)
    pending.on_complete([device], lambda: ran.append("later call"), 10, may_wait=True)
    events[-1].is_done = False
    pending.poll()
    assert ran == ["norms", "call"]
    events[-1].is_done = True
    assert (pending.finish(), ran[2:], pending.backlog) == (0, ["later call"], 0)


def test_an_exception_at_any_line_loses_no_callback_and_repeats_no_call():
    for position in itertools.count():
        pending, ran, lines = CopyQueue(raise_again), [], itertools.count()
        for number, nbytes in enumerate((5, 0, 7)):
            pending.on_complete((), lambda number=number, ran=ran: ran.append(number), nbytes)

        def interrupt(frame, event, argument, position=position, lines=lines):
            if event == "line" and next(lines) == position:
                raise KeyboardInterrupt
            return interrupt if frame.f_code.co_filename == copy_queue.__file__ else None

        earlier = sys.gettrace()
        sys.settrace(interrupt)
        try:
            pending.poll()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(earlier)
            assert (pending.finish(), pending.backlog) == (0, 0)
        assert [number for number in ran if number != 1] == [0, 2] and 1 in ran
    assert position > 20


def test_a_quick_callback_runs_again_if_the_users_exception_interrupts_it():
    pending, outcomes, ran = CopyQueue(raise_again), [Alarm(), None], []

    def callback():
        if error := outcomes.pop(0):
            raise error
        ran.append(1)

    pending.on_complete((), callback)
    with pytest.raises(Alarm):
        pending.poll()
    assert (pending.finish(), ran) == (0, [1])


def test_a_device_failure_on_the_background_thread_reaches_the_training_thread():
    pending, ran = CopyQueue(raise_again), []
    pending.on_complete((), lambda: raise_again(FAILURE), 1)
    pending.on_complete((), lambda: ran.append(1), 1)
    with pytest.raises(RuntimeError, match="asynchronously"):
        pending.finish()
    assert ran == [1]


def test_the_background_thread_widens_its_cpu_affinity(monkeypatch):
    threads, pending = [], CopyQueue(raise_again)
    monkeypatch.setattr(copy_queue, "widen_affinity", lambda: threads.append(threading.current_thread().name))
    pending.on_complete((), lambda: None, 1)
    pending.finish()
    assert threads == ["msprobe-copy-queue"]
