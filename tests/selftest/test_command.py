"""`msprobe-lite selftest`, with real workers."""

import json

import pytest
from helpers.processes import run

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


def test_a_segfault_and_a_hang_are_named_and_the_other_operators_are_still_tried(tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN_LIBRARY)
    flags = ["--device", "cpu", "--library", "broken:kernels", "--timeout", "5"]
    done = run("python", "-m", "msprobe_lite", "selftest", "recurrent", "abs", "cos", "Aten.exp", *flags, cwd=tmp_path)
    text = (tmp_path / "msprobe_reports" / "selftest.json").read_text()
    report = json.loads(text)
    assert (done.returncode, report["outcome"], report["features"]) == (1, "wrong", {"recurrent": {"status": "pass"}})
    statuses = {name: each["status"] for name, each in report["operators"].items()}
    assert statuses == {"aten::abs": "crashed", "aten::cos": "hung", "aten::exp": "pass"}
    assert "Segmentation fault" in text and "bad tiling in <path>" in text and str(tmp_path) not in text
    assert "crashed  aten::abs, sample 0: bfloat16" in done.stdout
