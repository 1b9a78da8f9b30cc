"""Tests that a wrong definition is an error, and that the list of known names is complete."""

import runpy
from dataclasses import replace

import pytest
import torch
from helpers.files import ROOT
from helpers.samples import SchemaOnlyOperator

from msprobe_lite.bench_functions import norms
from msprobe_lite.bench_functions.results import NotModelled
from msprobe_lite.operators import define as define_module
from msprobe_lite.operators import schema as schema_module
from msprobe_lite.operators.define import define, define_each, known_overloads
from msprobe_lite.operators.error_model import WORKING_ROUNDINGS, ErrorModel, combined
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.registry import defined_specs, lookup
from msprobe_lite.operators.slicing.arguments import schema_info
from msprobe_lite.operators.spec import OpKind

pytestmark = pytest.mark.all_torch_versions


@pytest.fixture
def definitions(monkeypatch):
    """An empty table in place of the real one."""
    monkeypatch.setattr(define_module, "DEFINITIONS", {})
    monkeypatch.setattr(define_module, "EXTRA_SCHEMAS", {})
    monkeypatch.setattr(define_module, "DEFINED_WRITES", writes := {})
    monkeypatch.setattr(schema_module, "DEFINED_WRITES", writes)
    return define_module.DEFINITIONS


@pytest.mark.parametrize("name", ["aten::softmaxx", "npu::swiglu", "mm", "aten::mm.dtyp", "myops::thing"])
def test_an_unknown_name_is_an_error(name, definitions):
    with pytest.raises(ValueError, match=f"there is no operator {name};"):
        define(name)
    assert not definitions


def test_a_name_that_is_defined_twice_is_an_error(definitions):
    define("aten::mm")
    with pytest.raises(ValueError, match="aten::mm is defined twice"):
        define_each("aten::bmm", "aten::mm")


def test_an_unknown_field_is_an_error(definitions):
    with pytest.raises(TypeError, match="aten::mm has unknown fields: slice"):
        define("aten::mm", kind=OpKind.EXACT, slice=None)


def test_operators_of_other_releases_and_libraries_can_be_defined(definitions):
    define_each("aten::align_as", "aten::_fused_rms_norm", "aten::mm.dtype", "npu::npu_geglu")
    define("myops::thing", schema="(Tensor x) -> Tensor")
    assert len(definitions) == 5
    assert define_module.EXTRA_SCHEMAS == {"myops::thing": "myops::thing(Tensor x) -> Tensor"}


def test_a_second_namespace_shares_a_definition_but_not_its_confirmation(definitions):
    define("npu::npu_geglu", kind=OpKind.EXACT, screened_outputs=1, confirmed="a test")
    define("_C::geglu", like="npu::npu_geglu", schema="(Tensor x) -> Tensor", screened_outputs=2)
    assert definitions["_C::geglu"] == {"kind": OpKind.EXACT, "screened_outputs": 2, "confirmed": ""}
    with pytest.raises(ValueError, match="like npu::npu_swiglu, which must be defined first"):
        define("_C::swiglu", like="npu::npu_swiglu", schema="(Tensor x) -> Tensor")


def test_writes_that_a_schema_hides_reach_capture_and_slicing(definitions):
    schema = "(Tensor x, Tensor cache, Tensor state, Tensor(a!) y) -> ()"
    define("myops::store", schema=schema, writes={"state"}, reference=Reference(print, writes={"cache", "absent"}))
    op = SchemaOnlyOperator(f"myops::store{schema}")
    assert lookup(op).possibly_written(op) == schema_info(op).written == {"cache", "state", "y"}


def test_a_reference_takes_renamed_arguments_and_names_one_that_a_release_lacks():
    reference, x = Reference(norms.npu_rms_norm, renames={"x": "input", "eps": "epsilon"}), torch.ones(2)
    assert reference({"x": x, "gamma": x, "eps": 3.0})[0].tolist() == [0.5, 0.5]
    assert reference.accepted_arguments({"eps": 3.0, "other": 1}) == {"eps": 3.0}
    with pytest.raises(NotModelled, match="needs the argument `gamma`"):
        reference({"x": x})


def test_every_operator_of_this_torch_is_known():
    schemas = runpy.run_path(str(ROOT / "scripts" / "known_operators.py"))["torch_schemas"]()
    known = known_overloads()
    missing = [each for each in schemas if (each.overload_name or "default") not in known.get(each.name, "").split()]
    assert len(schemas) > 3000 and not missing, "run scripts/known_operators.py"


def is_wider_than_default(model):
    """Any setting counts as wider unless it is listed here, so a new field needs a reason too."""
    tighter = {"row_envelope": True, "rounds_once": False, "updates_in_place": False}
    return replace(model, **tighter, roundings=max(model.roundings, WORKING_ROUNDINGS), reason="") != ErrorModel()


def test_every_bound_that_is_wider_than_the_default_has_a_reason():
    wider = {name: spec.error for name, spec in defined_specs().items() if is_wider_than_default(spec.error)}
    assert {"aten::mm", "aten::native_layer_norm_backward", "npu::npu_fusion_attention"} <= wider.keys()
    assert "aten::add" not in wider
    assert [name for name, model in wider.items() if not model.reason] == []


def test_combined_models_keep_both_settings_and_both_reasons():
    first, second = ErrorModel(partial_sums=True, reason="One."), ErrorModel(optimizer=True, reason="Two.")
    assert combined(first, second) == ErrorModel(partial_sums=True, optimizer=True, reason="One. Two.")
