"""The manual's offline recipe follows pyproject.toml."""

import shlex

import tomli
from helpers.files import ROOT
from packaging.requirements import Requirement


def test_the_offline_recipe_downloads_every_dependency_but_torch():
    manual = (ROOT / "docs" / "install.md").read_text(encoding="utf-8").replace("\\\n", " ")
    (command,) = [line for line in manual.splitlines() if line.startswith("pip download")]
    dependencies = tomli.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    needed = {Requirement(line).name for line in dependencies} - {"torch"}
    assert needed - {word.partition("[")[0] for word in shlex.split(command)} == set()
