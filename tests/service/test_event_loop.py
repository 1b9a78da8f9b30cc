"""Tests the order of the loop's work, and that it survives exceptions."""

import threading

import pytest

from msprobe_lite.service.event_loop import EventLoop, LoopHooks


def do_nothing():
    return False


def fail():
    raise ValueError("a bug")


def started_loop(**hooks):
    loop = EventLoop()
    loop.start(LoopHooks(**dict.fromkeys(LoopHooks._fields, do_nothing) | hooks))
    return loop


def test_tasks_run_in_order_on_one_other_thread_with_a_hook_after_each():
    log = []
    loop = started_loop(after_task=lambda: log.append("hook"))
    threads = {loop.call(threading.get_ident) for _ in range(2)}
    for name in ("first", "second"):
        loop.submit(lambda name=name: log.append(name))
    loop.stop()
    assert len(threads) == 1 and threading.get_ident() not in threads
    assert log.index("first") < log.index("second")
    assert [log[log.index(name) + 1] for name in ("first", "second")] == ["hook", "hook"]


def test_an_exception_goes_to_the_caller_or_the_log_and_the_loop_goes_on(caplog):
    loop = started_loop(before_wait=fail)
    with pytest.raises(ValueError, match="a bug"):
        loop.call(fail)
    loop.submit(lambda: 1 / 0)
    assert loop.call(lambda: "alive") == "alive"
    loop.stop()
    assert {record.exc_info[0] for record in caplog.records} == {ValueError, ZeroDivisionError}


def test_a_tick_that_asks_for_another_or_fails_is_repeated_without_a_task():
    finished = threading.Event()
    ticks = iter([lambda: True, fail, finished.set])
    loop = started_loop(tick=lambda: next(ticks, do_nothing)())
    loop.wake()
    assert finished.wait(60)
    loop.stop()
