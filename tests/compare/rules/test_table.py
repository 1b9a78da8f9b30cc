"""A rule that is put into `RULES` is used by the full check, by the fast path and by reproducers."""

import pytest
import torch
from helpers.calls import call_of
from helpers.reproducers import exit_status, reproducer_of, write_script
from helpers.verdicts import assert_verdict

from msprobe_lite.compare.rules import table
from msprobe_lite.compare.rules.base import Rule
from msprobe_lite.compare.rules.exports import ExpectedValues
from msprobe_lite.records.result import Status
from msprobe_lite.testing.injection import _FaultyDevice


class ZerosRule(Rule):
    """Requires zeros. The built-in rules pass the calls of these tests, so each error comes from this rule."""

    name = "zeros"

    def applies(self, context, output):
        return True

    def check(self, context, output):
        if output.got.any():
            return output.verdict(Status.ERROR, self.name, "not all zeros")
        return output.verdict(Status.PASS, self.name)


class QuickZerosRule(ZerosRule):
    def quick_check(self, context, output, batch):
        has_others = batch.defer(output.got.any())
        return lambda: None if has_others() else output.verdict(Status.PASS, self.name, "on the fast path")


class ExportingZerosRule(ZerosRule):
    def export(self, context, output, *, allow_warnings):
        return ExpectedValues.exactly(torch.zeros_like(output.got))


@pytest.fixture
def add_rule(monkeypatch):
    return lambda rule: monkeypatch.setattr(table, "RULES", (rule, *table.RULES))


def test_a_new_rule_decides_and_is_not_bypassed_by_the_fast_path(add_rule):
    call = call_of(torch.sin, torch.ones(4))
    assert_verdict(call, Status.PASS)
    add_rule(ZerosRule())
    assert assert_verdict(call, Status.ERROR, "not all zeros").outputs[0].rule == "zeros"


def test_the_fast_path_uses_the_quick_check_of_a_new_rule(add_rule):
    add_rule(QuickZerosRule())
    assert_verdict(call_of(torch.sin, torch.zeros(4)), Status.PASS, "on the fast path")
    assert_verdict(call_of(torch.sin, torch.ones(4)), Status.ERROR, "not all zeros")


@pytest.mark.parametrize(("rule", "status_for_twos"), [(ExportingZerosRule(), 1), (ZerosRule(), 0)])
def test_a_reproducer_tests_what_a_new_rule_exports(add_rule, tmp_path, rule, status_for_twos):
    add_rule(rule)
    script = write_script(reproducer_of(call_of(torch.sin, torch.ones(4))), tmp_path)

    def status_for(value):
        return exit_status(script, _FaultyDevice({"sin": lambda op, x: torch.full_like(x, value)}))

    # Without an export, the script fails only for the output that was recorded.
    assert (exit_status(script), status_for(0), status_for(2)) == (1, 0, status_for_twos)
