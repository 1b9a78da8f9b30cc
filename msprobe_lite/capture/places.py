"""The phase, module and source line of a call. A backward call gets those of its forward."""

import os
import sys
import sysconfig
import threading
from bisect import bisect_right
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from msprobe_lite.capture.frames import frames
from msprobe_lite.capture.modules import Modules
from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.records.call import tensors_in
from msprobe_lite.records.origin import Origin, Phase

_TRAIL_LENGTH = 200_000
_KEPT_BETWEEN_STEPS = 10_000
_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = tuple(
    f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, _PACKAGE / "capture", _PACKAGE / "session")
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_next_sequence_number = torch._C._autograd._get_sequence_nr
_graph_task = torch._C._current_graph_task_id

# The module, the file, the line, and the operator that made an autograd node there, if any.
# A plain tuple, since one is made for every call.
Place = tuple[str, str, int, str]


def origin_at(place: Place, step: int, phase: Phase) -> Origin:
    module, filename, line, _ = place
    return Origin(current_rank(), step, phase, module, f"{filename}:{line}" if filename else "")


@cache
def _is_users(filename: str) -> bool:
    standard = filename.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in filename
    return not standard and not filename.startswith(_LIBRARIES) and f"{os.sep}torch_npu{os.sep}" not in filename


def _at_users_line(module: str, op: str = "") -> Place:
    frame: FrameType | None = sys._getframe(5)  # those before are ours
    while frame is not None:
        if _is_users(filename := frame.f_code.co_filename):
            return module, filename, frame.f_lineno, op
        frame = frame.f_back
    return module, "", 0, op


def _called_by_checkpoint() -> bool:
    for frame in frames():
        code = frame.f_code
        if code.co_name in ("backward", "grad") and code.co_filename == torch.autograd.__file__:
            break
        if os.path.basename(code.co_filename).startswith("checkpoint") or "recompute" in code.co_name:
            return True
    return False


class _Trail:
    """Ranges of autograd sequence numbers, each with the place that created those nodes."""

    def __init__(self) -> None:
        self.ends: list[int] = []
        # For a recomputation, the backward pass that made it. Only a pass nested in that one runs its nodes.
        self.graph_task = -1
        self._places: list[Place | None] = []

    def extend(self, end: int, place: Place | None) -> None:
        if len(self.ends) >= _TRAIL_LENGTH:
            del self.ends[: _TRAIL_LENGTH // 2], self._places[: _TRAIL_LENGTH // 2]
            self._places[0] = None
        self.ends.append(end)
        self._places.append(place)

    def find(self, number: int, made_after_call: bool) -> Place | None:
        position = bisect_right(self.ends, number) - made_after_call
        return self._places[position] if 0 <= position < len(self._places) else None


class Places:
    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._forward = _Trail()
        # Each thread counts its own sequence numbers, and an accelerator recomputes on the backward thread.
        self._recomputed: dict[int, _Trail] = {}

    def resume(self) -> None:
        """The nodes made while nobody watched belong to no known place, and those before them are long gone."""
        if len(self._forward.ends) > _KEPT_BETWEEN_STEPS:
            self._forward = _Trail()
        self._forward.extend(_next_sequence_number(), None)

    def phase(self, in_optimizer: bool) -> Phase:
        graph_task = _graph_task()
        if graph_task == -1:
            return "optimizer" if in_optimizer and self._modules.current is None else "forward"
        running = self._modules.current if self._modules.stack.entries else None
        if (running and running.graph_task == graph_task) or (torch.is_grad_enabled() and _called_by_checkpoint()):
            return "recompute"
        return "backward"

    def note(self, phase: Phase, op: str) -> Place | None:
        """To be called for every operator, since views make autograd nodes too. Returns the place of a new node."""
        if phase == "forward":
            trail = self._forward
            if self._recomputed:
                self._recomputed.clear()
        elif phase == "recompute":
            trail = self._recomputed.setdefault(threading.get_ident(), _Trail())
            trail.graph_task = _graph_task()
        else:
            return None
        number = _next_sequence_number()
        if trail is self._forward and trail.ends and number < trail.ends[-1]:  # another thread trains now
            trail = self._forward = _Trail()
        if not trail.ends:
            trail.extend(number - 1, None)
        if number <= trail.ends[-1]:
            return None
        trail.extend(number, place := self._here(op))
        return place

    def locate(self, phase: Phase, arguments: tuple[Any, ...], optimizer: str) -> Place:
        if phase == "backward":
            return self._of_node(torch._C._current_autograd_node())
        if phase == "optimizer":
            # Two members of a list tell whether it belongs to one module.
            ends = [value[:: max(1, len(value) - 1)] if isinstance(value, list) else value for value in arguments]
            return self._owned(set(filter(None, map(self._modules.owner_of, tensors_in(ends)))), optimizer)
        return self._here()

    def _owned(self, owners: set[str], optimizer: str) -> Place:
        return _at_users_line(owners.pop() if len(owners) == 1 else optimizer)

    def _here(self, op: str = "") -> Place:
        entries = self._modules.stack.entries
        # An inner module is taken on trust. Where Ctrl-C has ended one, the first call of a signature clears it away.
        running = entries[-1] if len(entries) > 1 else self._modules.current
        return _at_users_line(running.path if running else "", op)

    def _of_node(self, node: Any) -> Place:
        if node is None:
            return self._here()
        name = node.name()
        if name.endswith("AccumulateGrad"):
            return _at_users_line(self._modules.owner_of(node.variable))
        # An in-place call on a view gets its node when the call has returned, not before it starts.
        number, made_after_call = node._sequence_nr(), name.endswith("CopySlices")
        recomputed = self._recomputed.get(threading.get_ident()) if self._recomputed else None
        if recomputed and recomputed.graph_task >= _graph_task():
            recomputed = None
        found = (recomputed and recomputed.find(number, made_after_call)) or self._forward.find(number, made_after_call)
        return found or _at_users_line("")
