"""Calls back when an optional module has been imported, without importing it."""

import contextlib
import importlib.util
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any


class ImportHook:
    """Passes a module to `callback` now if it is loaded, or else right after it has been imported, until `remove`.

    An exception in the callback goes to `on_error`, so that it cannot fail the user's import.
    """

    def __init__(
        self, name: str, callback: Callable[[ModuleType], None], on_error: Callable[[str, Exception], None]
    ) -> None:
        self._on_error = on_error
        self._name, self._searching = name, threading.local()
        self._callback: Callable[[ModuleType], None] | None = callback
        if (module := sys.modules.get(name)) is not None:
            self._call_back(module)
        else:
            sys.meta_path.insert(0, self)

    def remove(self) -> None:
        """Stop waiting for the import."""
        self._callback = None
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Return the spec that the other finders have for the module, with its loader wrapped."""
        if name != self._name or getattr(self._searching, "is_on", False):
            return None
        self._searching.is_on = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.is_on = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self._call_back(module)

            spec.loader.exec_module = execute_and_call_back
        return spec

    def _call_back(self, module: ModuleType) -> None:
        try:
            if self._callback is not None:
                self._callback(module)
        except Exception as error:
            self._on_error(f"patching {self._name}", error)
