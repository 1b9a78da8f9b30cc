"""`msprobe-lite selftest`, with real workers."""

import json

import psutil
import pytest
from helpers.processes import run

from msprobe_lite.selftest.messages import Part, Request, Started
from msprobe_lite.selftest.process import WorkerProcess

pytestmark = pytest.mark.e2e

BROKEN_LIBRARY = """
import ctypes, os, sys, threading
from msprobe_lite.testing.injection import with_wrong_kernels

def segfault(*_):
    print("bad tiling in", os.path.abspath("tiling.py"), file=sys.stderr, flush=True)
    ctypes.string_at(0)

def kernels():
    return with_wrong_kernels({"abs": segfault, "cos": lambda *_: threading.Event().wait()})
"""


def test_a_segfault_is_named_and_the_other_operators_are_still_tried(tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN_LIBRARY)
    flags = ["--device", "cpu", "--library", "broken:kernels"]
    done = run("python", "-m", "msprobe_lite", "selftest", "recurrent", "abs", "Aten.exp", *flags, cwd=tmp_path)
    text = (tmp_path / "msprobe_reports" / "selftest_selected.json").read_text()
    report = json.loads(text)
    assert (done.returncode, report["outcome"], report["features"]) == (1, "wrong", {"recurrent": {"status": "pass"}})
    statuses = {name: each["status"] for name, each in report["operators"].items()}
    assert statuses == {"aten::abs": "crashed", "aten::exp": "pass"}
    assert "Segmentation fault" in text and "bad tiling in <path>" in text and str(tmp_path) not in text
    assert "crashed  aten::abs, sample 0: bfloat16" in done.stdout


def test_a_worker_that_hangs_has_named_its_kernel_and_is_killed(tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text(BROKEN_LIBRARY)
    monkeypatch.chdir(tmp_path)
    others = psutil.Process().children()
    with WorkerProcess(Request(Part.OPERATORS, ("cos",), "cpu", False, None, "broken:kernels", [])) as worker:
        *_, last = (worker.receive(200) for _ in range(3))
        assert isinstance(last, Started) and (last.name, last.is_on_device) == ("aten::cos", True)
        with pytest.raises(TimeoutError):
            worker.receive(0.2)
    assert psutil.Process().children() == others
