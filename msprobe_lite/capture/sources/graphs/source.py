"""Notes the calls of each graph that is captured, and has some of its replays checked."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from msgspec import structs

from msprobe_lite.capture.context.frames import frames
from msprobe_lite.capture.context.modules import is_capture_disabled
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.padding import Padding
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.sampled_call import OnResult, SampledCall
from msprobe_lite.capture.shadow.isolation import ShadowChecker
from msprobe_lite.capture.sources.base import Source
from msprobe_lite.capture.sources.graphs.check import OnWrapper, ReplayCheck
from msprobe_lite.capture.sources.graphs.memory import Memory
from msprobe_lite.capture.sources.graphs.tape import Tape
from msprobe_lite.capture.sources.graphs.tasks import Tasks, TaskUpdates
from msprobe_lite.capture.torch_compat.imports import ImportHook
from msprobe_lite.capture.torch_compat.patching import Patch
from msprobe_lite.capture.torch_compat.state import in_backward, no_modes
from msprobe_lite.capture.torch_compat.versions import device_module
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.gaps import UnseenWork
from msprobe_lite.records.result import OutputResult, Result, RuleName, Status
from msprobe_lite.records.tree import tensors_in

_GRAPH_CLASSES = {"cuda": "CUDAGraph", "npu": "NPUGraph"}
_KERNEL = Kernel(CallKind.GRAPH_REPLAY.op("replay"), is_wrapper=True, never_waits=True)
# A graph that one of these captures is part of a compiled graph, which has a check of its own.
_COMPILER_FOLDERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("_inductor", "_dynamo", "torchair", "npugraph_ex"))
# A later check sends this many of a graph's calls to the server, in turn.
_CALLS_PER_TURN = 256
# The addresses of a graph are looked at in its first replays, after a tensor is freed, and for this share of the time.
_REPLAYS_WITH_LOOKS, _SHARE_FOR_ADDRESSES = 64, 0.002


@dataclass(eq=False)
class _Graph:
    tasks: Tasks
    checks: int = 0
    # Its turn has come, and the check waits for a replay whose task updates are known.
    is_due: bool = False
    next_look_at_addresses: float = 0.0
    looks: int = 0
    has_freed_a_tensor: bool = False
    has_lost_memory: bool = False


@dataclass(eq=False)
class StatefulRun:
    """A run of a compiled graph that cannot be repeated as a whole, as vLLM's. Its device graphs are checked here."""

    inputs: Args
    # If the run is being checked, this returns what records the wrappers that lie inside its replays.
    recorder: Callable[[], OnWrapper | None]
    # Called when the run begins to capture a device graph.
    on_capture: Callable[[], None]


class _Thread(threading.local):
    stateful_run: StatefulRun | None = None


# They outlive a session, so that a second `attach` knows the graphs too. None for one that a compiler owns.
_graphs: weakref.WeakKeyDictionary[Any, _Graph | None] = weakref.WeakKeyDictionary()


class GraphSource(Source):
    """Patches the capture and the replay of `CUDAGraph` and `NPUGraph`.

    Args:
        checker: Compares a replay with the eager run of its calls.
    """

    def __init__(self, checker: ShadowChecker) -> None:
        super().__init__()
        self._checker = checker
        self._hooks: list[ImportHook | Patch] = []
        self._patched: set[type] = set()
        self._capturing: Tasks | None = None
        self._capturing_thread: int | None = None
        # Those on which a compiler runs a graph once before it captures it.
        self._warming_threads: set[int] = set()
        self._updates = TaskUpdates(lambda: self._capturing)
        # The checks whose replays have got all their events. They run at the next point where waiting is safe.
        self._deferred: list[Callable[[], None]] = []
        self.is_capturing = False
        # How many replays there have been.
        self.replays = 0
        self._thread, self._until_capture_ends = _Thread(), ExitStack()
        # The graphs whose first check is due. They are kept here, so that one that is freed before it is a gap.
        self._never_checked: set[_Graph] = set()

    def install(self, pipeline: CapturePipeline) -> None:
        """Patch the graph classes now, or when torch_npu has been loaded."""
        super().install(pipeline)
        self._hooks.append(ImportHook("torch_npu", lambda _module: self._patch(), pipeline.internal_error))
        pipeline.add_accelerator_listener(self._patch)
        self._patch()

    def finish(self) -> None:
        """Run the checks that had to wait for task updates, and report a graph whose first check never could."""
        self._run_deferred()
        while self._never_checked and not self.is_installed:
            if (state := self._never_checked.pop()).is_due:
                reason = "the task updates of none of its replays could be read"
                self.pipeline.report_unchecked(_KERNEL.name, state.tasks.tape.place, reason)

    def _run_deferred(self) -> None:
        while self._deferred and not (self.is_capturing or self._updates.must_leave_alone()):
            self._deferred.pop(0)()

    def uninstall(self) -> None:
        """Remove the patches. A graph that is being captured will not be known."""
        super().uninstall()
        if self._capturing is not None:
            self._stop_noting()
        while self._hooks:
            self._hooks.pop().remove()

    def note_opaque(self, run: Callable[..., Any], args: Args, kwargs: Kwargs, original: Callable[[], Any]) -> Any:
        """Return `original()`, which launches kernels outside the dispatcher, and note it if a graph captures it.

        `run(*args, **kwargs)` repeats it later, with other tensors.
        """
        if (tasks := self._capturing) is None:
            return original()
        result = tasks.tape.note_opaque(run, args, kwargs, original)
        if any(tensor.requires_grad for tensor in tensors_in(result)):
            tasks.tape.gap = "it captures a compiled graph that records gradients"
        return result

    @contextmanager
    def inside(self, run: StatefulRun) -> Iterator[None]:
        """Treat the graphs that the calling thread captures or replays as part of this run."""
        outer, self._thread.stateful_run = self._thread.stateful_run, run
        try:
            yield
        finally:
            self._thread.stateful_run = outer

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Leave the calling thread's calls alone. All that it allocates lies in a graph's pool, and may not be kept."""
        self.pipeline.must_leave_alone = self._must_leave_alone
        self._warming_threads.add(thread := threading.get_ident())
        try:
            yield
        finally:
            self._warming_threads.discard(thread)

    def _patch(self) -> None:
        for device_type, graph_class in graph_classes().items() if self.is_installed else ():
            if graph_class not in self._patched:
                self._patched.add(graph_class)
                methods = {"capture_begin": self._begin, "capture_end": self._end, "replay": self._replay}
                self._hooks += [Patch(graph_class, *each) for each in methods.items() if hasattr(graph_class, each[0])]
                if device_type == "npu":
                    self._hooks += self._updates.patch(device_module(device_type))
                    self.pipeline.must_leave_alone = self._must_leave_alone

    def _must_leave_alone(self) -> bool:
        """Return whether a copy by the calling thread could break a capture or a graph's pool, or wait for ever."""
        is_beside_capture = self._capturing_thread not in (None, threading.get_ident()) and not in_backward()
        return is_beside_capture or threading.get_ident() in self._warming_threads or self._updates.must_leave_alone()

    def _begin(self, begin: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        result = begin(graph, *args, **kwargs)
        _graphs.pop(graph, None)
        self._capturing_thread, self.pipeline.must_leave_alone = threading.get_ident(), self._must_leave_alone
        run = self._thread.stateful_run
        if not run and any(folder in frame.f_code.co_filename for frame in frames() for folder in _COMPILER_FOLDERS):
            _graphs[graph] = None
        elif self._capturing is None:
            if run:
                run.on_capture()
                self._until_capture_ends.enter_context(self.pipeline.locating_by_weights(run.inputs))
            self._capturing = Tasks(Tape(self.pipeline))
            self.is_capturing = self.needs_modules = True
            self._capturing.tape.start()
        return result

    def _end(self, end: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        tasks = self._stop_noting() if self._capturing is not None and graph not in _graphs else None
        try:
            result = end(graph, *args, **kwargs)
        finally:
            self._capturing_thread = None
        if tasks is not None:
            _graphs[graph] = state = _Graph(tasks)
            for memory in tasks.tape.externals:
                memory.when_freed(partial(_look_at_next_replay, weakref.ref(state)))
        return result

    def _stop_noting(self) -> Tasks:
        tasks, self._capturing, self.is_capturing, self.needs_modules = self._capturing, None, False, False
        assert tasks is not None
        self._until_capture_ends.close()
        tasks.tape.finish(_is_in_graph_pool)
        return tasks

    def _replay(self, replay: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        self.replays += 1
        if (state := _graphs.get(graph)) is None or is_capture_disabled():
            if graph not in _graphs:
                description = "a graph that was captured before attach was replayed, and its kernels are not checked"
                self.pipeline.report_blind_spot(UnseenWork.GRAPH_REPLAY, description)
            return replay(graph, *args, **kwargs)
        self._run_deferred()
        if state.has_freed_a_tensor:  # the replay may stop the device, so this comes first
            state.has_freed_a_tensor = False
            self._look_at_addresses(state)
        after_replay = self._start_check(state) if self._is_turn(state) else None
        if state.tasks.events:
            self._updates.on_replay(state.tasks)
        result = replay(graph, *args, **kwargs)
        # The rest is done while the device works.
        if after_replay is not None:
            after_replay(result)
        if time.perf_counter() >= state.next_look_at_addresses:
            self._look_at_addresses(state)
        self.pipeline.on_replay(id(graph), state.tasks.tape.outputs)
        return result

    def _is_turn(self, state: _Graph) -> bool:
        tasks = state.tasks
        if state.has_lost_memory or not (tasks.tape.calls or tasks.tape.gap):
            return False
        state.is_due = state.is_due or self.pipeline.take_turn(state)
        state.is_due |= bool(state.checks and tasks.tape.wrappers and self._on_wrapper)
        if state.is_due and not state.checks:
            self._never_checked.add(state)
        will_be_known = not tasks.outdated or self._updates.will_wait(tasks)
        is_known = not tasks.positions or (tasks.follows_updates and will_be_known)
        tasks.follows_updates |= state.is_due
        if not (state.is_due and is_known) or self._updates.must_leave_alone():
            return False
        state.is_due = False
        return self._look_at_addresses(state)

    @property
    def _on_wrapper(self) -> OnWrapper | None:
        return run.recorder() if (run := self._thread.stateful_run) else None

    def _start_check(self, state: _Graph) -> OnResult:
        began, tasks, padding = time.perf_counter(), state.tasks, self.pipeline.padding

        def capture(sampled: SampledCall, _args: Args, _kwargs: Kwargs) -> OnResult:
            sampled.charge()
            is_deferred = self._updates.will_wait(tasks)
            check = ReplayCheck(tasks.tape, sampled, is_deferred, None if is_deferred else self._on_wrapper)
            return partial(after_replay, check)

        def after_replay(check: ReplayCheck, _result: Any) -> None:
            check.copy_outputs()
            self.pipeline.charge_turn(state, None, time.perf_counter() - began)
            self._updates.when_released(tasks, partial(on_released, check))
            self._run_deferred()

        def on_released(check: ReplayCheck) -> None:
            if tasks.outdated:
                state.is_due = True
                return
            check.calls = list(tasks.tape.calls)
            # A short run checks every replay, and a long one need not read the updates in between.
            tasks.follows_updates = self.is_active
            self._deferred.append(partial(self._run_check, state, check, padding))

        return self._begin_call(state, capture)

    def _begin_call(self, state: _Graph, capture: Any) -> OnResult:
        tape = state.tasks.tape
        arguments = {"device": tape.device, "graph": str(id(state))}
        return self.pipeline.begin(_KERNEL, (), arguments, capture, is_chosen=True, place=self.pipeline.place()).finish

    def _run_check(self, state: _Graph, check: ReplayCheck, padding: Padding | None) -> None:
        began, calls = time.perf_counter(), check.calls
        start, positions = state.checks * _CALLS_PER_TURN, set(range(len(calls)))
        if not (self.pipeline.options.sample_all or (self.is_active and self.pipeline.is_full_step and not start)):
            positions = {position % len(calls) for position in range(start, start + _CALLS_PER_TURN) if calls}
            signatures = {(call.run, *(view.shape for view in call.views())): n for n, call in enumerate(calls)}
            positions.update(signatures.values() if not start else ())
        state.checks += 1
        self._never_checked.discard(state)
        # A later batch may be running by now.
        current, self.pipeline.padding = self.pipeline.padding, padding
        try:
            check.finish(self.pipeline, self._checker, positions)
        finally:
            self.pipeline.padding = current
        self.pipeline.charge_turn(state, None, time.perf_counter() - began)

    def _look_at_addresses(self, state: _Graph) -> bool:
        """Send an error if the graph uses memory that is no longer the user's tensor. Return whether all is well."""
        began, lost = time.perf_counter(), []
        try:
            with no_modes():
                for memory in state.tasks.tape.externals:
                    if event := memory.what_happened(_is_in_graph_pool):
                        lost.append((memory, event))
        except Exception as error:
            self.pipeline.internal_error("a graph replay", error)
        state.looks += 1
        if state.looks >= _REPLAYS_WITH_LOOKS:
            state.next_look_at_addresses = began + (time.perf_counter() - began) / _SHARE_FOR_ADDRESSES
        if lost:
            state.has_lost_memory, state.next_look_at_addresses = True, float("inf")
            self._begin_call(state, partial(_report_lost_memory, lost))(None)
        return not lost


def graph_classes() -> dict[str, type]:
    """Return the classes of graphs that this process has, by their type of device."""
    classes: dict[str, Any] = {kind: getattr(device_module(kind), name, None) for kind, name in _GRAPH_CLASSES.items()}
    return {kind: each for kind, each in classes.items() if hasattr(each, "replay")}


def _look_at_next_replay(reference: weakref.ref[_Graph]) -> None:
    if (state := reference()) is not None and not state.has_lost_memory:
        state.has_freed_a_tensor = True


def _is_in_graph_pool(memory: Memory) -> bool:
    return any(state.tasks.tape.has_allocated(memory) for state in [*_graphs.values()] if state is not None)


def _report_lost_memory(lost: list[tuple[Memory, str]], sampled: SampledCall, _args: Args, _kwargs: Kwargs) -> OnResult:
    memory, event = lost[0]
    module, filename, line, _ = memory.place.location
    name = f"`{memory.name}`" if memory.name else "a tensor"
    others = f" ({len(lost) - 1} more tensors are affected)" * (len(lost) > 1)
    message = (
        f"the graph uses {name}, which was {event} after the capture{others}; "
        "a graph keeps the address, so put new values into the old tensor with copy_"
    )
    origin = structs.replace(sampled.header.origin, module=module, source=f"{filename}:{line}" if filename else "")
    outputs = (OutputResult(name, Status.ERROR, RuleName.ADDRESSES, message),)
    verdict = Result(sampled.header.op, origin, Status.ERROR, message, outputs)
    sampled.charge()
    return lambda _result: sampled.send(replace(sampled.header, origin=origin, verdict=verdict))
