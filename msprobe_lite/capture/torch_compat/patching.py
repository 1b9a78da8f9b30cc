"""Wraps a function of torch or of Python where no hook is offered."""

import functools
from collections.abc import Callable
from typing import Any

from msprobe_lite.capture.torch_compat.compiler import skip_own_frame


class Patch:
    """Routes each call of `owner.name` through `around(original, *args, **kwargs)`, until `remove`."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if (current := self._around) is None:
                return original(*args, **kwargs)
            return current(original, *args, **kwargs)

        skip_own_frame(wrapper)
        self._owner, self._name = owner, name
        # It is None if the owner inherits the function. A pybind11 class keeps the function in a descriptor.
        self._own_entry = vars(owner).get(name)
        # The compiler needs a constructor to be a static method.
        self._wrapper = staticmethod(wrapper) if name == "__new__" else wrapper
        self._around: Callable[..., Any] | None = around
        setattr(owner, name, self._wrapper)

    def remove(self) -> None:
        """Restore the original. If someone has wrapped our wrapper, that stays in place and only passes calls on."""
        self._around = None
        if vars(self._owner).get(self._name) is not self._wrapper:
            return
        if self._own_entry is None:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own_entry)
