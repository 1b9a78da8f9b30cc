"""Prints each dependency of pyproject.toml, and Ray, pinned to its lowest allowed version.

Torch is left out, because the environment brings its own CPU build.
"""

from pathlib import Path

import tomli
from packaging.requirements import Requirement

project = tomli.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
for line in project["dependencies"] + project["optional-dependencies"]["ray"]:
    requirement = Requirement(line)
    if [specifier.operator for specifier in requirement.specifier] != [">="]:
        raise SystemExit(f"pyproject.toml: `{line}` needs a floor, written as NAME>=VERSION")
    if requirement.name != "torch":
        print(line.replace(">=", "==", 1))
