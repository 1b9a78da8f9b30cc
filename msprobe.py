"""`import msprobe` gives msprobe_lite, unless mindstudio-probe's package of that name is anywhere on `sys.path`."""

import importlib.machinery
import importlib.util
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from msprobe_lite import *  # noqa: F403


def _replace_this_module() -> None:
    specs = (importlib.machinery.PathFinder.find_spec(__name__, [entry]) for entry in sys.path)
    # A folder without an __init__.py has no loader, and is nobody's package.
    upstream = next((spec for spec in specs if spec and spec.loader and spec.submodule_search_locations), None)
    if upstream is None or upstream.loader is None:
        sys.modules[__name__] = importlib.import_module("msprobe_lite")
        return
    package = sys.modules[__name__] = importlib.util.module_from_spec(upstream)
    upstream.loader.exec_module(package)


_replace_this_module()
