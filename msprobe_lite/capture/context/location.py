"""Finds the phase, module and source line of a call. A backward call gets the module and line of its forward call."""

import os
import sys
import sysconfig
import threading
from bisect import bisect_right
from functools import cache
from types import FrameType
from typing import Any

import torch

from msprobe_lite.capture.context.frames import frames
from msprobe_lite.capture.context.modules import ModuleStack
from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.torch_compat.state import (
    NO_GRAPH_TASK,
    current_autograd_node,
    graph_task_id,
    next_sequence_nr,
)
from msprobe_lite.records.metadata import Origin, Phase
from msprobe_lite.records.tree import tensors_in

_MAX_INDEX_LENGTH = 200_000
_MAX_KEPT_BETWEEN_STEPS = 10_000
_PACKAGE = __name__.partition(".")[0]
_PACKAGE_FOLDER = sys.modules[_PACKAGE].__path__[0] + os.sep
# The models of the demo and of the injected faults are there, and they stand in for a user's program.
_TESTING_FOLDER = f"{_PACKAGE_FOLDER}testing{os.sep}"
_LIBRARY_FOLDERS = (torch.__path__[0] + os.sep, _PACKAGE_FOLDER)
_NOT_USERS = (
    f"{os.sep}torch_npu{os.sep}",
    f"{os.sep}triton{os.sep}runtime{os.sep}",
    f"{os.sep}deepspeed{os.sep}comm{os.sep}",
    f"{os.sep}typing_extensions.py",  # it wraps torch's deprecated functions
    "<eval_with_key",
    "torchinductor_",
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep

# The module, the file, the line, and the operator that made an autograd node there, if any.
# A plain tuple, since one is made for every call.
Location = tuple[str, str, int, str]


def origin_at(location: Location, step: int, phase: Phase, within: str = "") -> Origin:
    """Return the origin to store for a call of this rank."""
    module, filename, line, _ = location
    return Origin(current_rank(), step, phase, module, f"{filename}:{line}" if filename else "", within=within)


class LocationTracker:
    """Locates calls, and remembers where each autograd node was made, so that its backward calls can be located.

    The search for the user's line starts at the `caller` frame. Any frame of ours will do, and an outer one is faster.
    """

    def __init__(self, modules: ModuleStack) -> None:
        self._modules = modules
        # Each thread counts its own sequence numbers. An accelerator's backward thread uses the index that grew last.
        self._own = _ThreadIndex()
        self._latest = self._own.index
        self._resumptions = 0
        # By thread. An accelerator recomputes on its backward thread.
        self._recomputed: dict[int, _SequenceNrIndex] = {}

    def resume(self) -> None:
        """Mark the nodes that were made while calls were not seen as having no known location."""
        own, self._resumptions = self._own, self._resumptions + 1
        if len(own.index.ends) > _MAX_KEPT_BETWEEN_STEPS:  # the nodes before those are long gone
            own.index = _SequenceNrIndex()
        own.index.extend(next_sequence_nr(), None)
        own.index.resumptions = self._resumptions

    def phase(self, in_optimizer: bool) -> Phase:
        """Return the phase of a call that the calling thread makes now."""
        graph_task = graph_task_id()
        if graph_task == NO_GRAPH_TASK:
            return "optimizer" if in_optimizer and self._modules.current is None else "forward"
        running = self._modules.current if self._modules.stack.entries else None
        if (running and running.graph_task == graph_task) or (torch.is_grad_enabled() and _called_by_checkpoint()):
            return "recompute"
        return "backward"

    def record_node(self, phase: Phase, op: str, caller: FrameType) -> Location | None:
        """Remember and return the location of the autograd node that was just made for a call, if there is one.

        Call this for every operator, since views make autograd nodes too.
        """
        if phase == "forward":
            index = self._own.index
            if self._recomputed:
                self._recomputed.clear()
        elif phase == "recompute":
            index = self._recomputed.setdefault(threading.get_ident(), _SequenceNrIndex())
            index.graph_task = graph_task_id()
        else:
            return None
        number = next_sequence_nr()
        if not index.ends or (index.resumptions != self._resumptions and number > index.ends[-1]):
            index.extend(number - 1 if torch.is_grad_enabled() else number, None)
            index.resumptions = self._resumptions
        if number <= index.ends[-1] or not number:
            return None
        if phase == "forward":
            index.has_nodes, self._latest = True, index
        index.extend(number, location := self._here(caller, op))
        return location

    def locate(self, phase: Phase, args: tuple[Any, ...], optimizer_name: str, caller: FrameType) -> Location:
        """Return the location of a call that has made no autograd node.

        An optimizer's call gets the module that holds its parameters, or `optimizer_name` unless that is a single one.
        """
        if phase == "backward":
            return self._of_node(current_autograd_node(), caller)
        if phase == "optimizer":
            # The two ends of a list tell whether it belongs to one module.
            ends = [value[:: max(1, len(value) - 1)] if isinstance(value, list) else value for value in args]
            owners = set(filter(None, map(self._modules.owner_of, tensors_in(ends))))
            return _at_user_line(caller, owners.pop() if len(owners) == 1 else optimizer_name)
        return self._here(caller)

    def _here(self, caller: FrameType, op: str = "") -> Location:
        entries = self._modules.stack.entries
        # To save time, an inner module is assumed to be running. If Ctrl-C has ended it, a new signature drops it.
        running = entries[-1] if len(entries) > 1 else self._modules.current
        return _at_user_line(caller, running.path if running else "", op)

    def _of_node(self, node: Any, caller: FrameType) -> Location:
        if node is None:
            return self._here(caller)
        name = node.name()
        if name.endswith("AccumulateGrad"):
            return _at_user_line(caller, self._modules.owner_of(node.variable))
        # An in-place call on a view gets its node when the call has returned, not before it starts.
        number, made_after_call = node._sequence_nr(), name.endswith("CopySlices")
        recomputed = self._recomputed.get(threading.get_ident()) if self._recomputed else None
        if recomputed and recomputed.graph_task >= graph_task_id():
            recomputed = None
        forward = self._own.index if self._own.index.has_nodes else self._latest
        found = (recomputed and recomputed.find(number, made_after_call)) or forward.find(number, made_after_call)
        return found or _at_user_line(caller, "")


class _SequenceNrIndex:
    """Maps ranges of autograd sequence numbers to the locations at which those nodes were made."""

    def __init__(self) -> None:
        self.ends: list[int] = []
        # For a recomputation, the backward pass that made it. Only a pass nested in that one runs its nodes.
        self.graph_task = NO_GRAPH_TASK
        # Whether any node has a location, and how often the tracker had resumed when the index last knew of it.
        self.has_nodes, self.resumptions = False, 0
        self._locations: list[Location | None] = []

    def extend(self, end: int, location: Location | None) -> None:
        if len(self.ends) >= _MAX_INDEX_LENGTH:
            del self.ends[: _MAX_INDEX_LENGTH // 2], self._locations[: _MAX_INDEX_LENGTH // 2]
            self._locations[0] = None
        self.ends.append(end)
        self._locations.append(location)

    def find(self, number: int, made_after_call: bool) -> Location | None:
        position = bisect_right(self.ends, number) - made_after_call
        return self._locations[position] if 0 <= position < len(self._locations) else None


class _ThreadIndex(threading.local):
    def __init__(self) -> None:
        self.index = _SequenceNrIndex()


def user_frame(frame: FrameType | None) -> FrameType | None:
    """Return the first frame of the user's program, from `frame` outwards."""
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _at_user_line(frame: FrameType | None, module: str, op: str = "") -> Location:
    """Return a location with the first line of the user's program, from `frame` outwards."""
    frame = user_frame(frame)
    return (module, frame.f_code.co_filename, frame.f_lineno, op) if frame else (module, "", 0, op)


@cache
def is_user_file(filename: str) -> bool:
    """Return False for the files of torch and other libraries that run calls, and for code that a compiler wrote."""
    if filename.startswith(_LIBRARY_FOLDERS):
        return filename.startswith(_TESTING_FOLDER)
    is_standard = filename.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in filename
    return not is_standard and not any(part in filename for part in _NOT_USERS)


def _called_by_checkpoint() -> bool:
    """Return whether activation checkpointing, torch's or a framework's, lies between here and the backward pass."""
    for frame in frames():
        code = frame.f_code
        if code.co_name in ("backward", "grad") and code.co_filename == torch.autograd.__file__:
            break
        if os.path.basename(code.co_filename).startswith("checkpoint") or "recompute" in code.co_name:
            return True
    return False
