"""Follows the task updates of NPU graphs, by which a program gives a captured call new lengths for each replay.

The call between `graph_task_update_begin` and `graph_task_update_end` computes nothing. And a replay may wait for an
event that the program records only after its updates, so until then nothing may wait for the device.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msprobe_lite.capture.kernel import Args, Kwargs, kernel_of
from msprobe_lite.capture.sources.graphs.tape import Tape
from msprobe_lite.capture.torch_compat.capture_mode import CaptureMode
from msprobe_lite.capture.torch_compat.patching import Patch
from msprobe_lite.capture.torch_compat.redispatching import redispatch


@dataclass(eq=False)
class Tasks:
    """The tasks of one graph that can be updated, and the events that its replays wait for."""

    tape: Tape
    # By the id of a task's handle: the handle, and the position of its call on the tape.
    positions: dict[int, tuple[Any, int]] = field(default_factory=dict)
    # By id: the events, those that have been recorded for the next replay, and those that the last one still lacks.
    events: dict[int, Any] = field(default_factory=dict)
    recorded: set[int] = field(default_factory=set)
    awaited: set[int] = field(default_factory=set)
    # Reading an update takes time, so that is done only for a replay that will be checked.
    follows_updates: bool = True
    # The positions of the calls whose last update was not read.
    outdated: set[int] = field(default_factory=set)
    # Called when the last replay has all its events.
    on_released: Callable[[], None] | None = None


class TaskUpdates:
    """Patches torch_npu's functions for task groups and external events.

    Args:
        capturing: Returns the tasks of the graph that is being captured, or None.
    """

    def __init__(self, capturing: Callable[[], Tasks | None]) -> None:
        self._capturing = capturing
        self._owners: weakref.WeakValueDictionary[int, Tasks] = weakref.WeakValueDictionary()
        self._waiting: weakref.WeakSet[Tasks] = weakref.WeakSet()
        # By thread: the mode that reads the update in progress, or None if that is not read.
        self._updates: dict[int, CaptureMode | None] = {}
        self._lock = threading.RLock()

    def patch(self, backend: Any) -> list[Patch]:
        """Return the patches for the module `torch.npu`. There are none for a release without task groups."""
        # Every public spelling of these functions calls the ones in this module.
        graphs, event = getattr(backend, "graphs", None), getattr(backend, "ExternalEvent", None)
        targets: list[tuple[Any, str, Callable[..., Any]]] = [
            (graphs, "_graph_task_group_end", self._end_group),
            (graphs, "_graph_task_update_begin", self._begin_update),
            (graphs, "_graph_task_update_end", self._end_update),
            (event, "wait", self._wait),
            (event, "record", self._record),
        ]
        return [Patch(owner, name, around) for owner, name, around in targets if hasattr(owner, name)]

    def must_leave_alone(self) -> bool:
        """Return whether the calling thread is inside an update, or some replay is waiting for one."""
        return bool(self._waiting) or threading.get_ident() in self._updates

    def will_wait(self, tasks: Tasks) -> bool:
        """Return whether a replay that starts now has to wait for an event."""
        return tasks.recorded < tasks.events.keys()

    def on_replay(self, tasks: Tasks) -> None:
        """Note that a replay starts, and uses up the events that have been recorded."""
        with self._lock:
            tasks.awaited, tasks.recorded = tasks.events.keys() - tasks.recorded, set()
            if tasks.awaited:
                self._waiting.add(tasks)

    def when_released(self, tasks: Tasks, callback: Callable[[], None]) -> None:
        """Call back once the last replay has all its events, which may be now."""
        with self._lock:
            if tasks.awaited:
                tasks.on_released = callback
            else:
                callback()

    def _end_group(self, end: Callable[..., Any], *args: Any) -> Any:
        handle = end(*args)
        if (tasks := self._capturing()) is not None:
            # With `auto_dispatch_capture`, the group lies inside a call that has not been noted yet.
            tasks.positions[id(handle)] = handle, len(tasks.tape.calls) - (not tasks.tape.depth)
            self._owners[id(handle)] = tasks
        return handle

    def _begin_update(self, begin: Callable[..., Any], stream: Any, handle: Any) -> None:
        begin(stream, handle)
        mode, tasks = None, self._owners.get(id(handle))
        if tasks is not None:
            position = tasks.positions[id(handle)][1]
            tasks.outdated.add(position)
            if tasks.follows_updates and 0 <= position < len(tasks.tape.calls):
                mode = CaptureMode(lambda op, _types, args, kwargs: _read_update(tasks, position, op, args, kwargs))
                mode.push_above_all()
        self._updates[threading.get_ident()] = mode

    def _end_update(self, end: Callable[..., Any], *args: Any) -> None:
        if (mode := self._updates.pop(threading.get_ident(), None)) is not None:
            mode.pop_if_topmost()
        end(*args)

    def _wait(self, wait: Callable[..., Any], event: Any, *args: Any, **kwargs: Any) -> Any:
        if (tasks := self._capturing()) is not None:
            tasks.events[id(event)], self._owners[id(event)] = event, tasks
        return wait(event, *args, **kwargs)

    def _record(self, record: Callable[..., Any], event: Any, *args: Any, **kwargs: Any) -> Any:
        result = record(event, *args, **kwargs)
        if (tasks := self._owners.get(id(event))) is not None:
            with self._lock:
                if id(event) not in tasks.awaited:
                    tasks.recorded.add(id(event))
                    return result
                tasks.awaited.remove(id(event))
                if not tasks.awaited:
                    self._waiting.discard(tasks)
                    callback, tasks.on_released = tasks.on_released, None
                    if callback is not None:
                        callback()
        return result


def _read_update(tasks: Tasks, position: int, op: Any, args: Args, kwargs: Kwargs) -> Any:
    kernel = kernel_of(op)
    noted = tasks.tape.calls[position].kernel
    if noted is not None and kernel.spec.name == noted.spec.name:
        tasks.tape.update(position, kernel, args, kwargs)
        tasks.outdated.discard(position)
    return redispatch(op, args, kwargs)
