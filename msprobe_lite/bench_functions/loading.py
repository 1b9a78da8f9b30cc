"""Loads the user's own references. Only whoever starts a judge chooses them; a client cannot."""

import importlib
import sys
from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path

from msprobe_lite.bench_functions.registry import REFERENCES

ENTRY_POINT = "msprobe_lite.bench"


class CannotLoad(Exception):
    """The message names the module, the cause and the way out."""


def load_references(modules: Iterable[str]) -> None:
    """Each is a module's name, or the path of its file. Those that installed packages announce are loaded too."""
    for entry in entry_points(group=ENTRY_POINT):
        _load(entry.module, f"the entry point {entry.name!r} of {ENTRY_POINT}", "mend or uninstall its package")
    for module in modules:
        name = module
        if module.endswith(".py"):
            sys.path.append(str(Path(module).parent))
            name = Path(module).stem
        known, is_new = len(REFERENCES), name not in sys.modules
        _load(name, f"the bench module {module}", "check --bench-module")
        found = getattr(sys.modules[name], "__file__", None) or "a built-in module"
        if module.endswith(".py") and Path(found).resolve() != Path(module).resolve():
            raise CannotLoad(f"the bench module {module} has the name of {found}; rename it")
        if is_new and len(REFERENCES) == known:
            raise CannotLoad(f"the bench module {module} registers nothing; put @msprobe.bench on its functions")


def users_modules() -> tuple[str, ...]:
    """The modules of this process that have registered a reference, but for its script, which cannot be run twice."""
    names = {getattr(reference.function, "__module__", None) or "" for reference in REFERENCES.values()}
    others = (name for name in names if name.partition(".")[0] not in ("msprobe_lite", "functools", "__main__"))
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in others}
    return tuple(sorted(_address(name, Path(file)) for name, file in files.items() if file and name != "__mp_main__"))


def _address(name: str, file: Path) -> str:
    return str(file.absolute()) if file.name == f"{name}.py" else name


def _load(name: str, what: str, advice: str) -> None:
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        cause = str(error).strip().partition("\n")[0]
        raise CannotLoad(f"cannot load {what} ({type(error).__name__}: {cause}); {advice}") from None
