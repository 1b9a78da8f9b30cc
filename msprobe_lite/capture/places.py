"""The phase, module and source line of a call. A backward call gets those of its forward."""

import os
import sysconfig
import threading
from bisect import bisect_right
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from msprobe_lite.capture.frames import frames
from msprobe_lite.capture.modules import Modules
from msprobe_lite.records.call import leaves
from msprobe_lite.records.origin import Phase

_TRAIL_LENGTH = 200_000
_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = tuple(
    f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, _PACKAGE / "capture", _PACKAGE / "session")
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_next_sequence_number = torch._C._autograd._get_sequence_nr


class Place(NamedTuple):
    module: str = ""
    source: str = ""


@cache
def _is_users(filename: str) -> bool:
    standard = filename.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in filename
    return not standard and not filename.startswith(_LIBRARIES) and f"{os.sep}torch_npu{os.sep}" not in filename


def _users_line() -> str:
    frame = next((frame for frame in frames() if _is_users(frame.f_code.co_filename)), None)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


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
        """The nodes made while nobody watched belong to no known place."""
        self._forward.extend(_next_sequence_number(), None)

    def phase(self, in_optimizer: bool) -> Phase:
        running, graph_task = self._modules.current, torch._C._current_graph_task_id()
        if graph_task == -1:
            return "optimizer" if in_optimizer and running is None else "forward"
        if (running and running.graph_task == graph_task) or (torch.is_grad_enabled() and _called_by_checkpoint()):
            return "recompute"
        return "backward"

    def note(self, phase: Phase) -> None:
        """To be called for every operator: views make autograd nodes too."""
        if phase == "forward":
            self._recomputed.clear()
            trail = self._forward
        elif phase == "recompute":
            trail = self._recomputed.setdefault(threading.get_ident(), _Trail())
        else:
            return
        number = _next_sequence_number()
        if not trail.ends:
            trail.extend(number - 1, None)
        if number > trail.ends[-1]:
            trail.extend(number, self._here())

    def locate(self, phase: Phase, arguments: dict[str, Any], optimizer: str) -> Place:
        if phase == "backward":
            return self._of_node(torch._C._current_autograd_node())
        if phase == "optimizer":
            tensors = (value for _, value in leaves(arguments) if isinstance(value, torch.Tensor))
            owners = set(filter(None, map(self._modules.owner_of, tensors)))
            return Place(owners.pop() if len(owners) == 1 else optimizer, _users_line())
        return self._here()

    def _here(self) -> Place:
        running = self._modules.current
        return Place(running.path if running else "", _users_line())

    def _of_node(self, node: Any) -> Place:
        if node is None:
            return self._here()
        if node.name().endswith("AccumulateGrad"):
            return Place(self._modules.owner_of(node.variable), _users_line())
        # An in-place call on a view gets its node when the call has returned, not before it starts.
        made_after_call = node.name().endswith("CopySlices")
        trails = (self._recomputed.get(threading.get_ident()), self._forward)
        found = (trail.find(node._sequence_nr(), made_after_call) for trail in trails if trail)
        return next(filter(None, found), None) or Place("", _users_line())
