"""Tests how many of the torch_npu operators that the Ascend stacks call have a reference."""

from helpers.files import DATA

from msprobe_lite.operators.define import known_overloads
from msprobe_lite.operators.registry import built_in_references

LINES = (DATA / "stack_operators.txt").read_text(encoding="utf-8").splitlines()
NAMES = [line.split()[0] for line in LINES if not line.startswith("#")]


def test_the_census_names_real_operators():
    assert len(set(NAMES)) == len(NAMES) == 106
    assert [name for name in NAMES if not name.startswith("atb::") and name not in known_overloads()] == []


def test_most_of_them_have_a_reference():
    missing = [name for name in NAMES if name not in built_in_references()]
    assert len(NAMES) - len(missing) >= 96, missing
