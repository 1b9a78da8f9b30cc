"""Names for a module and its tensors that two ports of one model will share."""

import dataclasses
import inspect
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from torch import Tensor, nn

from msprobe_lite.util.interrupts import is_users

# Where DDP, FSDP, `torch.compile` and the checkpoint wrapper keep the module that they wrap.
_WRAPPED = ("module", "_fsdp_wrapped_module", "_orig_mod", "_checkpoint_wrapped_module")
_PLAIN = (bool, int, float, str)
_MOST_TENSORS, _MOST_ITEMS, _DEEPEST = 16, 64, 3
_MOST_SETTINGS, _LONGEST_SETTING = 32, 60


def unwrapped(module: nn.Module) -> nn.Module:
    while len(module._modules) == 1:
        ((name, inner),) = module._modules.items()
        if name not in _WRAPPED or inner is None:
            break
        module = inner
    return module


def bare_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part and part not in _WRAPPED)


def kind_of(module: nn.Module) -> str:
    return type(module).__name__.removeprefix("FSDP")


def by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """In the order of the signature, however they were passed."""
    kind: Any = type(module)
    names = _argument_names(kind)
    given = {names[at] if at < len(names) else f"args[{at}]": value for at, value in enumerate(args)} | kwargs
    return {name: given[name] for name in names if name in given} | given if kwargs else given


@lru_cache(maxsize=1024)
def _argument_names(kind: Any) -> tuple[str, ...]:
    try:
        parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    except (AttributeError, TypeError, ValueError) as error:  # a scripted module has none
        if is_users(error):
            raise
        return ()
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def settings_of(module: nn.Module, arguments: dict[str, Any]) -> dict[str, str]:
    plain = (
        (name, repr(value)[:_LONGEST_SETTING])
        for name, value in (*arguments.items(), *vars(module).items())
        if name[:1] != "_" and (type(value) in _PLAIN or (type(value) is tuple and _is_short(value)))
    )
    return dict(islice(plain, _MOST_SETTINGS))


def _is_short(values: tuple[Any, ...]) -> bool:
    return len(values) <= 6 and all(type(value) in _PLAIN for value in values)


def labelled_tensors(named: dict[str, Any]) -> list[tuple[str, Tensor]]:
    return list(islice((found for item in named.items() for found in _tensors(*item, _DEEPEST)), _MOST_TENSORS))


def _tensors(label: str, value: Any, depth: int) -> Iterator[tuple[str, Tensor]]:
    items: Any = ()
    if isinstance(value, Tensor):
        yield label, value
    elif isinstance(value, tuple | list):
        items = ((f"{label}[{at}]", item) for at, item in enumerate(value))
    elif isinstance(value, dict):
        items = ((f"{label}.{key}", item) for key, item in value.items() if isinstance(key, str | int))
    elif dataclasses.is_dataclass(value):
        items = ((f"{label}.{name}", item) for name, item in getattr(value, "__dict__", {}).items())
    for name, item in islice(items, _MOST_ITEMS if depth else 0):
        yield from _tensors(name, item, depth - 1)
