"""docs/reference.md lists every public name, option and flag."""

import inspect
import re

import pytest
from helpers.files import ROOT
from helpers.processes import run

import msprobe_lite
from msprobe_lite import testing

pytestmark = pytest.mark.e2e


def test_the_manual_lists_the_whole_public_surface():
    listed = set(re.findall(r"[\w-]+", (ROOT / "docs" / "reference.md").read_text()))
    names = {*msprobe_lite.__all__, *testing.__all__, *inspect.signature(msprobe_lite.attach).parameters}
    for kind in (msprobe_lite.Session, msprobe_lite.Summary, msprobe_lite.Finding, testing.Fault):
        names |= {name for name in dir(kind) if not name.startswith("_")}
    commands = ("demo", "run", "certs", "check", "ask", "report", "diff", "repro", "sweep", "prune")
    for command in (["msprobe-server"], *(["msprobe-lite", name] for name in commands)):
        names |= set(re.findall(r"--[a-z-]+", run(*command, "--help").stdout.partition("Options:")[2]))
    assert names - listed == set()
