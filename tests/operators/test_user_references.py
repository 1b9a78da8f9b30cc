"""Tests how a server loads the user's references, and the examples that show them."""

import pytest
import torch
from helpers.commands import assert_one_line
from helpers.files import ROOT
from helpers.processes import ServerProcess, run

import msprobe_lite as msprobe

pytestmark = pytest.mark.e2e

EXAMPLES = ROOT / "examples" / "own_kernels"
REFERENCE = 'import msprobe\n\n@msprobe.bench("tests::{0}")\ndef reference(x, factor=2.0):\n    return factor * x\n'

LIBRARY = torch.library.Library("tests", "FRAGMENT")
for _name, _error in {"by_flag": 0, "by_config": 1, "by_entry_point": 0, "unknown": 0}.items():
    LIBRARY.define(f"{_name}(Tensor x, float factor=2.0) -> Tensor")
    # They compute with NumPy, so that only a reference can give them a verdict.
    LIBRARY.impl(_name, lambda x, factor=2.0, error=_error: torch.from_numpy(x.numpy() * factor + error), "CPU")


def test_a_server_loads_references_by_name_and_by_entry_point(tmp_path, monkeypatch):
    for name in ("by_flag", "by_entry_point"):
        (tmp_path / f"{name}.py").write_text(REFERENCE.format(name))
    (tmp_path / "theirs-1.dist-info").mkdir()
    (tmp_path / "theirs-1.dist-info" / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (tmp_path / "theirs-1.dist-info" / "entry_points.txt").write_text("[msprobe_lite.bench]\nops = by_entry_point\n")
    monkeypatch.chdir(tmp_path)
    with (
        ServerProcess(tmp_path, "--bench-module", "by_flag") as server,
        msprobe.attach(**server.options, sample="all", include="tests::*") as session,
    ):
        for operator in (torch.ops.tests.by_flag, torch.ops.tests.by_entry_point, torch.ops.tests.unknown):
            operator(torch.randn(4), 3.0)
    assert (session.summary.checked, session.summary.errors) == (2, 0)
    assert session.summary.never_judged == ("Tests.unknown",)
    assert "@msprobe_lite.bench" in session.summary.findings[0].message


def test_a_config_file_names_a_module_by_a_relative_path(tmp_path):
    (tmp_path / "by_config.py").write_text(REFERENCE.format("by_config"))
    (tmp_path / "a.toml").write_text('[server]\nbench_modules = ["by_config.py"]\n')
    with msprobe.attach(config=tmp_path / "a.toml", out=tmp_path) as session:
        torch.ops.tests.by_config(torch.randn(4))
    assert session.summary.wrong_operators == ["Tests.by_config"]


@pytest.mark.parametrize(("text", "cause"), [("import no_such_thing", "no_such_thing"), ("", "registers nothing")])
def test_a_module_that_cannot_be_used_gives_one_clear_line(tmp_path, text, cause):
    (tmp_path / "mine.py").write_text(text)
    done = run("msprobe-server", "--port", 0, "--devices", "cpu", "--bench-module", "mine.py", cwd=tmp_path)
    assert_one_line(done, "mine.py", cause)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("custom_operator.py", ["1 wrong operator, in 1 call", "Myops.bias_gelu", "the last 8 columns"]),
        ("ported_attention.py", ["1 wrong operator, in 2 calls", "Watch.PortedAttention", "ported_attention.py:"]),
    ],
)
def test_the_examples_find_their_faults(tmp_path, script, words):
    done = run("python", EXAMPLES / script, cwd=tmp_path)
    assert done.returncode == 1
    assert [each for each in words if each not in done.stderr] == [], done.stderr
