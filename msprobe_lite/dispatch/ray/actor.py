"""Runs on the nodes of a Ray cluster: the actor that checks calls, and the test that a node has the server's code."""

import os
from collections.abc import Callable, Mapping

from msprobe_lite.dispatch.worker import CheckerFactory, WorkerReply, raise_oom_score
from msprobe_lite.records.codec.escaping import to_msgpack


class MsprobeWorker:
    """Checks calls as a Ray actor. Each method returns an encoded `WorkerReply`. Ray's tools show this class's name."""

    def start(self, make_checker: CheckerFactory, on_gpu: bool) -> bytes:
        """Load the checker for the actor's device."""
        raise_oom_score()
        try:
            self._check = make_checker(f"cuda:{_own_gpu()}" if on_gpu else "cpu")
        except Exception as error:
            return to_msgpack(WorkerReply.exiting(error))
        return to_msgpack(WorkerReply())

    def check(self, body: bytes) -> bytes:
        """Check the body of one job."""
        try:
            return to_msgpack(WorkerReply(self._check(bytearray(body))))
        except Exception as error:
            return to_msgpack(WorkerReply.exiting(error))


def _own_gpu() -> int:
    """Return torch's index of the actor's GPU. Ray hides the others, unless the cluster has turned that off."""
    import ray

    own, visible = str(ray.get_gpu_ids()[0]), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",").index(own) if visible else int(own)


def make_node_check() -> Callable[[str, Mapping[str, str]], str]:
    """Return a function that says how its node differs from the server, or returns "" if it does not.

    Its arguments are the server's version and the `source_digest` of each bench module. Ray sends an inner function
    as code, so this one runs even on a node without msprobe_lite.
    """

    def check_node(version: str, digests: Mapping[str, str]) -> str:
        try:
            from msprobe_lite._version import __version__

            if __version__ != version:
                return f"it has msprobe_lite {__version__} and the server {version}; install the same on every node"
            from msprobe_lite.dispatch.ray.source_digest import source_digest
        except ImportError as error:
            return f"it cannot import msprobe_lite ({error}); install it on every node"
        for module, digest in digests.items():
            if (found := source_digest(module)) != digest:
                difference = "differs from the server's" if found else "is missing"
                return f"its bench module {module} {difference}; put the same on every node"
        return ""

    return check_node
