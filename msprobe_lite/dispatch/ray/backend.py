"""Keeps an actor running in each slot of a Ray cluster, while nodes join and leave."""

import itertools
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future, as_completed
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from msprobe_lite._version import __version__
from msprobe_lite.dispatch.queues import RESTART_DELAYS, START_SECONDS, JobQueues, WorkerError
from msprobe_lite.dispatch.ray.actor import make_node_check
from msprobe_lite.dispatch.ray.client import ActorClient, ByteSemaphore, node_affinity, wait_for_object
from msprobe_lite.dispatch.ray.cluster import ActorSlot, Placement
from msprobe_lite.dispatch.ray.source_digest import source_digest
from msprobe_lite.dispatch.worker import CheckerFactory, describe_error

log = logging.getLogger(__name__)

_NODE_POLL_SECONDS = 1.0
# The delay after `RESTART_DELAYS`. A slot is never given up, since someone may still repair its node.
_MAX_RESTART_DELAY = 60.0


@dataclass
class _SlotState:
    slot: ActorSlot
    # For `JobQueues.serve`.
    index: int
    # Done once the server's start need not wait for this slot any longer.
    startup: Future[None] = field(default_factory=Future)
    removed: threading.Event = field(default_factory=threading.Event)
    actor: ActorClient | None = None

    def finish_startup(self) -> None:
        if not self.startup.done():
            self.startup.set_result(None)

    def remove(self) -> None:
        self.removed.set()
        if actor := self.actor:
            actor.interrupt()


class RayBackend:
    """Supervises each slot's actor from its own thread. The process must have called `join_cluster`."""

    def __init__(
        self, queues: JobQueues, cpu_only: bool, make_checker: CheckerFactory, bench_modules: Sequence[str]
    ) -> None:
        self._queues, self._placement, self._make_checker = queues, Placement(cpu_only), make_checker
        self._digests = {module: source_digest(module) for module in bench_modules}
        self._node_check: Any = ray.remote(make_node_check())
        self._in_flight, self._indices = ByteSemaphore(), itertools.count()
        self._slots: dict[ActorSlot, _SlotState] = {}
        self._supervisors: list[threading.Thread] = []
        self._node_poller = threading.Thread(target=self._poll_nodes, daemon=True)
        self._is_starting = True

    def start(self) -> None:
        """Begin to start an actor in every present slot. Raise `WorkerError` if a bench module is missing."""
        for module, digest in self._digests.items():
            if not digest:
                raise WorkerError(f"cannot find the bench module {module}; check --bench-module")
        self._update_slots()

    def wait_until_ready(self) -> None:
        """Wait for those actors, and then follow the nodes. Raise `WorkerError` if an actor cannot start."""
        startups = [state.startup for state in self._slots.values()]
        self._node_poller.start()
        for startup in as_completed(startups):
            startup.result()
        self._is_starting = False

    def join(self) -> None:
        """Wait until every actor has been killed, after the queues were closed."""
        if self._node_poller.is_alive():
            self._node_poller.join()
        for state in self._slots.values():
            state.remove()
        for thread in self._supervisors:
            thread.join()

    def _poll_nodes(self) -> None:
        has_actors = True
        while not self._queues.closing.wait(_NODE_POLL_SECONDS):
            try:
                self._update_slots()
            except RayError as error:
                log.warning("the Ray cluster does not list its nodes: %s", describe_error(error))
            if not self._is_starting and has_actors != bool(self._queues.depths()):
                has_actors = not has_actors
                log.warning("a Ray actor is running" if has_actors else "no Ray actor is alive; calls wait for one")

    def _update_slots(self) -> None:
        """Remove the slots of nodes that have left, and start a supervisor for each new slot."""
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]
        slots = self._placement.slots_in(nodes.values())
        gone = self._slots.keys() - slots
        for name in {slot.node_name for slot in gone if slot.node not in nodes}:
            log.warning("%s is gone; its calls go to the other actors", name)
        for slot in gone:
            self._slots.pop(slot).remove()
        self._supervisors = [thread for thread in self._supervisors if thread.is_alive()]
        for slot in slots:
            if slot not in self._slots:
                state = self._slots[slot] = _SlotState(slot, next(self._indices))
                self._supervisors.append(threading.Thread(target=self._supervise, args=(state,), daemon=True))
                self._supervisors[-1].start()

    def _supervise(self, state: _SlotState) -> None:
        """Run one actor after another in a slot, until the slot is removed."""
        failures, last_logged = 0, ""
        while not state.removed.wait(_restart_delay(failures)):
            try:
                self._run_actor(state)
                failures, last_logged = 0, ""
            except Exception as error:
                failures, message = failures + 1, f"{state.slot} cannot start: {describe_error(error)}"
                if not self._is_node_alive(state):
                    continue
                if self._is_starting and not state.startup.done():
                    state.startup.set_exception(WorkerError(message))
                elif message != last_logged:
                    log.warning("%s", last_logged := message)
            if self._is_cancelled(state):
                break
        state.finish_startup()

    def _run_actor(self, state: _SlotState) -> None:
        """Start an actor, give it jobs until it is lost, and requeue those that it had."""

        def on_waiting() -> None:
            log.warning("%s waits, because other work holds its resources", state.slot)
            state.finish_startup()

        difference = self._check_node(state)
        if difference is None or difference:
            raise WorkerError(difference or "its node runs nothing")
        actor = state.actor = ActorClient(state.slot, self._in_flight, lambda: self._is_cancelled(state))
        try:
            actor.start(self._make_checker, on_waiting)
            exit_reason = self._queues.serve(state.index, actor, state.finish_startup)
            was_busy = actor.is_busy
        finally:
            actor.kill()
        running = [actor.jobs.popleft()] if was_busy else []
        self._queues.requeue(list(actor.jobs))
        # If the whole node was lost, the running job was not the cause and does not use up an attempt.
        if is_node_alive := self._is_node_alive(state):
            log.warning("%s is lost (%s); starting another", state.slot, exit_reason)
        self._queues.requeue(running, exit_reason if is_node_alive else "")

    def _is_node_alive(self, state: _SlotState) -> bool:
        """Find out by running a task there, because Ray is slow to declare a node dead."""
        return not self._is_cancelled(state) and self._check_node(state) is not None

    def _check_node(self, state: _SlotState) -> str | None:
        """Return how the slot's node differs from the server, "" if it does not, or None if it does not answer."""
        task = self._node_check.options(num_cpus=0, scheduling_strategy=node_affinity(state.slot))
        reference = task.remote(__version__, self._digests)
        try:
            has_answered = wait_for_object(reference, START_SECONDS, lambda: self._is_cancelled(state))
            return ray.get(reference) if has_answered else None
        except RayTaskError as error:
            return describe_error(error.cause)
        except RayError:
            return None

    def _is_cancelled(self, state: _SlotState) -> bool:
        return state.removed.is_set() or self._queues.closing.is_set()


def _restart_delay(failures: int) -> float:
    return RESTART_DELAYS[failures] if failures < len(RESTART_DELAYS) else _MAX_RESTART_DELAY
