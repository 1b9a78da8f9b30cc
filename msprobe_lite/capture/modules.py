"""The names of modules, and which of them are running."""

import threading
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn

from msprobe_lite.capture.frames import FrameKey, is_running, key_of

Value = TypeVar("Value")


_thread = threading.local()


def looking_away() -> None:
    """The modules that this thread runs from now on are no part of the training."""
    _thread.away = True


def is_looking_away() -> bool:
    return hasattr(_thread, "away")


class _ByIdentity(Generic[Value]):
    """Keeps nothing alive, and never calls a key's `__eq__` or `__hash__`."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Value]] = {}

    def setdefault(self, key: object, value: Value) -> None:
        entries, number = self._entries, id(key)
        if number not in entries:
            entries[number] = (weakref.ref(key, lambda _: entries.pop(number, None)), value)

    def get(self, key: object) -> Value | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry else None


class _Name(NamedTuple):
    path: str
    # Whether a second run of it, outside any other such module, can begin a step.
    is_model: bool
    is_main: bool


class Running(NamedTuple):
    identity: int
    path: str
    in_model: bool
    # The backward pass that it was called from, or -1.
    graph_task: int
    frame: FrameKey


class _Stack(threading.local):
    def __init__(self) -> None:
        self.entries: list[Running] = []


class Modules:
    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._names: _ByIdentity[_Name] = _ByIdentity()
        # Not weak references: one on a parameter makes `torch.utils.swap_tensors` refuse it.
        self._owners: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        self.stack = _Stack()
        self._models_given = self._has_main_model = bool(models)
        for position, model in enumerate(models):
            self._name_tree(model, str(position) if len(models) > 1 else "", is_model=True)

    @property
    def current(self) -> Running | None:
        entries = self.forget_ended()
        return entries[-1] if entries else None

    def forget_ended(self) -> list[Running]:
        """No hook tells us of a forward that Ctrl-C has ended."""
        entries = self.stack.entries
        while entries and not is_running(entries[-1].frame):
            entries.pop()
        return entries

    def is_outermost(self, frame: FrameType) -> bool:
        """Returns whether the forward that starts in this frame was called outside any other module."""
        entries, key = self.stack.entries, key_of(frame)
        for depth, entry in enumerate(entries):
            if entry.frame == key:
                del entries[depth:]
                break
        return self.current is None

    def is_inner(self, module: nn.Module) -> bool:
        """Whether it is called by another, as far as can be told at no cost."""
        entries = self.stack.entries
        return bool(entries) and entries[0].identity != id(module)

    def enter(self, module: nn.Module, frame: FrameType) -> bool:
        """Returns whether this is an outermost forward of a model."""
        parent, name = self.current, self._names.get(module)
        if name is None and parent is None:
            name = self._adopt(module)
        path = name.path if name else parent.path if parent else ""
        was_in_model, is_model = bool(parent and parent.in_model), bool(name and name.is_model)
        graph_task = torch._C._current_graph_task_id()
        self.stack.entries.append(Running(id(module), path, was_in_model or is_model, graph_task, key_of(frame)))
        return is_model and not was_in_model and graph_task == -1

    def leave(self, module: nn.Module) -> None:
        # Compiled code can swallow either hook, so the two do not always pair up.
        entries = self.stack.entries
        for depth in reversed(range(len(entries))):
            if entries[depth].identity == id(module):
                del entries[depth:]
                return

    def path_in_model(self, module: nn.Module) -> str | None:
        """Empty for the model itself, whose class may have another name in another run. None if it has no name."""
        name = self._names.get(module)
        return None if name is None else "" if name.is_main else name.path

    def owner_of(self, parameter: torch.Tensor) -> str:
        reference, path = self._owners.get(id(parameter), (None, ""))
        module = reference() if reference else None
        return path if module is not None and any(own is parameter for own in module._parameters.values()) else ""

    def _adopt(self, root: nn.Module) -> _Name | None:
        is_model = not self._models_given and next(root.parameters(), None) is not None
        prefix = "" if is_model and not self._has_main_model else type(root).__name__
        self._has_main_model |= is_model
        self._name_tree(root, prefix, is_model)
        return self._names.get(root)

    def _name_tree(self, root: nn.Module, prefix: str, is_model: bool) -> None:
        for path, module in root.named_modules(prefix=prefix):
            path = path or type(root).__name__
            counts = is_model and (module is root or next(module.parameters(), None) is not None)
            self._names.setdefault(module, _Name(path, counts, module is root and not prefix))
            for parameter in module._parameters.values():
                if parameter is not None and not self.owner_of(parameter):
                    self._owners[id(parameter)] = (weakref.ref(module), path)
