"""What runs on the nodes of a Ray cluster."""

import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from msprobe_lite.dispatch.worker import JudgeFactory, Report, go_first_when_memory_runs_out, in_one_line
from msprobe_lite.records.escaping import to_msgpack


def new_inspection() -> Callable[[str, Mapping[str, str]], str]:
    """Ray ships an inner function as code, so it runs even on a node that has nothing of ours."""

    def inspect_node(version: str, digests: Mapping[str, str]) -> str:
        """How this node differs from the server."""
        try:
            from msprobe_lite._version import __version__

            if __version__ != version:
                return f"it has msprobe_lite {__version__} and the server {version}; install the same on every node"
            from msprobe_lite.dispatch.ray_node import digest_of
        except ImportError as error:
            return f"it cannot import msprobe_lite ({error}); install it on every node"
        for module, digest in digests.items():
            if (found := digest_of(module)) != digest:
                fault = "differs from the server's" if found else "is missing"
                return f"its bench module {module} {fault}; put the same on every node"
        return ""

    return inspect_node


def digest_of(module: str) -> str:
    """Of the source of a module, a package or a `.py` file. Empty if there is none."""
    try:
        sources = [Path(module)] if module.endswith(".py") else _sources_of(module)
        return "".join(hashlib.sha256(source.read_bytes()).hexdigest() for source in sources)
    except (ImportError, OSError, ValueError):
        return ""


def _sources_of(module: str) -> list[Path]:
    if os.getcwd() not in sys.path:  # as the judge will look for it
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(module)
    if spec and spec.submodule_search_locations:
        return [path for folder in spec.submodule_search_locations for path in sorted(Path(folder).rglob("*.py"))]
    return [Path(spec.origin)] if spec and spec.origin else []


class MsprobeJudge:
    """The actor. Each method returns an encoded `Report`."""

    def start(self, new_judge: JudgeFactory, on_gpu: bool) -> bytes:
        go_first_when_memory_runs_out()
        try:
            self._judge = new_judge(f"cuda:{_own_gpu()}" if on_gpu else "cpu")
        except Exception as error:
            return to_msgpack(Report(failure=in_one_line(error)))
        return to_msgpack(Report())

    def judge(self, body: bytes) -> bytes:
        try:
            return to_msgpack(Report(self._judge(bytearray(body))))
        except Exception as error:
            return to_msgpack(Report(failure=in_one_line(error)))


def _own_gpu() -> int:
    """Ray shows an actor its own GPU alone, unless the cluster has told it not to."""
    import ray

    own, visible = str(ray.get_gpu_ids()[0]), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",").index(own) if visible else int(own)
