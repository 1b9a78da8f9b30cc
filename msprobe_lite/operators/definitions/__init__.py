"""Defines each operator that needs more than the defaults, one family in a file. Importing it registers them all."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
