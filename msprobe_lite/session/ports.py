"""`watch`, which has a ported function or module judged against its plain-torch original."""

import functools
import re
import threading
from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch import nn

from msprobe_lite.capture.compiler import is_compiling
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.session import attaching
from msprobe_lite.session.port_binding import Port, state_of
from msprobe_lite.session.port_calls import PortCall

Ported = TypeVar("Ported", bound=Callable[..., Any])


@overload
def watch(fn_or_module: Ported, reference: Callable[..., Any], *, name: str | None = None) -> Ported: ...
@overload
def watch(*, reference: Callable[..., Any], name: str | None = None) -> Callable[[Ported], Ported]: ...
def watch(fn_or_module: Any = None, reference: Any = None, *, name: str | None = None) -> Any:
    """While a session is attached, judges the results and gradients of a port against those of `reference`.

    Args:
        fn_or_module: A function, for which a wrapper is returned, or a module, which is watched in place and returned.
            Without it, this is a decorator.
        reference: The original in plain torch, which takes the same arguments. For a module it is either a module whose
            parameters have the same names, or a function that takes the watched module first, as a `forward` does.
        name: What reports call it, after `Watch.`; by default its own name.

    Raises:
        MsprobeError: The reference does not fit.
    """
    if not callable(reference):
        raise MsprobeError("watch needs reference=, the plain-torch function or module to judge against")
    if fn_or_module is None:
        return functools.partial(watch, reference=reference, name=name)
    if not callable(fn_or_module):
        raise MsprobeError(f"watch was given a {type(fn_or_module).__name__}; give a function or a torch.nn.Module")
    owner = getattr(fn_or_module, "__self__", None) if getattr(fn_or_module, "__name__", "") == "apply" else None
    own_name = getattr(owner or fn_or_module, "__name__", type(fn_or_module).__name__)
    port = Port(re.sub(r"\W+", "_", name or own_name).strip("_") or "port", reference)
    if isinstance(fn_or_module, nn.Module):
        _require_same_state(fn_or_module, reference)
        hooks = _ModuleHooks(port)
        fn_or_module.register_forward_pre_hook(hooks.before, with_kwargs=True)
        fn_or_module.register_forward_hook(hooks.after, with_kwargs=True, prepend=True)
        return fn_or_module

    @functools.wraps(fn_or_module, updated=())
    def watched(*args: Any, **kwargs: Any) -> Any:
        call = None if is_compiling() else _begin(port, None, args, kwargs)
        result = fn_or_module(*args, **kwargs)
        if call is not None:
            call.end(result)
        return result

    return watched


def _begin(port: Port, module: nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PortCall | None:
    session = attaching.current_session()
    return session._begin_port_call(port, module, args, kwargs) if session else None


class _ModuleHooks:
    def __init__(self, port: Port) -> None:
        self._port = port
        self._calls: dict[int, PortCall] = {}

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_compiling():
            self._calls.pop(threading.get_ident(), None)  # left by a forward that raised
            hooks = module._forward_pre_hooks
            if hooks[next(reversed(hooks))] != self.before:
                # A hook that was added later may change the inputs. From the next call on, we follow it.
                ours = next(key for key, hook in hooks.items() if hook == self.before)
                hooks[ours] = hooks.pop(ours)
            elif call := _begin(self._port, module, args, kwargs):
                self._calls[threading.get_ident()] = call

    def after(self, _module: nn.Module, _args: Any, _kwargs: Any, result: Any) -> None:
        if not is_compiling() and (call := self._calls.pop(threading.get_ident(), None)):
            call.end(result)

    def __reduce__(self) -> tuple[Any, ...]:
        """Hooks are copied and saved with their module, and a call in progress cannot be."""
        return _ModuleHooks, (self._port,)


def _require_same_state(module: nn.Module, reference: Any) -> None:
    if not isinstance(reference, nn.Module):
        return
    own = state_of(module)
    for name, parameter in reference.named_parameters():
        if name not in own or own[name].shape != parameter.shape:
            raise MsprobeError(
                f"the reference has a parameter `{name}` of shape {tuple(parameter.shape)}, and the watched module has "
                "not; give reference= a function that takes the watched module first, and reads its weights"
            )
