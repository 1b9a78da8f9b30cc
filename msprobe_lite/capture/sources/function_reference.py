"""Runs the reference of a watched function on copies of a call's tensors, so that it changes nothing of the user's."""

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

from msprobe_lite.capture.kernel import Args, Kwargs
from msprobe_lite.errors import NotCapturable
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.codec.call import is_plain_value

_CONTAINERS = (dict, OrderedDict, list, set)


@dataclass(frozen=True)
class WatchedFunction:
    """The name and the reference of a function or module that was passed to `watch`."""

    name: str
    reference: Callable[..., Any]
    # What its rows are named after: `watch`, or the kind of kernel for which `bench` has registered the reference.
    kind: CallKind = CallKind.FUNCTION


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters and buffers by name."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


class ReferenceCall:
    """Names the tensors of one call, and calls the reference with other tensors in their places.

    Args:
        function: Has the reference.
        module: The watched module, or None for a function. Its state is named `self.weight` and so on.
        args: The call's positional arguments.
        kwargs: Its keyword arguments.
    """

    def __init__(self, function: WatchedFunction, module: nn.Module | None, args: Args, kwargs: Kwargs) -> None:
        self._reference, self._module = function.reference, module
        self._values, self._tree = tree_flatten((args, kwargs))
        # Whether the reference has run without hooks that the user has put on submodules.
        self.dropped_hooks = False
        # A tensor that is passed twice has one name.
        self.tensors: dict[str, Tensor] = {}
        # By position among the flattened arguments.
        self._tensor_names: dict[int, str] = {}
        for position, (name, value) in enumerate(zip(self._leaf_names(args, kwargs), self._values, strict=True)):
            if isinstance(value, Tensor):
                self._tensor_names[position], self._values[position] = self._add_tensor(name, value), None
        state = state_of(module) if module else {}
        self._state_names = {name: self._add_tensor(f"self.{name}", tensor) for name, tensor in state.items()}
        self.plain_values = [value for value in self._values if is_plain_value(value)]

    def require_immutable_arguments(self) -> None:
        """Raise NotCapturable for an argument that the reference could change, such as a cache object."""
        for value in self._values:
            if not (is_plain_value(value) or callable(value) or isinstance(value, torch.device | enum.Enum | slice)):
                raise NotCapturable(f"it is given a {type(value).__name__}, which its reference could change")

    def run(self, tensors: dict[str, Tensor], context: contextlib.AbstractContextManager[Any]) -> list[Any]:
        """Call the reference on these tensors inside `context`, and return its flattened result."""
        names = self._tensor_names
        values = [tensors[names[index]] if index in names else value for index, value in enumerate(self._values)]
        args, kwargs = tree_unflatten(values, self._tree)
        with context, _forbid_random_numbers():
            return tree_flatten(self._call(tensors, args, kwargs))[0]

    def _call(self, tensors: dict[str, Tensor], args: Args, kwargs: Kwargs) -> Any:
        cloner = ModuleCloner({name: tensors[label] for name, label in self._state_names.items()})
        try:
            if isinstance(self._reference, nn.Module):
                clone = cloner.clone(self._reference)
                if self._module is not None and clone.training != self._module.training:
                    clone.train(self._module.training)
                return clone(*args, **kwargs)
            own = [] if self._module is None else [cloner.clone(self._module)]
            argument_cloner = ModuleCloner({})
            others = (argument_cloner.clone(each) if isinstance(each, nn.Module) else each for each in args)
            return self._reference(*own, *others, **kwargs)
        finally:
            self.dropped_hooks |= cloner.dropped_hooks

    def _leaf_names(self, args: Args, kwargs: Kwargs) -> Iterator[str]:
        """Yield a name for each flattened argument, from the reference's signature where it has one."""
        names = []
        with contextlib.suppress(TypeError, ValueError):
            parameters = inspect.signature(getattr(self._reference, "forward", self._reference)).parameters.values()
            names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
        if self._module is not None and not isinstance(self._reference, nn.Module):
            names = names[1:]  # the first is the module
        names += [f"argument {position}" for position in range(len(names), len(args))]
        for name, value in (*zip(names, args, strict=False), *kwargs.items()):
            count = len(tree_flatten(value)[0])
            yield from [name] if count == 1 else (f"{name}[{position}]" for position in range(count))

    def _add_tensor(self, name: str, tensor: Tensor) -> str:
        """Return the name that the tensor has got: this one, or the one that it already had."""
        name = next((known for known, other in self.tensors.items() if other is tensor), name)
        self.tensors[name] = tensor
        return name


class ModuleCloner:
    """Clones modules so that they share nothing which a forward pass may change: attributes, weights or hooks.

    Args:
        state: The tensors to use as parameters and buffers, by name. Any others are cloned.
    """

    def __init__(self, state: dict[str, Tensor]) -> None:
        self._state = state
        self._clones: dict[int, Any] = {}
        self.dropped_hooks = False

    def clone(self, module: nn.Module, prefix: str = "") -> Any:
        """Return a clone of the module, whose state has names that start with `prefix`."""
        if id(module) in self._clones:
            return self._clones[id(module)]
        clone: Any = object.__new__(type(module))
        self._clones[id(module)] = clone
        own = {name: value for name, value in vars(module).items() if name not in ("forward", "_compiled_call_impl")}
        vars(clone).update(
            {name: copy.copy(value) if type(value) in _CONTAINERS else value for name, value in own.items()}
        )
        for table in (clone._parameters, clone._buffers):
            for name, tensor in table.items():
                if tensor is not None:
                    known = self._clones.get(id(tensor), self._state.get(prefix + name))
                    table[name] = self._clones[id(tensor)] = tensor.detach().clone() if known is None else known
        for name, child in clone._modules.items():
            clone._modules[name] = None if child is None else self.clone(child, f"{prefix}{name}.")
        for hooks in (clone._forward_pre_hooks, clone._forward_hooks, clone._backward_pre_hooks, clone._backward_hooks):
            # Torch's own hooks, such as weight normalisation, are part of what the module computes.
            for key in [key for key, hook in hooks.items() if not _defining_module(hook).startswith("torch.nn.utils")]:
                self.dropped_hooks |= bool(prefix) and not _defining_module(hooks[key]).startswith("msprobe_lite")
                del hooks[key]
        return clone


def _defining_module(hook: Any) -> str:
    return getattr(hook, "__module__", None) or ""


@contextlib.contextmanager
def _forbid_random_numbers() -> Iterator[None]:
    """Restore Python's and NumPy's generators and raise, if the block has used one. The replay guards torch's own."""
    numpy = sys.modules.get("numpy.random")
    python_state, numpy_state = random.getstate(), numpy.get_state() if numpy else ()
    try:
        yield
    finally:
        drew = random.getstate() != python_state or (numpy is not None and numpy.get_state()[2:] != numpy_state[2:])
        if drew:
            random.setstate(python_state)
            if numpy is not None:
                numpy.set_state(numpy_state)
    if drew:
        raise RuntimeError("it draws random numbers")
