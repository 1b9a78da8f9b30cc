"""Tells any number of listeners what happens in a server."""

import logging
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from msprobe_lite.records.result import Result
from msprobe_lite.records.summary import Summary

log = logging.getLogger(__name__)

Event = TypeVar("Event")


class Verdict(NamedTuple):
    """A call has been checked or skipped. Verdicts come in the order in which the workers finish them."""

    # None if the run has no name.
    run_name: str | None
    result: Result


class Progress(NamedTuple):
    """The load of the server. It is sent four times a second while any run is open."""

    connected_clients: int
    queued_calls: int


class Backpressure(NamedTuple):
    """The clients that must not be read from now on. The default value means that nobody is paused."""

    everyone: bool = False
    # Each is the `group` of its clients' receivers.
    runs: frozenset[object] = frozenset()
    # Why the output folder cannot be written. It is empty if the spool is only full.
    disk_problem: str = ""


class RunEnded(NamedTuple):
    """A run is over, and its verdicts are stored. A run ends again if a late client adds to it."""

    name: str | None
    hosts: tuple[str, ...]
    summary: Summary


class ServerListener:
    """Ignores every event. Subclass it, and override the methods for the events that you need.

    The methods run on the event loop's thread, so they must return quickly.
    """

    def on_verdict(self, verdict: Verdict) -> None:
        """Handle the result of one call. It is in the store a fraction of a second later."""

    def on_progress(self, progress: Progress) -> None:
        """Handle the regular update."""

    def on_pause(self, backpressure: Backpressure) -> None:
        """Handle a change in who is paused, which includes the end of a pause."""

    def on_run_ended(self, run: RunEnded) -> None:
        """Handle the final summary of a run."""

    def on_failure(self, reason: str) -> None:
        """Handle the server giving up, because its output folder has stayed unwritable. It comes at most once."""


class ServerEvents:
    """Passes each event to every listener, in the order in which they subscribed.

    An exception from a listener reaches neither the server nor the other listeners. The first one from each of its
    methods is logged, and the listener stays subscribed.

    Example:
        class PrintErrors(ServerListener):
            def on_verdict(self, verdict):
                if verdict.result.status is Status.ERROR:
                    print(verdict.run_name, verdict.result.op, verdict.result.message)

        core.events.subscribe(PrintErrors())
    """

    def __init__(self) -> None:
        self._listeners: list[ServerListener] = []
        self._failed_methods: list[Callable[..., None]] = []

    def subscribe(self, listener: ServerListener) -> None:
        """Send all later events to a listener. Any thread may call it, at any time."""
        self._listeners.append(listener)

    def verdict(self, verdict: Verdict) -> None:
        """Call `on_verdict` of every listener."""
        for listener in self._listeners:
            self._deliver(listener.on_verdict, verdict)

    def progress(self, progress: Progress) -> None:
        """Call `on_progress` of every listener."""
        for listener in self._listeners:
            self._deliver(listener.on_progress, progress)

    def pause(self, backpressure: Backpressure) -> None:
        """Call `on_pause` of every listener."""
        for listener in self._listeners:
            self._deliver(listener.on_pause, backpressure)

    def run_ended(self, run: RunEnded) -> None:
        """Call `on_run_ended` of every listener."""
        for listener in self._listeners:
            self._deliver(listener.on_run_ended, run)

    def failure(self, reason: str) -> None:
        """Call `on_failure` of every listener."""
        for listener in self._listeners:
            self._deliver(listener.on_failure, reason)

    def _deliver(self, method: Callable[[Event], None], event: Event) -> None:
        try:
            method(event)
        except Exception:
            if method not in self._failed_methods:
                self._failed_methods.append(method)
                log.exception("the listener %s has failed; the server goes on", method.__qualname__)
