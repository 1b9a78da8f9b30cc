"""Notices the work that the dispatch mode cannot see: other threads, compiled code and graph replays."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.sources.work_detector import WorkDetector
from msprobe_lite.capture.torch_compat import compiler, training_hooks
from msprobe_lite.capture.torch_compat.patching import Patch
from msprobe_lite.capture.torch_compat.state import in_backward
from msprobe_lite.capture.torch_compat.versions import device_module
from msprobe_lite.records.gaps import UnseenWork
from msprobe_lite.records.result import api_name

# Threads whose name starts with this are ours, and are not reported.
OWN_THREAD_PREFIX = "msprobe"
_GRAPH_CLASSES = {"cuda": "CUDAGraph", "npu": "NPUGraph"}


class BlindSpotDetector:
    """Reports to the pipeline when other threads, compiled code or replayed graphs compute, in any step."""

    # Set by `start`.
    _pipeline: CapturePipeline

    def __init__(self) -> None:
        self._graphs_before = compiler.graphs_compiled()
        self._patches: list[Patch] = []
        self._patched_graphs: set[type] = set()
        self._is_stopped = self._has_run_compiled_code = False
        self._reports_threads = True

    def start(self, pipeline: CapturePipeline) -> None:
        """Patch the places where new threads, compiled functions and graph replays start."""
        self._pipeline = pipeline
        self._patches.append(Patch(threading.Thread, "_bootstrap_inner", self._run_thread))
        self._patch_graph_classes()
        pipeline.add_accelerator_listener(self._patch_graph_classes)
        # Code that was compiled earlier is a gap only if it runs, which an older torch cannot tell us.
        if compiler.has_compiled_code():
            if patch := training_hooks.on_compiled_call(self._note_compiled_call):
                self._patches.append(patch)
            else:
                self._note_compiled_call()

    def stop(self) -> None:
        """Remove the patches."""
        self._is_stopped = True
        while self._patches:
            self._patches.pop().remove()

    def ignore_threads(self) -> None:
        """Stop reporting threads, because all of them are checked."""
        self._reports_threads = False

    def report_thread(self, work: str, device: torch.device, *, is_training: bool = False) -> bool:
        """Report that the calling thread ran `work`, if that would have been checked on the attaching thread.

        Returns:
            Whether the thread's further calls are of no interest.
        """
        if self._is_stopped or not self._reports_threads:
            return True
        if matters := self._pipeline.would_check(device, is_training=is_training or in_backward()):
            description = f"thread {threading.current_thread().name!r} is not checked, and it ran {work}"
            self._pipeline.report_blind_spot(UnseenWork.THREAD, description)
        return matters

    def report_compiled_code(self) -> None:
        """Report compiled code, if any has been compiled or run since the start."""
        if self._has_run_compiled_code or compiler.graphs_compiled() > self._graphs_before:
            description = "code from torch.compile ran, and its kernels are not checked"
            self._pipeline.report_blind_spot(UnseenWork.COMPILED_CODE, description)

    def _note_compiled_call(self) -> None:
        self._has_run_compiled_code = True

    def _patch_graph_classes(self) -> None:
        """Patch `replay`. The capture of a graph is no use here, because it may have happened before `attach`."""
        for device_type, name in () if self._is_stopped else _GRAPH_CLASSES.items():
            graph_class: Any = getattr(device_module(device_type), name, None)
            if hasattr(graph_class, "replay") and graph_class not in self._patched_graphs:
                self._patched_graphs.add(graph_class)
                self._patches.append(Patch(graph_class, "replay", self._replay))

    def _replay(self, replay: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        description = "a captured graph was replayed, and its kernels are not checked"
        self._pipeline.report_blind_spot(UnseenWork.GRAPH_REPLAY, description)
        return replay(*args, **kwargs)

    def _run_thread(self, run: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        is_ours = thread.name.startswith(OWN_THREAD_PREFIX)
        if is_ours or not self._reports_threads or self._pipeline.has_blind_spot(UnseenWork.THREAD):
            return run(thread)
        detector = WorkDetector(lambda op, device: self.report_thread(api_name(op), device))
        detector.try_push()
        try:
            return run(thread)
        finally:
            detector.stop()
