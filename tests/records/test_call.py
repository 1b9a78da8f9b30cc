"""What kind of message a call is, what its `op` stands for, and the labels of its arguments."""

import pytest

from msprobe_lite.records.call import Call, CallForm, CallSlice
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.metadata import CollectivePart, Origin
from msprobe_lite.records.result import Result, Status, api_name
from msprobe_lite.records.tree import map_labeled_leaves


def test_the_first_form_that_applies_is_the_calls():
    op, fields = "aten.mm.default", {}
    later_forms_first = {
        CallForm.WHOLE: {},
        CallForm.SLICED: {"slices": (CallSlice({}, None, {}, {}, {}),)},
        CallForm.SKIPPED: {"skip_reason": "too large"},
        CallForm.CHECKED: {"verdict": Result(op, Origin(), Status.PASS)},
        CallForm.COLLECTIVE: {"collective": CollectivePart("key", (0,), "all_reduce")},
        CallForm.UPSTREAM: {"op": "torch.mm.upstream"},
    }
    for form, more in later_forms_first.items():
        fields |= more
        assert Call(**{"op": op} | fields).form is form


@pytest.mark.parametrize(
    ("op", "kind"),
    [
        ("aten.mm.default", CallKind.OPERATOR),
        ("stopwatch.upstream.default", CallKind.OPERATOR),
        ("c10d.allreduce_.default", CallKind.COLLECTIVE),
        ("_c10d_functional.all_reduce.default", CallKind.COLLECTIVE),
        (CallKind.FUNCTION.op("rope"), CallKind.FUNCTION),
        ("sweep.mm.default", CallKind.SWEEP_CASE),
        ("unseen.thread.default", CallKind.UNSEEN_WORK),
        ("step.gradients.default", CallKind.STEP_CHECK),
    ],
)
def test_an_op_and_its_name_in_reports_have_the_same_kind(op, kind):
    assert CallKind.of(op) is CallKind.of(api_name(op)) is kind


def test_each_leaf_is_mapped_with_its_label():
    mapped = map_labeled_leaves("{}={}".format, {"tensors": (1, [2]), "dim": 3})
    assert mapped == {"tensors": ["tensors[0]=1", ["tensors[1][0]=2"]], "dim": "dim=3"}
