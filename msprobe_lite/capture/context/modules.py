"""Names the user's modules, and tracks which of them are running on each thread."""

import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

from msprobe_lite.capture.context import framework_models
from msprobe_lite.capture.context.frames import FrameKey, frame_key, is_running
from msprobe_lite.capture.torch_compat.state import NO_GRAPH_TASK, graph_task_id

_thread = threading.local()


def disable_capture_on_thread() -> None:
    """Ignore the modules and watched functions that the calling thread runs from now on."""
    _thread.is_disabled = True


def is_capture_disabled() -> bool:
    """Return whether the calling thread has called `disable_capture_on_thread`."""
    return hasattr(_thread, "is_disabled")


class _ModuleName(NamedTuple):
    path: str
    # A second run of it, outside any other model, can begin a step.
    is_model: bool
    is_main_model: bool
    # Its callback removes the name when the module is freed, before another object can get the same id.
    reference: weakref.ref[nn.Module]


class RunningModule(NamedTuple):
    """A module whose forward pass has started and not ended."""

    module_id: int
    path: str
    in_model: bool
    # The backward pass that it was called from, or NO_GRAPH_TASK.
    graph_task: int
    frame: FrameKey


class _Stack(threading.local):
    def __init__(self) -> None:
        self.entries: list[RunningModule] = []


class ModuleStack:
    """Keeps the path of each module, and a stack of running modules for each thread. It keeps no module alive.

    Args:
        models: Their modules are named now. Without any, modules are named from the outermost one that runs.
    """

    def __init__(self, models: Sequence[nn.Module]) -> None:
        # By id, because a module may define `__eq__`. Torch's WeakIdKeyDictionary is too slow for a module hook.
        self._names: dict[int, _ModuleName] = {}
        # By the parameter's id. A weak reference to a parameter would make `torch.utils.swap_tensors` refuse it.
        self._owners: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        # By id, the tensors that an optimizer has in place of the parameters.
        self._master_weights: dict[int, tuple[weakref.ref[torch.Tensor], str]] = {}
        # The place of each path in its model, in the order of definition.
        self._positions: dict[str, int] = {}
        # For each model that has run in chunks, its prefix and the paths of its layers so far.
        self._chunked_models: list[tuple[str, set[str]]] = []
        self.stack = _Stack()
        self._models_given, self._has_main_model = bool(models), False
        self.add_models(models)

    def add_models(self, models: Sequence[nn.Module]) -> None:
        """Name the modules of these models. A name that a module has got by running outside any model is replaced."""
        is_new = [(name := self._names.get(id(model))) is None or not name.is_model for model in models]
        if not any(is_new):
            return
        is_one_model = len(models) == 1 or _are_chunks_of_one_model(models)
        prefix = _class_name(models[0]) if self._has_main_model else ""
        for model in compress(models, is_new):
            for module in model.modules():
                self._names.pop(id(module), None)
        for position, model in compress(enumerate(models), is_new):
            self._name_tree(model, prefix if is_one_model else str(position), is_model=True)
        self._has_main_model = True

    @property
    def current(self) -> RunningModule | None:
        """The innermost module that is running on this thread."""
        entries = self.drop_ended()
        return entries[-1] if entries else None

    def drop_ended(self) -> list[RunningModule]:
        """Drop the modules that Ctrl-C has ended, which no hook reports, and return the rest."""
        entries = self.stack.entries
        while entries and not is_running(entries[-1].frame):
            entries.pop()
        return entries

    def is_outermost(self, frame: FrameType) -> bool:
        """Return whether the forward pass that starts in this frame was called outside any other module."""
        entries, key = self.stack.entries, frame_key(frame)
        for depth, entry in enumerate(entries):
            if entry.frame == key:  # that frame has ended, and this one has its address
                del entries[depth:]
                break
        return self.current is None

    def is_inner(self, module: nn.Module) -> bool:
        """Return whether another module has called this one. This is fast, but may be wrong after Ctrl-C."""
        entries = self.stack.entries
        return bool(entries) and entries[0].module_id != id(module)

    def enter(self, module: nn.Module, frame: FrameType) -> bool:
        """Push a module, and return whether this is an outermost forward pass of a model."""
        parent, name = self.current, self._names.get(id(module))
        if name is None and parent is None:
            name = self._name_new_root(module)
        path = name.path if name else parent.path if parent else ""
        if name and parent and path != parent.path and not path.startswith(f"{parent.path}."):
            path = self._path_as_child(parent, module) or path
        was_in_model, is_model = bool(parent and parent.in_model), bool(name and name.is_model)
        graph_task = graph_task_id()
        running = RunningModule(id(module), path, was_in_model or is_model, graph_task, frame_key(frame))
        self.stack.entries.append(running)
        return is_model and not was_in_model and graph_task == NO_GRAPH_TASK

    def enter_callers_of(self, frame: FrameType) -> None:
        """Push the modules that are running around `frame`, whose starts have only been counted.

        Args:
            frame: The frame that calls a module's hooks. Its own module is not pushed.
        """
        running, callers = {entry.frame for entry in self.drop_ended()}, []
        caller = frame.f_back
        while caller is not None and frame_key(caller) not in running:
            if caller.f_code is frame.f_code:
                callers.append(caller)
            caller = caller.f_back
        for caller in reversed(callers):
            self.enter(caller.f_locals["self"], caller)

    def leave(self, module: nn.Module) -> None:
        """Pop a module and all above it. Compiled code can skip either hook, so the calls do not always pair up."""
        entries = self.stack.entries
        for depth in reversed(range(len(entries))):
            if entries[depth].module_id == id(module):
                del entries[depth:]
                return

    def path_of(self, module: nn.Module) -> str:
        """Return a module's path, or an empty string if it has none."""
        return name.path if (name := self._names.get(id(module))) else ""

    def class_name(self, path: str) -> str:
        """Return the name of the class of the module with this path, or an empty string. This is slow."""
        modules = (name.reference() for name in [*self._names.values()] if name.path == path)
        return next((type(module).__name__ for module in modules if module is not None), "")

    def path_in_model(self, module: nn.Module) -> str | None:
        """Return a module's path, or None if it has none.

        The path of the model itself is empty here, because its class may have another name in another run.
        """
        name = self._names.get(id(module))
        return None if name is None else "" if name.is_main_model else name.path

    def owner_of(self, parameter: torch.Tensor) -> str:
        """Return the path of the module that holds a parameter or has it as a master weight, or an empty string."""
        if (master := self._master_weights.get(id(parameter))) and master[0]() is parameter:
            return master[1]
        reference, path = self._owners.get(id(parameter), (None, ""))
        module = reference() if reference else None
        return path if module is not None and any(own is parameter for own in module._parameters.values()) else ""

    def add_master_weights(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Give each master weight the owner of the parameter that it is paired with."""
        for parameter, master in pairs:
            self._master_weights[id(master)] = weakref.ref(master), self.owner_of(parameter)

    def last_in_model(self, paths: Iterable[str]) -> str:
        """Return the path that comes last in the model, or an empty string if there is none."""
        return max(paths, key=lambda path: self._positions.get(path, -1), default="")

    def _path_as_child(self, parent: RunningModule, module: nn.Module) -> str:
        """Return the path under its running parent of a module that several layers share, or an empty string."""
        name = self._names.get(parent.module_id)
        holder = name.reference() if name and not name.is_main_model else None
        children = holder._modules.items() if holder is not None else ()
        return next((f"{parent.path}.{key}" for key, child in children if child is module), "")

    def _name_new_root(self, root: nn.Module) -> _ModuleName | None:
        is_model = not self._models_given and next(root.parameters(), None) is not None
        prefix = "" if is_model and not self._has_main_model else _class_name(root)
        self._has_main_model |= is_model
        if framework_models.is_chunk(root):
            prefix = self._prefix_of_chunk(root, prefix)
        self._name_tree(root, prefix, is_model)
        return self._names.get(id(root))

    def _prefix_of_chunk(self, chunk: nn.Module, new_prefix: str) -> str:
        """Return the prefix of the first model that lacks the chunk's layers, or else begin a new model."""
        layers = framework_models.layer_paths(chunk)
        for prefix, known in self._chunked_models:
            if known.isdisjoint(layers):
                known.update(layers)
                return prefix
        self._chunked_models.append((new_prefix, layers))
        return new_prefix

    def _name_tree(self, root: nn.Module, prefix: str, is_model: bool) -> None:
        for path_in_model, module in framework_models.named_modules(root, prefix):
            path = path_in_model or _class_name(root)
            self._positions.setdefault(path, len(self._positions))
            can_begin_step = is_model and (module is root or next(module.parameters(), None) is not None)
            # `pop` is given the dead reference as its default.
            reference = weakref.ref(module, partial(self._names.pop, id(module)))
            self._names.setdefault(id(module), _ModuleName(path, can_begin_step, not path_in_model, reference))
            for parameter in module._parameters.values():
                if parameter is not None and not self.owner_of(parameter):
                    self._owners[id(parameter)] = (weakref.ref(module), path)


def _class_name(model: nn.Module) -> str:
    return type(framework_models.without_wrappers(model)).__name__


def _are_chunks_of_one_model(models: Sequence[nn.Module]) -> bool:
    if not all(map(framework_models.is_chunk, models)):
        return False
    layers = [path for model in models for path in framework_models.layer_paths(model)]
    return len(layers) == len(set(layers))
