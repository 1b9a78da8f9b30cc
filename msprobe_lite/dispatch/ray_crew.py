"""Keeps an actor at each place of a Ray cluster, while its nodes come and go."""

import itertools
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future, as_completed
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError

from msprobe_lite._version import __version__
from msprobe_lite.dispatch.pool import RESTART_DELAYS, START_SECONDS, Queues, WorkerError
from msprobe_lite.dispatch.ray_actor import Actor, Allowance, has_come, on_node_of
from msprobe_lite.dispatch.ray_cluster import Layout, Place
from msprobe_lite.dispatch.ray_node import digest_of, new_inspection
from msprobe_lite.dispatch.worker import JudgeFactory, in_one_line

log = logging.getLogger(__name__)

_CENSUS_SECONDS = 1.0
# A place is never given up, since its node may yet be mended.
_LONGEST_DELAY = 60.0


@dataclass
class _Post:
    place: Place
    number: int
    # Done once the server need not wait for this place any longer.
    settled: Future[None] = field(default_factory=Future)
    over: threading.Event = field(default_factory=threading.Event)
    actor: Actor | None = None

    def settle(self) -> None:
        if not self.settled.done():
            self.settled.set_result(None)

    def end(self) -> None:
        self.over.set()
        if actor := self.actor:
            actor.interrupt()


class RayCrew:
    """For a process that has joined its cluster."""

    def __init__(self, queues: Queues, cpu_only: bool, new_judge: JudgeFactory, modules: Sequence[str]) -> None:
        self._queues, self._layout, self._new_judge = queues, Layout(cpu_only), new_judge
        self._digests = {module: digest_of(module) for module in modules}
        self._inspect: Any = ray.remote(new_inspection())
        self._allowance, self._numbers = Allowance(), itertools.count()
        self._posts: dict[Place, _Post] = {}
        self._threads: list[threading.Thread] = []
        self._census = threading.Thread(target=self._follow_nodes, daemon=True)
        self._is_starting = True

    def start(self) -> None:
        for module, digest in self._digests.items():
            if not digest:
                raise WorkerError(f"cannot find the bench module {module}; check --bench-module")
        self._count_nodes()
        first = [post.settled for post in self._posts.values()]
        self._census.start()
        for settled in as_completed(first):
            settled.result()
        self._is_starting = False

    def join(self) -> None:
        if self._census.is_alive():
            self._census.join()
        for post in self._posts.values():
            post.end()
        for thread in self._threads:
            thread.join()

    def _follow_nodes(self) -> None:
        had_actors = True
        while not self._queues.closing.wait(_CENSUS_SECONDS):
            try:
                self._count_nodes()
            except RayError as error:
                log.warning("the Ray cluster does not list its nodes: %s", in_one_line(error))
            if not self._is_starting and had_actors != bool(self._queues.depths()):
                had_actors = not had_actors
                log.warning("an actor takes calls" if had_actors else "no Ray actor is alive; calls wait for one")

    def _count_nodes(self) -> None:
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]
        places = self._layout.places_in(nodes.values())
        gone = self._posts.keys() - places
        for name in {place.node_name for place in gone if place.node not in nodes}:
            log.warning("%s is gone; its calls go to the other actors", name)
        for place in gone:
            self._posts.pop(place).end()
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for place in places:
            if place not in self._posts:
                self._posts[place] = _Post(place, next(self._numbers))
                self._threads.append(threading.Thread(target=self._supervise, args=(self._posts[place],), daemon=True))
                self._threads[-1].start()

    def _supervise(self, post: _Post) -> None:
        failures, told = 0, ""
        while not post.over.wait(RESTART_DELAYS[failures] if failures < len(RESTART_DELAYS) else _LONGEST_DELAY):
            try:
                self._run_actor(post)
                failures, told = 0, ""
            except Exception as error:
                failures, complaint = failures + 1, f"{post.place} cannot start: {in_one_line(error)}"
                if self._is_over(post) or self._inspection(post) is None:
                    continue
                if self._is_starting and not post.settled.done():
                    post.settled.set_exception(WorkerError(complaint))
                elif complaint != told:
                    log.warning("%s", told := complaint)
            if self._is_over(post):
                break
        post.settle()

    def _run_actor(self, post: _Post) -> None:
        def on_waiting() -> None:
            log.warning("%s waits, since other work holds that place", post.place)
            post.settle()

        if (difference := self._inspection(post)) != "":
            raise WorkerError(difference or "its node runs nothing")
        actor = post.actor = Actor(post.place, self._allowance, lambda: self._is_over(post))
        try:
            actor.start(self._new_judge, on_waiting)
            ending = self._queues.serve(post.number, actor, post.settle)
            was_at_work = actor.is_at_work
        finally:
            actor.bury()
        suspect = [actor.jobs.popleft()] if was_at_work else []
        self._queues.take_back(list(actor.jobs))
        # Ray is slow to tell a lost node from a lost process. A node that still runs a task was not the cause.
        node_works = not self._is_over(post) and self._inspection(post) is not None
        if node_works:
            log.warning("%s is lost (%s); starting another", post.place, ending)
        self._queues.take_back(suspect, ending if node_works else "")

    def _inspection(self, post: _Post) -> str | None:
        """How the node differs from the server, or None if it does not say."""
        task = self._inspect.options(num_cpus=0, scheduling_strategy=on_node_of(post.place))
        reply = task.remote(__version__, self._digests)
        try:
            return ray.get(reply) if has_come(reply, START_SECONDS, lambda: self._is_over(post)) else None
        except ray.exceptions.RayTaskError as error:
            return in_one_line(error.cause)
        except RayError:
            return None

    def _is_over(self, post: _Post) -> bool:
        return post.over.is_set() or self._queues.closing.is_set()
