"""Joins a Ray cluster, and chooses the places in it where actors judge."""

import atexit
import logging
import os
import re
import socket
import threading
from collections.abc import Iterable, Mapping
from concurrent import futures
from typing import Any, NamedTuple

from msprobe_lite.dispatch.pool import WorkerError
from msprobe_lite.dispatch.worker import in_one_line

_DIAL_SECONDS = 5.0
# Ray itself would try for minutes.
JOIN_SECONDS = 15.0
_MOST_CPUS_AN_ACTOR = 8


class Place(NamedTuple):
    """Room for one actor."""

    node: str
    host: str
    # Which of its node's GPUs this stands for; Ray chooses the real one. None for the CPUs.
    gpu: int | None
    cpus: float = 0

    @property
    def node_name(self) -> str:
        return f"Ray node {self.host} ({self.node[:8]})"

    def __str__(self) -> str:
        return f"the actor for {'the CPUs' if self.gpu is None else 'a GPU'} of {self.node_name}"


class Layout:
    """Once a cluster has had a GPU, calls wait for one: a verdict must not depend on which nodes were up."""

    def __init__(self, cpu_only: bool) -> None:
        self._cpu_only, self._on_gpus = cpu_only, False

    def places_in(self, nodes: Iterable[Mapping[str, Any]]) -> list[Place]:
        """`nodes` are the live ones, as `ray.nodes()` describes them."""
        gpus, cpus = list[Place](), list[Place]()
        for node in nodes:
            where, has = (node["NodeID"], node["NodeManagerHostname"]), node["Resources"]
            gpus += [Place(*where, gpu) for gpu in range(int(has.get("GPU", 0)))]
            cpus += [Place(*where, None, min(has["CPU"], _MOST_CPUS_AN_ACTOR))] if has.get("CPU") else []
        self._on_gpus |= bool(gpus) and not self._cpu_only
        return gpus if self._on_gpus else cpus


def join_cluster(address: str) -> None:
    """Makes this process a driver. Ray ends a driver's actors with it, however it ends."""
    if address != "auto":
        _dial(address)
    # We say ourselves what has gone wrong, once.
    os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")
    try:
        import ray
    except ImportError as error:
        raise WorkerError(f"--ray needs Ray ({in_one_line(error)}); pip install ray") from None

    joined: futures.Future[None] = futures.Future()

    def join() -> None:
        try:
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, ignore_reinit_error=True)
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    # Off the main thread, Ray also leaves our signal handlers alone.
    threading.Thread(target=join, daemon=True).start()
    if not futures.wait([joined], JOIN_SECONDS).done:
        atexit.unregister(ray.shutdown)  # it would wait for that thread
        raise WorkerError(
            f"cannot join a Ray cluster at {address} in {JOIN_SECONDS:.0f} s; "
            "check that this is the port of its head, and that `ray start` has made this host one of its nodes"
        )
    if failure := joined.exception():
        raise WorkerError(f"cannot join the Ray cluster at {address}: {' '.join(str(failure).split())}")


def _dial(address: str) -> None:
    match = re.fullmatch(r"(?:\[([^]]+)\]|([\w.-]+)):(\d{1,5})", address)
    if not match or int(match[3]) > 65535:
        raise WorkerError(
            f"--ray is {address!r}; give HOST:PORT of the cluster's head, as `ray start` prints it, or auto"
        )
    try:
        socket.create_connection((match[1] or match[2], int(match[3])), _DIAL_SECONDS).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise WorkerError(f"no Ray cluster answers at {address} ({cause}); check --ray") from None
