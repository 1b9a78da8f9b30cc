"""Tests that docs/operators.md lists the built-in references."""

import runpy
from pathlib import Path

from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.registry import USER_DEFINITIONS, built_in_references

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "operators_page.py"))


def test_the_page_is_current():
    assert SCRIPT["PAGE"].read_text(encoding="utf-8") == SCRIPT["current_page"](), "run `make docs`"


def test_operators_with_one_reference_share_a_row():
    swiglu = built_in_references()["npu::npu_swiglu"]
    *_, row = SCRIPT["tables"]({"npu::npu_swiglu": swiglu, "npu::npu_new": swiglu}, {"npu::npu_new": "a test"})
    summary = swiglu.function.__doc__.splitlines()[0]
    assert row == f"| `npu::npu_new`, `npu::npu_swiglu` | {summary} | `npu::npu_new`: a test |\n"


def test_the_page_leaves_out_a_users_references(monkeypatch):
    monkeypatch.setitem(USER_DEFINITIONS, "myops::thing", {"reference": Reference(lambda input: input)})
    assert "myops" not in SCRIPT["current_page"]()
