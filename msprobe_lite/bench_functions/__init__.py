"""References for the operators that stock torch cannot run in fp64 on every device. One family a file."""

import importlib
import pkgutil

from msprobe_lite.bench_functions.registry import NotModelled, Partly, Reference, Unspecified, bench, reference_for

__all__ = ["NotModelled", "Partly", "Reference", "Unspecified", "bench", "reference_for"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
