"""docs/operators.md against the registry."""

import runpy
from pathlib import Path

from msprobe_lite.bench_functions.registry import REFERENCES, Reference

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "operators_page.py"))


def test_the_page_is_current():
    assert SCRIPT["PAGE"].read_text(encoding="utf-8") == SCRIPT["current_page"](), "run `make docs`"


def test_the_page_follows_our_references_and_not_a_users(monkeypatch):
    monkeypatch.setitem(REFERENCES, "npu::npu_new", REFERENCES["npu::npu_swiglu"])
    monkeypatch.setitem(REFERENCES, "myops::thing", Reference(lambda input: input))
    page = SCRIPT["current_page"]()
    assert "| `npu::npu_new`, `npu::npu_swiglu` | The first half" in page and "myops" not in page
