"""Joins a Ray cluster, and decides where in it the actors run."""

import atexit
import logging
import os
import re
import socket
import threading
from collections.abc import Iterable, Mapping
from concurrent import futures
from typing import Any, NamedTuple

from msprobe_lite.dispatch.queues import WorkerError
from msprobe_lite.dispatch.worker import describe_error

_CONNECT_SECONDS = 5.0
# Ray itself would try for minutes.
JOIN_SECONDS = 15.0
_MAX_CPUS_PER_ACTOR = 8


class ActorSlot(NamedTuple):
    """The resources for one actor: a GPU of a node, or its CPUs."""

    node: str
    host: str
    # Tells the slots of one node apart; Ray chooses the actual GPU. None for the CPUs.
    gpu: int | None
    cpus: float = 0

    @property
    def node_name(self) -> str:
        """The node, as the log names it."""
        return f"Ray node {self.host} ({self.node[:8]})"

    def __str__(self) -> str:
        return f"the actor for {'the CPUs' if self.gpu is None else 'a GPU'} of {self.node_name}"


class Placement:
    """Chooses one slot for each GPU of a cluster, or else one for each node with CPUs.

    Once the cluster has had a GPU, calls wait for one, because a verdict must not depend on which nodes were up.
    """

    def __init__(self, cpu_only: bool) -> None:
        self._cpu_only, self._uses_gpus = cpu_only, False

    def slots_in(self, nodes: Iterable[Mapping[str, Any]]) -> list[ActorSlot]:
        """Return the slots on the live nodes, which are given as `ray.nodes()` describes them."""
        gpu_slots, cpu_slots = list[ActorSlot](), list[ActorSlot]()
        for node in nodes:
            node_id, host, resources = node["NodeID"], node["NodeManagerHostname"], node["Resources"]
            gpu_slots += [ActorSlot(node_id, host, gpu) for gpu in range(int(resources.get("GPU", 0)))]
            if cpus := resources.get("CPU"):
                cpu_slots.append(ActorSlot(node_id, host, None, min(cpus, _MAX_CPUS_PER_ACTOR)))
        self._uses_gpus |= bool(gpu_slots) and not self._cpu_only
        return gpu_slots if self._uses_gpus else cpu_slots


def join_cluster(address: str) -> None:
    """Make this process a Ray driver, or raise `WorkerError`. Ray ends a driver's actors however the driver ends."""
    if address != "auto":
        _require_reachable(address)
    # We log each error ourselves, once.
    os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")
    try:
        import ray
    except ImportError as error:
        raise WorkerError(f"--ray needs Ray ({describe_error(error)}); pip install ray") from None

    joined: futures.Future[None] = futures.Future()

    def join() -> None:
        try:
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, ignore_reinit_error=True)
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    # On another thread it can be timed out, and Ray leaves our signal handlers alone.
    threading.Thread(target=join, daemon=True).start()
    if not futures.wait([joined], JOIN_SECONDS).done:
        atexit.unregister(ray.shutdown)  # it would wait for that thread
        raise WorkerError(
            f"cannot join a Ray cluster at {address} in {JOIN_SECONDS:.0f} s; "
            "check that this is the port of its head, and that `ray start` has made this host one of its nodes"
        )
    if failure := joined.exception():
        raise WorkerError(f"cannot join the Ray cluster at {address}: {' '.join(str(failure).split())}")


def _require_reachable(address: str) -> None:
    match = re.fullmatch(r"(?:\[([^]]+)\]|([\w.-]+)):(\d{1,5})", address)
    if not match or int(match[3]) > 65535:
        raise WorkerError(
            f"--ray is {address!r}; give HOST:PORT of the cluster's head, as `ray start` prints it, or auto"
        )
    try:
        socket.create_connection((match[1] or match[2], int(match[3])), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise WorkerError(f"no Ray cluster answers at {address} ({cause}); check --ray") from None
