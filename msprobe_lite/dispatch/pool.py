"""Offers one interface to the workers, whether they are local processes or Ray actors."""

from collections.abc import Sequence
from typing import Protocol

from msprobe_lite.dispatch.local import LocalBackend
from msprobe_lite.dispatch.queues import Job, JobQueues
from msprobe_lite.dispatch.worker import CheckerFactory

# As the only device, `ray:ADDRESS` stands for a cluster's GPUs, and `ray-cpu:ADDRESS` for its CPUs.
RAY, RAY_CPU = "ray", "ray-cpu"
# Up to this size of body, launching the kernels of a check takes about as long as a CPU core needs for all of it.
SMALL_CALL_BYTES = 1 << 20


class Backend(Protocol):
    """Starts workers, connects them to the `JobQueues`, and replaces lost ones until the queues are closed."""

    def start(self) -> None:
        """Begin to start the workers."""

    def wait_until_ready(self) -> None:
        """Return when the first workers can take jobs. Raise `WorkerError` if they cannot start."""

    def join(self) -> None:
        """Wait until every worker has ended, after the queues were closed."""


class WorkerPool:
    """Checks jobs in other processes, so that a call that crashes or hangs cannot harm the server.

    If there are CPU workers and others, the CPU workers check the small calls and the others the rest. So the kind of
    device that checks a call never depends on the load.

    Args:
        devices: One device name for each worker, or a single `ray:ADDRESS` or `ray-cpu:ADDRESS`.
        make_checker: Runs once in each worker, and returns the function that checks a body.
        bench_modules: The names or files of the modules that the checker loads. Every Ray node must have the same.

    Raises:
        WorkerError: A worker cannot start.

    Example:
        pool = WorkerPool(["cuda:0", "cuda:1"], functools.partial(make_checker, Policy()))
        pool.submit([Job(entry, on_done=print)])
    """

    def __init__(self, devices: Sequence[str], make_checker: CheckerFactory, bench_modules: Sequence[str] = ()) -> None:
        cpus, others = [name for name in devices if name == "cpu"], [name for name in devices if name != "cpu"]
        groups = {JobQueues(): group for group in (cpus, others) if group}
        # The first gets the small calls and the last the large ones. They may be the same.
        self._queues = list(groups)
        self._backends = [_make_backend(*each, make_checker, bench_modules) for each in groups.items()]
        try:
            for backend in self._backends:
                backend.start()
            for backend in self._backends:
                backend.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def submit(self, jobs: Sequence[Job]) -> None:
        """Add jobs, without blocking. While every worker's queue is full, they wait here in order."""
        self._queues[0].submit(job for job in jobs if job.entry.size <= SMALL_CALL_BYTES)
        self._queues[-1].submit(job for job in jobs if job.entry.size > SMALL_CALL_BYTES)

    def depths(self) -> list[int]:
        """Return the number of jobs that each running worker has."""
        return [depth for queues in self._queues for depth in queues.depths()]

    def close(self) -> None:
        """End the workers. Jobs that are not done by now never will be."""
        for queues in self._queues:
            queues.close()
        for backend in self._backends:
            backend.join()


def _make_backend(
    queues: JobQueues, devices: Sequence[str], make_checker: CheckerFactory, bench_modules: Sequence[str]
) -> Backend:
    scheme, _, address = devices[0].partition(":")
    if scheme not in (RAY, RAY_CPU):
        return LocalBackend(queues, devices, make_checker)
    from msprobe_lite.dispatch.ray.cluster import join_cluster

    join_cluster(address)  # before the next import, because it gives a clear error if Ray is not installed
    from msprobe_lite.dispatch.ray.backend import RayBackend

    return RayBackend(queues, scheme == RAY_CPU, make_checker, bench_modules)
