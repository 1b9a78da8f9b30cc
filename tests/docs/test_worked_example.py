"""Recomputes the numbers of the worked example in docs/verdict.md."""

import re

import torch
from helpers.calls import capturing
from helpers.files import ROOT

from msprobe_lite.compare.checking import check
from msprobe_lite.compare.tolerance.bound import FIRST_DRAWS, Bound
from msprobe_lite.testing import inject


def test_the_terms_of_the_bound(monkeypatch):
    terms, allowed = [], Bound.allowed

    def note_terms(bound, draws, **options):
        total = allowed(bound, draws, **options)
        if draws == FIRST_DRAWS and not terms:
            low_precision = bound._low_precision_term(draws, bound.size)
            own = bound._rounding_term, bound._working_term(bound.size), low_precision
            terms.extend([*own, bound.peer_term(bound.peer), total])
        return total

    monkeypatch.setattr(Bound, "allowed", note_terms)
    x = torch.linspace(0, 1, 1000).bfloat16()
    with inject("F06"), capturing() as calls:
        x.sum()
    result = check(calls.one("sum"))

    page = (ROOT / "docs" / "verdict.md").read_text(encoding="utf-8")
    assert re.findall(r"\| (\d\.\d{4}) \|", page) == [f"{term:.4f}" for term in terms]
    assert f"\n{result.message}\n" in page
    assert f"which is {result.outputs[0].bound_used:.0f} times the allowed error" in page
