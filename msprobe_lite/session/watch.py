"""Defines `watch`, which has a function or module checked against a reference in plain torch."""

import copy
import functools
import re
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch import nn
from torch.func import functional_call

from msprobe_lite.capture.kernel import Args, Kwargs
from msprobe_lite.capture.sampled_call import OnResult
from msprobe_lite.capture.sources.function import begin_watched, is_replaced, with_watch
from msprobe_lite.capture.sources.function_reference import WatchedFunction, state_of
from msprobe_lite.capture.torch_compat.compiler import is_compiling
from msprobe_lite.errors import MsprobeError

Watched = TypeVar("Watched", bound=Callable[..., Any])


@overload
def watch(fn_or_module: Watched, reference: Callable[..., Any], *, name: str | None = None) -> Watched: ...
@overload
def watch(*, reference: Callable[..., Any], name: str | None = None) -> Callable[[Watched], Watched]: ...
def watch(fn_or_module: Any = None, reference: Any = None, *, name: str | None = None) -> Any:
    """Check the results and gradients of a function or module against `reference`, while a session is attached.

    Args:
        fn_or_module: A function, for which a wrapper is returned, or a module, which is watched in place and returned.
            Without it, this is a decorator. A deep copy of a watched module is watched too, and a pickled one is not.
        reference: The same computation in plain torch, with the same arguments. For a module it is either a module
            whose parameters have the same names, or a function that takes the watched module first, as `forward` does.
        name: What reports call it, after `Watch.`; by default its own name.

    Raises:
        MsprobeError: The reference does not fit.

    Example:
        rms_norm = msprobe_lite.watch(triton_rms_norm, reference=plain_rms_norm)
    """
    if not callable(reference):
        raise MsprobeError("watch needs reference=, the plain-torch function or module to check against")
    if fn_or_module is None:
        return functools.partial(watch, reference=reference, name=name)
    if not callable(fn_or_module):
        raise MsprobeError(f"watch was given a {type(fn_or_module).__name__}; give a function or a torch.nn.Module")
    function = WatchedFunction(re.sub(r"\W+", "_", name or _own_name(fn_or_module)).strip("_") or "port", reference)
    if isinstance(fn_or_module, nn.Module):
        _require_same_state(fn_or_module, reference)
        _ModuleHooks(function).register(fn_or_module)
        return fn_or_module
    return with_watch(fn_or_module, function)


def _own_name(fn_or_module: Any) -> str:
    """Return the name of a function, of a module's class, or of the `autograd.Function` whose `apply` this is."""
    owner = getattr(fn_or_module, "__self__", None) if getattr(fn_or_module, "__name__", "") == "apply" else None
    return getattr(owner or fn_or_module, "__name__", type(fn_or_module).__name__)


def _require_same_state(module: nn.Module, reference: Any) -> None:
    if not isinstance(reference, nn.Module):
        return
    own = state_of(module)
    for name, parameter in reference.named_parameters():
        if name not in own or own[name].shape != parameter.shape:
            raise MsprobeError(
                f"the reference has a parameter `{name}` of shape {tuple(parameter.shape)}, which the watched module "
                "lacks; give reference= a function that takes the watched module first, and reads its weights"
            )


class _ModuleHooks:
    """Surrounds a module's forward pass, inside the user's own hooks."""

    def __init__(self, function: WatchedFunction) -> None:
        self._function = function
        # By thread.
        self._pending: dict[int, OnResult] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ModuleHooks":
        """Copy the reference, and leave out any call in progress."""
        return _ModuleHooks(copy.deepcopy(self._function, memo))

    def register(self, module: nn.Module) -> None:
        before = module.register_forward_pre_hook(self._before, with_kwargs=True)
        after = module.register_forward_hook(self._after, with_kwargs=True, prepend=True)
        for table in (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs):
            _omit_from_pickles(table, {before.id})
        for table in (module._forward_hooks, module._forward_hooks_with_kwargs):
            _omit_from_pickles(table, {after.id})

    def _before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if not is_compiling():
            self._pending.pop(threading.get_ident(), None)  # left by a forward pass that raised
            hooks = module._forward_pre_hooks
            if hooks[next(reversed(hooks))] != self._before:
                # A hook that was added later may change the inputs. From the next call on, ours runs after it.
                ours = next(key for key, hook in hooks.items() if hook == self._before)
                hooks[ours] = hooks.pop(ours)
            elif not is_replaced(self._function) and (finish := begin_watched(self._function, module, args, kwargs)):
                self._pending[threading.get_ident()] = finish

    def _after(self, module: nn.Module, args: Args, kwargs: Kwargs, result: Any) -> Any:
        if not is_compiling() and (finish := self._pending.pop(threading.get_ident(), None)):
            finish(result)
        if not is_replaced(self._function):
            return None
        if isinstance(reference := self._function.reference, nn.Module):
            state = {name: tensor for name, tensor in state_of(module).items() if name in state_of(reference)}
            return functional_call(reference.train(module.training), state, args, kwargs)
        return reference(module, *args, **kwargs)


def _omit_from_pickles(table: dict[int, Any], keys: set[int]) -> None:
    """Leave these entries out when one of a module's hook tables is pickled, so that it loads without this package.

    The table is changed in place, because the handles of the user's hooks refer to it. A deep copy keeps the entries.
    """
    keys = keys | vars(table).get("_omitted_keys", set())  # the module may be watched twice
    entries, table_id = weakref.proxy(table), id(table)

    def reduce(_protocol: int) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter([item for item in entries.items() if item[0] not in keys])

    def deepcopy(memo: dict[int, Any]) -> dict[int, Any]:
        duplicate: dict[int, Any] = OrderedDict()
        memo[table_id] = duplicate
        duplicate.update(copy.deepcopy(list(entries.items()), memo))
        _omit_from_pickles(duplicate, keys)
        return duplicate

    vars(table).update(_omitted_keys=keys, __reduce_ex__=reduce, __deepcopy__=deepcopy)
