"""Tests who is paused and when the server gives up, with a fake spool, scheduler and clock."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from msprobe_lite.service.backpressure import GIVE_UP_SECONDS, BackpressureMonitor
from msprobe_lite.service.events import Backpressure, ServerEvents, ServerListener


class FakeServer(ServerListener):
    def __init__(self, waits_for_room=True):
        self.spool = SimpleNamespace(is_full=False, is_overfull=False, disk_error=None)
        self.scheduler = SimpleNamespace(queued=5, runs_over_share=lambda: frozenset(["busy"]))
        self.now, self.pauses, self.failures = 0.0, [], []
        self.on_pause, self.on_failure = self.pauses.append, self.failures.append
        events = ServerEvents()
        events.subscribe(self)
        self._monitor = BackpressureMonitor(
            Path("out"), self.spool, self.scheduler, events, waits_for_room=waits_for_room, clock=lambda: self.now
        )

    def update(self, after_seconds=0.0, error_number=None):
        self.now += after_seconds
        self._monitor.update(OSError(error_number, os.strerror(error_number)) if error_number else None)


def test_a_full_spool_pauses_the_large_runs_and_an_overfull_one_everyone():
    server = FakeServer()
    for is_full, is_overfull in [(False, False), (True, False), (True, False), (True, True), (False, False)]:
        server.spool.is_full, server.spool.is_overfull = is_full, is_overfull
        server.update()
    busy = frozenset(["busy"])
    assert server.pauses == [Backpressure(False, busy), Backpressure(True, busy), Backpressure()]


def test_an_overfull_spool_with_nothing_queued_does_not_pause_everyone():
    server = FakeServer()
    server.spool.is_full = server.spool.is_overfull = True
    server.scheduler.queued = 0
    server.update()
    assert [pause.everyone for pause in server.pauses] == [False]


@pytest.mark.parametrize(
    ("error_number", "waits_for_room", "gives_up"),
    [(errno.ENOSPC, True, False), (errno.ENOSPC, False, True), (errno.EROFS, True, True)],
)
def test_a_lasting_write_error_ends_the_server_unless_it_can_wait_for_room(error_number, waits_for_room, gives_up):
    server = FakeServer(waits_for_room)
    for seconds in (0, GIVE_UP_SECONDS - 1):
        server.update(seconds, error_number)
    assert not server.failures
    for _ in range(2):
        server.update(2, error_number)
    assert len(server.failures) == gives_up
    (pause,) = server.pauses
    assert pause.everyone and pause.disk_problem.startswith("cannot write to out: ")


def test_a_successful_write_resumes_the_clients_and_resets_the_time():
    server = FakeServer()
    for error_number in (errno.EROFS, None, errno.EROFS, errno.EROFS):
        server.update(GIVE_UP_SECONDS - 1, error_number)
    assert ([pause.everyone for pause in server.pauses], server.failures) == ([True, False, True], [])
