"""Calls a port's original with the arguments that the port was given."""

import contextlib
import enum
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from msprobe_lite.capture.snapshots import Unrecordable
from msprobe_lite.records.call_codec import is_plain_value

Forward = contextlib.AbstractContextManager[Any]


@dataclass(frozen=True)
class Port:
    name: str
    reference: Callable[..., Any]


def state_of(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


class _AsForward(nn.Module):
    """Lets `functional_call` swap the weights that a plain function reads from a module."""

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        super().__init__()
        self.function, self.module = function, module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module, *args, **kwargs)


class Binding:
    """Names the tensors of a call, and calls the original with others in their places."""

    def __init__(self, port: Port, module: nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._reference, self._module = port.reference, module
        self._values, self._tree = tree_flatten((args, kwargs))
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
        with forward:
            return tree_flatten(self._call(tensors, args, kwargs))[0]

    def _call(self, tensors: dict[str, Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        original, state = self._reference, {name: tensors[label] for name, label in self._state.items()}
        if isinstance(original, nn.Module):
            # Copies, even of what it has alone, so that its running statistics stay as they are.
            state = {name: state.get(name, own.detach().clone()) for name, own in state_of(original).items()}
            with _training(original, (self._module or original).training):
                return torch.func.functional_call(original, state, args, kwargs)
        if self._module is None:
            return original(*args, **kwargs)
        state = {f"module.{name}": tensor for name, tensor in state.items()}
        return torch.func.functional_call(_AsForward(original, self._module), state, args, kwargs)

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


@contextlib.contextmanager
def _training(module: nn.Module, training: bool) -> Iterator[None]:
    before = [(part, part.training) for part in module.modules()]
    if module.training != training:
        module.train(training)
    try:
        yield
    finally:
        for part, was_training in before:
            part.training = was_training
