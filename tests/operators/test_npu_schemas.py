"""Tests the references against their operators' schemas, and our copy of torch_npu's against the real wheel."""

import inspect
import runpy
import subprocess
import sys
from collections import defaultdict
from dataclasses import MISSING, fields

import pytest
import torch
from helpers.files import ROOT

from msprobe_lite.bench_functions.attention import KEPT_WEIGHTS, TOKEN_POSITIONS
from msprobe_lite.bench_functions.fusion_attention import ARGUMENT_ALIASES, IGNORED_ARGUMENTS, Settings
from msprobe_lite.operators.define import EXTRA_SCHEMAS, known_overloads
from msprobe_lite.operators.registry import built_in_references

RELEASE = "2.13.0"
WHEEL_CACHE = ROOT / ".wheel_cache"
# The wheel is only read and never installed, so one build serves every host.
BUILD = ["--platform", "manylinux_2_28_x86_64", "--python-version", "3.11", "--only-binary", ":all:"]
SCRIPT = runpy.run_path(str(ROOT / "scripts" / "known_operators.py"))
COPIED_SCHEMAS = [line for line in SCRIPT["NPU_SCHEMAS"].read_text("utf-8").splitlines() if line.startswith("npu::")]
REFERENCES = built_in_references()


@pytest.fixture(scope="module")
def schemas():
    """The schemas by `npu::name`, which has every overload, and by `npu::name.overload`."""
    found = defaultdict(list)
    for schema in map(torch._C.parse_schema, (*COPIED_SCHEMAS, *EXTRA_SCHEMAS.values())):
        found[schema.name].append(schema)
        found[f"{schema.name}.{schema.overload_name or 'default'}"].append(schema)
    return dict(found)


@pytest.mark.network
def test_the_copied_schemas_are_those_of_the_real_wheel():
    pattern = f"torch_npu-{RELEASE}-*.whl"
    if not any(WHEEL_CACHE.glob(pattern)):
        command = [sys.executable, "-m", "pip", "download", "--no-deps", *BUILD, "--dest", WHEEL_CACHE]
        subprocess.run([*command, f"torch-npu=={RELEASE}"], check=True)
    assert SCRIPT["npu_schemas"](next(WHEEL_CACHE.glob(pattern))) == COPIED_SCHEMAS


def test_the_known_npu_operators_are_those_with_a_schema(schemas):
    assert {name for name in known_overloads() if name.startswith("npu::")} == {
        name for name in schemas if "." not in name
    } - EXTRA_SCHEMAS.keys()


def disagreements(function, overloads, other_names=(), renames=None):
    signature = inspect.signature(function).parameters.values()
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature)
    parameters = {parameter.name: parameter for parameter in signature if parameter.kind is not parameter.VAR_KEYWORD}
    renames = renames or {}
    known = {renames.get(argument.name, argument.name) for schema in overloads for argument in schema.arguments}
    for name, parameter in parameters.items():
        if name not in known and name not in other_names and parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"`{name}` is no argument"
    for schema in overloads:
        arguments = {renames.get(argument.name, argument.name): argument for argument in schema.arguments}
        for name, argument in arguments.items():
            if name not in parameters:
                if not argument.has_default_value() and not takes_all:
                    yield f"the required `{name}` is not taken"
            elif argument.has_default_value() and _normalized(parameters[name].default) != _normalized(
                argument.default_value
            ):
                yield f"`{name}` must default to {argument.default_value!r}"
        for name, parameter in parameters.items():
            if name in known and name not in arguments and parameter.default is parameter.empty:
                yield f"`{name}` needs a default, because an overload lacks it"


def _normalized(default):
    """Normalize a default. In Python a tuple stands for a list, and None for an empty one."""
    return (list(default) or None) if isinstance(default, list | tuple) else default


@pytest.mark.parametrize(
    "name", sorted(name for name in REFERENCES if name.startswith("npu::") or name in EXTRA_SCHEMAS)
)
def test_a_reference_fits_its_schemas(name, schemas):
    function, plain = REFERENCES[name].function, REFERENCES[name].plain_function
    # An overload with a reference of its own never reaches this one.
    own = [s for s in schemas[name] if "." in name or f"{name}.{s.overload_name or 'default'}" not in REFERENCES]
    # A function that serves several operators takes the arguments of them all.
    served = [s for other, entry in REFERENCES.items() if entry.plain_function is plain for s in schemas.get(other, [])]
    shared = [argument.name for schema in served for argument in schema.arguments]
    assert not set(disagreements(function, own, shared, REFERENCES[name].renames))


@pytest.mark.parametrize(
    ("function", "complaints"),
    [
        (lambda input, gamma, epsilon=1e-6, *, variant="": None, []),
        (lambda input, gamma, eps=1e-6: None, ["`eps` is no argument"]),
        (lambda input, gamma, epsilon=1e-5: None, ["`epsilon` must default to 1e-06"]),
        (lambda input, gamma, epsilon: None, ["`epsilon` must default to 1e-06"]),
        (lambda input: None, ["the required `gamma` is not taken"]),
    ],
)
def test_each_kind_of_disagreement_is_found(function, complaints, schemas):
    assert list(disagreements(function, schemas["npu::npu_rms_norm"])) == complaints


def test_the_attention_settings_fit_every_schema(schemas):
    """The references take these as `**others`, where no signature shows them."""
    defaults = {field.name: field.default for field in fields(Settings) if field.name != "variant"}
    names = [name for name in REFERENCES if name.startswith("npu::npu_fusion_attention")]
    seen, not_modelled = set(), set()
    for name in names:
        taken = inspect.signature(REFERENCES[name].function).parameters
        for argument in schemas[f"{name}.default"][0].arguments:  # `.out` is only for graph capture
            own_name = ARGUMENT_ALIASES.get(argument.name, argument.name)
            seen.add(argument.name)
            if own_name in defaults:
                assert defaults[own_name] == (argument.default_value if argument.has_default_value() else MISSING)
            elif own_name not in taken and own_name not in IGNORED_ARGUMENTS:
                assert argument.has_default_value() and argument.default_value is None, argument.name
                not_modelled.add(argument.name)
    assert len(names) == 6 and seen | {TOKEN_POSITIONS, KEPT_WEIGHTS} >= {
        *defaults,
        *IGNORED_ARGUMENTS,
        *ARGUMENT_ALIASES,
    }
    assert not_modelled == {"padding_mask", "dropout_mask", "query_rope", "key_rope", "q_start_idx", "kv_start_idx"}
