"""Tests that events reach all listeners, and that a faulty listener harms nothing."""

import pytest
from helpers.clients import make_result

from msprobe_lite.records.summary import Summary
from msprobe_lite.service.events import Backpressure, Progress, RunEnded, ServerEvents, ServerListener, Verdict

EVENTS = {
    "verdict": Verdict("run", make_result()),
    "progress": Progress(connected_clients=1, queued_calls=2),
    "pause": Backpressure(everyone=True),
    "run_ended": RunEnded("run", ("host",), Summary()),
    "failure": "cannot write",
}


def listener_for(name, handle):
    listener = ServerListener()
    setattr(listener, f"on_{name}", handle)
    return listener


@pytest.mark.parametrize("name", EVENTS)
def test_a_listener_gets_only_the_events_that_it_handles(name):
    events, received = ServerEvents(), []
    events.subscribe(listener_for(name, received.append))
    for other, event in EVENTS.items():
        getattr(events, other)(event)
    assert received == [EVENTS[name]]


@pytest.mark.parametrize("name", EVENTS)
def test_a_listener_that_raises_is_logged_once_and_everyone_keeps_getting_events(name, caplog):
    def broken(event):
        calls.append("broken")
        raise RuntimeError("a bug in a listener")

    events, calls = ServerEvents(), []
    events.subscribe(listener_for(name, broken))
    events.subscribe(listener_for(name, lambda event: calls.append("next")))
    for _ in range(3):
        getattr(events, name)(EVENTS[name])
    assert calls == ["broken", "next"] * 3
    (record,) = caplog.records
    assert "broken has failed" in record.getMessage()
