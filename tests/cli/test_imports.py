"""Which packages the commands and `attach` load."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers.files import DATA, ROOT
from helpers.processes import run

pytestmark = [pytest.mark.e2e, pytest.mark.oldest_dependencies]


def test_a_remote_attach_loads_neither_twisted_nor_pandas(server):
    script = f"""if True:
        import sys, msprobe
        assert "torch" not in sys.modules
        with msprobe.attach(server={server.address!r}, tls={str(server.certs)!r}):
            import torch; torch.ones(2)
        print(msprobe.__name__, [name for name in ("twisted", "pandas", "OpenSSL") if name in sys.modules])"""
    assert run("python", "-c", script).stdout == "msprobe_lite []\n"


def test_the_alias_hands_over_to_upstreams_package_wherever_it_is_on_the_path(tmp_path):
    (tmp_path / "msprobe").mkdir()
    (tmp_path / "msprobe" / "__init__.py").write_text("OWNER = 'upstream'")
    (tmp_path / "msprobe" / "pytorch.py").write_text("from msprobe import OWNER")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path)])}
    script = "import msprobe.pytorch; print(msprobe.pytorch.OWNER)"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "upstream\n"


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["sweep", "mul"],  # it names no device
        ["repro", ".", "mm", "--fault", "F01"],  # it lacks --shrink
        ["certs"],
        ["report", "msprobe_20261225000000.sqlite", "--format", "json"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_command_that_computes_nothing_does_not_load_torch(tmp_path, arguments):
    shutil.copytree(DATA / "v1", tmp_path, dirs_exist_ok=True)
    done = run("python", "-X", "importtime", "-m", "msprobe_lite", *arguments, cwd=tmp_path)
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "msprobe_lite.cli.commands" in modules and "Traceback" not in done.stderr
    assert "torch" not in modules
