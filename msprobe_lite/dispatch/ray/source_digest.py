"""Hashes the source of a user's bench module, so that the server and a Ray node can compare their copies."""

import hashlib
import importlib.util
import os
import sys
from pathlib import Path


def source_digest(module: str) -> str:
    """Return a hash of the source of a module, a package or a `.py` file, or "" if it cannot be found."""
    try:
        files = [Path(module)] if module.endswith(".py") else _source_files(module)
        return "".join(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
    except (ImportError, OSError, ValueError):
        return ""


def _source_files(module: str) -> list[Path]:
    if os.getcwd() not in sys.path:  # the checker looks there too
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(module)
    if spec and spec.submodule_search_locations:
        return [path for folder in spec.submodule_search_locations for path in sorted(Path(folder).rglob("*.py"))]
    return [Path(spec.origin)] if spec and spec.origin else []
