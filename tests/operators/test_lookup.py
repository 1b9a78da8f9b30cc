"""Tests how `lookup` combines the definitions with what a schema says."""

import pytest
import torch

from msprobe_lite.operators.error_model import ErrorModel
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.resolve import spec_of_function
from msprobe_lite.operators.slicing.rules import foreach, pointwise
from msprobe_lite.operators.spec import OpFlag, OpKind, as_attention

pytestmark = pytest.mark.all_torch_versions

aten = torch.ops.aten
LIBRARY = torch.library.Library("lookup_tests", "FRAGMENT")
LIBRARY.define("first(Tensor q, Tensor k, Tensor v, float dropout_p=0.0) -> (Tensor, Tensor)")
LIBRARY.define("second(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out) -> (Tensor, Tensor, Tensor, Tensor)")
LIBRARY.define("attention_bias_backward(Tensor x, Tensor out) -> (Tensor, Tensor)")
THIRD_PARTY = torch.ops.lookup_tests


def test_in_place_and_foreach_forms_share_a_definition():
    plain, in_place, on_lists = map(lookup, (aten.mul.Tensor, aten.mul_.Tensor, aten._foreach_mul_.List))
    assert plain.name == in_place.name == on_lists.name == "aten::mul"
    assert plain.error == in_place.error == on_lists.error != ErrorModel()
    assert [spec.has(OpFlag.IN_PLACE) for spec in (plain, in_place, on_lists)] == [False, True, True]
    assert [spec.has(OpFlag.ACCEPTS_SWAPPED_MEMORY) for spec in (plain, in_place, on_lists)] == [False, True, False]
    assert (plain.slicing, on_lists.slicing) == (pointwise.broadcasting, foreach.elementwise)


@pytest.mark.parametrize(
    ("with_reference", "without"),
    [
        ("aten._fused_adam_.default", "aten._fused_adam.default"),
        ("aten.mm.dtype", "aten.mm.default"),
        ("npu.npu_dtype_cast.default", "npu.npu_dtype_cast_.default"),
    ],
)
def test_a_reference_serves_only_the_form_that_it_was_given_for(with_reference, without):
    assert lookup(with_reference).reference is not None
    assert lookup(without).reference is None


@pytest.mark.parametrize(
    ("op", "kind"),
    [
        (aten.view.default, OpKind.VIEW),
        (aten.squeeze_.default, OpKind.VIEW),
        (aten._unsafe_view.default, OpKind.VIEW),
        (aten.reshape.default, OpKind.EXACT),
        (aten.promote_types.default, OpKind.NO_COMPUTE),
        (aten.resize_.default, OpKind.NO_COMPUTE),
        (aten.erf.default, OpKind.FLOATING),
    ],
    ids=str,
)
def test_the_kind_comes_from_the_definition_or_else_from_the_schema(op, kind):
    assert lookup(op).kind is lookup(str(op)).kind is kind


@pytest.mark.parametrize("name", ["", "aten", "a.b.c.d", "aten.no_such_operator.default", "watch.attention.default"])
def test_an_unknown_name_gets_the_defaults_and_is_not_replayed(name):
    spec = lookup(name)
    assert (spec.kind, spec.error, spec.flags) == (OpKind.FLOATING, ErrorModel(), OpFlag.UNSAFE_TO_REPLAY)


def test_another_librarys_attention_is_told_by_its_schema_and_not_by_its_name():
    forward, backward = THIRD_PARTY.first.default, THIRD_PARTY.second.default
    named = THIRD_PARTY.attention_bias_backward.default
    assert [min(lookup(op).unscreened_outputs({}), default=None) for op in (forward, backward, named)] == [1, 3, None]
    assert [lookup(op).possibly_written(op) for op in (backward, named)] == [set(), {"out"}]
    assert lookup(forward).error == lookup(backward).error == ErrorModel()


def test_a_call_that_may_draw_is_told_by_its_arguments():
    spec = lookup(THIRD_PARTY.first.default)
    assert [spec.may_draw({"dropout_p": rate}) for rate in (0.0, 0.1)] == [False, True]
    dropout, coin = lookup(aten.native_dropout.default), lookup(aten.bernoulli_.float)
    assert [dropout.is_random({"p": p, "train": train}) for p, train in ((0.1, True), (0, True), (0.1, False))] == [
        True,
        False,
        False,
    ]
    assert coin.is_random({"p": 0.0})


def test_any_spec_can_be_given_the_terms_of_attention():
    spec = as_attention(lookup("watch.block.default"))
    assert spec.works_in_tiles and spec.error.underflows_in_fp16 and spec.error.reason


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("hardswish", "aten::hardswish"),
        ("nn.functional.logsigmoid", "aten::log_sigmoid"),
        ("aten.mm", "aten::mm"),
        ("npu_swiglu", "npu::npu_swiglu"),
        ("npu::npu_swiglu", "npu::npu_swiglu"),
        ("myops::mm", "myops::mm"),
        ("myops.thing", "myops::thing"),
    ],
)
def test_a_name_as_users_type_it_finds_its_spec(typed, name):
    assert spec_of_function(typed).name == name
