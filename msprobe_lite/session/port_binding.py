"""Calls a port's original with the arguments that the port was given."""

import contextlib
import copy
import enum
import inspect
import random
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from msprobe_lite.capture.staging import Unrecordable
from msprobe_lite.records.call_codec import is_plain_value

_CONTAINERS = (dict, OrderedDict, list, set)

Forward = contextlib.AbstractContextManager[Any]


@dataclass(frozen=True)
class Port:
    name: str
    reference: Callable[..., Any]


def state_of(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


class _StandIns:
    """Copies of modules that share nothing which a forward may change: attributes, weights, or the user's hooks."""

    def __init__(self, state: dict[str, Tensor]) -> None:
        self._state = state
        self._copies: dict[int, Any] = {}
        self.left_out_hooks = False

    def of(self, module: nn.Module, prefix: str = "") -> Any:
        if id(module) in self._copies:
            return self._copies[id(module)]
        twin: Any = object.__new__(type(module))
        self._copies[id(module)] = twin
        own = {name: value for name, value in vars(module).items() if name not in ("forward", "_compiled_call_impl")}
        vars(twin).update(
            {name: copy.copy(value) if type(value) in _CONTAINERS else value for name, value in own.items()}
        )
        for table in (twin._parameters, twin._buffers):
            for name, tensor in table.items():
                if tensor is not None:
                    known = self._copies.get(id(tensor), self._state.get(prefix + name))
                    table[name] = self._copies[id(tensor)] = tensor.detach().clone() if known is None else known
        for name, part in twin._modules.items():
            twin._modules[name] = None if part is None else self.of(part, f"{prefix}{name}.")
        for hooks in (twin._forward_pre_hooks, twin._forward_hooks, twin._backward_pre_hooks, twin._backward_hooks):
            # Torch's own, such as weight normalisation, are part of what the module computes.
            for key in [key for key, hook in hooks.items() if not _home_of(hook).startswith("torch.nn.utils")]:
                self.left_out_hooks |= bool(prefix) and not _home_of(hooks[key]).startswith("msprobe_lite")
                del hooks[key]
        return twin


def _home_of(hook: Any) -> str:
    return getattr(hook, "__module__", None) or ""


@contextlib.contextmanager
def _drawing_nothing() -> Iterator[None]:
    """Torch's own generators are guarded where the operators run."""
    numpy = sys.modules.get("numpy.random")
    own, theirs = random.getstate(), numpy.get_state() if numpy else ()
    try:
        yield
    finally:
        drew = random.getstate() != own or (numpy is not None and numpy.get_state()[2:] != theirs[2:])
        if drew:
            random.setstate(own)
            if numpy is not None:
                numpy.set_state(theirs)
    if drew:
        raise RuntimeError("it draws random numbers")


class Binding:
    """Names the tensors of a call, and calls the original with others in their places."""

    def __init__(self, port: Port, module: nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._reference, self._module = port.reference, module
        self._values, self._tree = tree_flatten((args, kwargs))
        self.left_out_hooks = False
        self._slots: dict[int, str] = {}
        self.tensors: dict[str, Tensor] = {}
        for position, (name, value) in enumerate(zip(self._names(args, kwargs), self._values, strict=True)):
            if isinstance(value, Tensor):
                self._slots[position], self._values[position] = self._name_once(name, value), None
        state = state_of(module) if module else {}
        self._state = {name: self._name_once(f"self.{name}", tensor) for name, tensor in state.items()}
        self.settings = [value for value in self._values if is_plain_value(value)]

    def require_harmless(self) -> None:
        for value in self._values:
            if not (is_plain_value(value) or callable(value) or isinstance(value, torch.device | enum.Enum | slice)):
                raise Unrecordable(f"it is given a {type(value).__name__}, which its reference could change")

    def outputs(self, tensors: dict[str, Tensor], forward: Forward) -> list[Any]:
        values = [tensors[self._slots[n]] if n in self._slots else value for n, value in enumerate(self._values)]
        args, kwargs = tree_unflatten(values, self._tree)
        with forward, _drawing_nothing():
            return tree_flatten(self._call(tensors, args, kwargs))[0]

    def _call(self, tensors: dict[str, Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        original, state = self._reference, {name: tensors[label] for name, label in self._state.items()}
        stand_ins = _StandIns(state)
        try:
            if isinstance(original, nn.Module):
                twin = stand_ins.of(original)
                if self._module is not None and twin.training != self._module.training:
                    twin.train(self._module.training)
                return twin(*args, **kwargs)
            own = [] if self._module is None else [stand_ins.of(self._module)]
            others = _StandIns({})
            return original(
                *own, *(others.of(each) if isinstance(each, nn.Module) else each for each in args), **kwargs
            )
        finally:
            self.left_out_hooks |= stand_ins.left_out_hooks

    def _names(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[str]:
        is_module, names = isinstance(self._reference, nn.Module), []
        with contextlib.suppress(TypeError, ValueError):
            parameters = inspect.signature(getattr(self._reference, "forward", self._reference)).parameters.values()
            names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
            names = names[self._module is not None and not is_module :]
        names += [f"argument {position}" for position in range(len(names), len(args))]
        for name, value in (*zip(names, args, strict=False), *kwargs.items()):
            count = len(tree_flatten(value)[0])
            yield from [name] if count == 1 else (f"{name}[{position}]" for position in range(count))

    def _name_once(self, name: str, tensor: Tensor) -> str:
        name = next((known for known, other in self.tensors.items() if other is tensor), name)
        self.tensors[name] = tensor
        return name
