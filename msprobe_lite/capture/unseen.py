"""Reports work that our dispatch mode does not see: other threads, compiled code and graph replays.

Each kind is sent as a SKIP row, so that it has a place in the store and a `[[known_issue]]` can accept it.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from msprobe_lite.capture import compiler
from msprobe_lite.capture.detector import Detector
from msprobe_lite.capture.ledger import Ledger
from msprobe_lite.capture.mode import in_backward
from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.selection import Selection
from msprobe_lite.capture.steps import Steps
from msprobe_lite.records.call import Call
from msprobe_lite.records.gaps import Unseen
from msprobe_lite.records.origin import Device, Origin
from msprobe_lite.records.result import Result, api_name

OWN_THREAD_PREFIX = "msprobe"
_GRAPH_CLASSES = {"cuda": "CUDAGraph", "npu": "NPUGraph"}


class UnseenWork:
    """`would_watch` tells whether a call on that device would be watched, if the attaching thread made it.

    Its second argument says whether the call belongs to a model or to a backward pass.
    """

    def __init__(
        self, selection: Selection, steps: Steps, ledger: Ledger, would_watch: Callable[[torch.device, bool], bool]
    ) -> None:
        self._selection, self._steps, self._ledger, self._would_watch = selection, steps, ledger, would_watch
        self._graphs_before = compiler.graphs_compiled()
        self._wrappers: dict[tuple[object, str], tuple[Any, Any]] = {}
        self._is_stopped = self._has_run_compiled_code = False
        self.kinds: set[Unseen] = set()
        # False where every thread is watched.
        self.reports_threads = True

    def start(self) -> None:
        self._wrap(threading.Thread, "_bootstrap_inner", self._run_thread)
        self.look_for_graph_classes()
        # Code that was compiled earlier is a gap only if it runs, which an older torch cannot tell us.
        eval_frame = sys.modules.get("torch._dynamo.eval_frame")
        if compiler.has_compiled_code() and hasattr(eval_frame, "_callback_from_stance"):
            self._wrap(eval_frame, "_callback_from_stance", self._choose_callback)
        else:
            self._has_run_compiled_code = compiler.has_compiled_code()

    def stop(self) -> None:
        self._is_stopped = True
        for (owner, name), (original, wrapper) in self._wrappers.items():
            if vars(owner).get(name) is wrapper:  # otherwise someone has wrapped ours, which now does nothing
                setattr(owner, name, original)
        self._wrappers.clear()

    @property
    def excluded_names(self) -> tuple[str, ...]:
        return tuple(api_name(kind.op) for kind in self.kinds.copy() if self._selection.excludes(kind.op))

    def report(self, kind: Unseen, description: str) -> None:
        """May be called on any thread. Only the first report of each kind counts."""
        ranks, rank = self._selection.ranks, current_rank()
        if kind in self.kinds or (ranks is not None and rank not in ranks):
            return
        self.kinds.add(kind)
        if not self._selection.excludes(kind.op):
            origin = Origin(rank, self._steps.number)
            self._ledger.send(Call(kind.op, origin, Device(), verdict=Result.skipped(kind.op, origin, description)))

    def report_thread(self, what: str, device: torch.device, is_model: bool = False) -> bool:
        """Reports that the calling thread ran `what`. Returns whether its further calls are of no interest."""
        if self._is_stopped or not self.reports_threads:
            return True
        if counts := self._would_watch(device, is_model or in_backward()):
            self.report(Unseen.THREAD, f"thread {threading.current_thread().name!r} is not watched, and it ran {what}")
        return counts

    def look_for_compiled_code(self) -> None:
        if self._has_run_compiled_code or compiler.graphs_compiled() > self._graphs_before:
            self.report(Unseen.COMPILED_CODE, "code from torch.compile ran, and its kernels are not checked")

    def look_for_graph_classes(self) -> None:
        """A graph may have been captured while nothing was watched, so its replay is what is noticed."""
        for backend, name in () if self._is_stopped else _GRAPH_CLASSES.items():
            if hasattr(graph := getattr(vars(torch).get(backend), name, None), "replay"):
                self._wrap(graph, "replay", self._replay)

    def _wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        if (owner, name) in self._wrappers:
            return
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if self._is_stopped else around(original, *args, **kwargs)

        self._wrappers[owner, name] = original, wrapper
        setattr(owner, name, wrapper)

    def _choose_callback(self, choose: Callable[[Any], Any], callback: Any) -> Any:
        """Dynamo calls this at the start of every compiled function, and with None where it is switched off."""
        chosen = choose(callback)
        self._has_run_compiled_code |= chosen is not None
        return chosen

    def _replay(self, replay: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.report(Unseen.GRAPH_REPLAY, "a captured graph was replayed, and its kernels are not checked")
        return replay(*args, **kwargs)

    def _run_thread(self, run: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        if thread.name.startswith(OWN_THREAD_PREFIX) or not self.reports_threads or Unseen.THREAD in self.kinds:
            return run(thread)
        detector = Detector(lambda op, device: self.report_thread(api_name(op), device))
        detector.join()
        try:
            return run(thread)
        finally:
            detector.stop()
