"""Names modules and their tensors in a way that is the same for two implementations of one model."""

import dataclasses
import inspect
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from torch import Tensor, nn

from msprobe_lite.util.interrupts import is_from_signal_handler
from msprobe_lite.util.secrets import may_name_a_secret

# Where DDP, FSDP, `torch.compile` and the checkpoint wrapper keep the module that they wrap.
_WRAPPER_ATTRIBUTES = ("module", "_fsdp_wrapped_module", "_orig_mod", "_checkpoint_wrapped_module")
_SETTING_TYPES = (bool, int, float, str)
_MAX_TENSORS, _MAX_ITEMS, _MAX_DEPTH = 16, 64, 3
_MAX_SETTINGS, _MAX_SETTING_CHARACTERS, _MAX_SETTING_ITEMS = 32, 60, 6


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside any wrappers such as DDP."""
    while len(module._modules) == 1:
        ((name, inner),) = module._modules.items()
        if name not in _WRAPPER_ATTRIBUTES or inner is None:
            break
        module = inner
    return module


def unwrapped_path(path: str) -> str:
    """Return a module's path without the names that wrappers add."""
    return ".".join(name for name in path.split(".") if name and name not in _WRAPPER_ATTRIBUTES)


def class_name(module: nn.Module) -> str:
    """Return the name of the module's class, as it was before `fully_shard` replaced that class."""
    return type(module).__name__.removeprefix("FSDP")


def forward_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `forward` by name, in the order of its signature, however they were passed."""
    module_class: Any = type(module)
    names = _parameter_names(module_class)
    given = {names[at] if at < len(names) else f"args[{at}]": value for at, value in enumerate(args)} | kwargs
    return {name: given[name] for name in names if name in given} | given if kwargs else given


@lru_cache(maxsize=1024)
def _parameter_names(module_class: Any) -> tuple[str, ...]:
    try:
        parameters = list(inspect.signature(module_class.forward).parameters.values())[1:]
    except (AttributeError, TypeError, ValueError) as error:  # a scripted module has no signature
        if is_from_signal_handler(error):
            raise
        return ()
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def settings_of(module: nn.Module, arguments: dict[str, Any]) -> dict[str, str]:
    """Return the `repr` of the public arguments and attributes that are numbers, strings or short tuples of them."""
    settings = (
        (name, repr(value)[:_MAX_SETTING_CHARACTERS])
        for name, value in (*arguments.items(), *vars(module).items())
        if name[:1] != "_" and _is_setting(value) and not (isinstance(value, str | tuple) and may_name_a_secret(name))
    )
    return dict(islice(settings, _MAX_SETTINGS))


def _is_setting(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) <= _MAX_SETTING_ITEMS and all(type(item) in _SETTING_TYPES for item in value)
    return type(value) in _SETTING_TYPES


def labelled_tensors(named: dict[str, Any], limit: int = _MAX_TENSORS) -> list[tuple[str, Tensor]]:
    """Return the first tensors in nested sequences, dicts and dataclasses, with labels such as `output.logits`."""
    return list(islice((found for item in named.items() for found in _tensors_under(*item, _MAX_DEPTH)), limit))


def _tensors_under(label: str, value: Any, depth: int) -> Iterator[tuple[str, Tensor]]:
    items: Any = ()
    if isinstance(value, Tensor):
        yield label, value
    elif isinstance(value, tuple | list):
        items = ((f"{label}[{at}]", item) for at, item in enumerate(value))
    elif isinstance(value, dict):
        items = ((f"{label}.{key}", item) for key, item in value.items() if isinstance(key, str | int))
    elif dataclasses.is_dataclass(value):
        items = ((f"{label}.{name}", item) for name, item in getattr(value, "__dict__", {}).items())
    for name, item in islice(items, _MAX_ITEMS if depth else 0):
        yield from _tensors_under(name, item, depth - 1)
