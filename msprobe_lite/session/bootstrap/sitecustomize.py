"""Makes every Python process under `msprobe-lite run` attach once it has imported torch.

The launcher puts this folder on PYTHONPATH, so Python imports this module at start-up. That may be an interpreter
without msprobe_lite, so nothing of ours is imported before torch is.
"""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(name: str, folders: "list[str]", *, register: bool = False) -> "ModuleType | None":
    """Run the first module of that name in the folders, without importing any package around it."""
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    if register:
        sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _attach_after_torch(hooks: ModuleType) -> None:
    def attach() -> None:
        try:
            module = "diagnose.process" if "MSPROBE_DIAGNOSIS" in os.environ else "session.attach"
            importlib.import_module(f"msprobe_lite.{module}").attach_launched()
        except Exception as error:
            print(f"msprobe_lite: process {os.getpid()} ({sys.executable}) is not checked: {error}", file=sys.stderr)
            hooks.log_process("unchecked", f"({sys.executable}) is not checked: {error}")

    sys.meta_path.insert(0, hooks.TorchImportHook(attach))
    hooks.log_process("started")
    os.register_at_fork(after_in_child=lambda: hooks.log_process("started"))


if __name__ == "sitecustomize":
    _hooks = _load("startup_hooks", [os.path.dirname(_HERE)]) if "MSPROBE_LAUNCHED_JOB" in os.environ else None
    if _hooks:
        _attach_after_torch(_hooks)
    # The user's own, which Python would have imported if ours were not on the path.
    _load("sitecustomize", [entry for entry in sys.path if os.path.abspath(entry) != _HERE], register=True)
