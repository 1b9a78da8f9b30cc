"""Every `npu::` reference against the schemas in the real torch-npu wheel, which is downloaded and never installed."""

import inspect
import re
import subprocess
import sys
import zipfile
from collections import defaultdict
from dataclasses import MISSING, fields
from pathlib import Path

import pytest
import torch

from msprobe_lite.bench_functions.fusion_attention import OTHER_SPELLINGS, WITHOUT_EFFECT, Settings
from msprobe_lite.bench_functions.registry import REFERENCES

RELEASE = "2.13.0"
CACHE = Path(__file__).parents[1] / ".wheel_cache"
# The wheel is only read, so one build serves every host.
BUILD = ["--platform", "manylinux_2_28_x86_64", "--python-version", "3.11", "--only-binary", ":all:"]
# The library holds the schemas as they are registered; the YAML beside it names some arguments otherwise.
LIBRARY = "torch_npu/lib/libtorch_npu.so"
SCHEMA = re.compile(rb"\0(\w+(?:\.\w+)?\([ -~]*\) -> [ -~]+)(?=\0)")


@pytest.fixture(scope="module")
def schemas():
    """By `npu::name`, which has every overload, and by `npu::name.overload`."""
    pattern = f"torch_npu-{RELEASE}-*.whl"
    if not any(CACHE.glob(pattern)):
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries", "1", *BUILD, "--dest", CACHE]
        done = subprocess.run([*command, f"torch-npu=={RELEASE}"], capture_output=True, text=True)
        if done.returncode:
            pytest.skip(f"pip could not download torch-npu {RELEASE}: {done.stderr.strip()[-200:]}")
    with zipfile.ZipFile(next(CACHE.glob(pattern))) as wheel:
        texts = SCHEMA.findall(wheel.read(LIBRARY))
    found = defaultdict(list)
    for text in texts:
        if b"__torch__" in text:  # a collective, whose classes only torch_npu can parse
            continue
        schema = torch._C.parse_schema(f"npu::{text.decode()}")
        found[schema.name].append(schema)
        found[f"{schema.name}.{schema.overload_name or 'default'}"].append(schema)
    return dict(found)


def disagreements(function, overloads, other_names=()):
    signature = inspect.signature(function).parameters.values()
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature)
    parameters = {parameter.name: parameter for parameter in signature if parameter.kind is not parameter.VAR_KEYWORD}
    known = {argument.name for schema in overloads for argument in schema.arguments}
    for name, parameter in parameters.items():
        if name not in known and name not in other_names and parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"`{name}` is no argument"
    for schema in overloads:
        arguments = {argument.name: argument for argument in schema.arguments}
        for name, argument in arguments.items():
            if name not in parameters:
                if not argument.has_default_value() and not takes_all:
                    yield f"the required `{name}` is not taken"
            elif argument.has_default_value() and _plain(parameters[name].default) != _plain(argument.default_value):
                yield f"`{name}` must default to {argument.default_value!r}"
        for name, parameter in parameters.items():
            if name in known and name not in arguments and parameter.default is parameter.empty:
                yield f"`{name}` needs a default, because an overload lacks it"


def _plain(default):
    """A Python default cannot well be a list, so a tuple stands for one, and None for an empty one."""
    return (list(default) or None) if isinstance(default, list | tuple) else default


@pytest.mark.parametrize("name", sorted(name for name in REFERENCES if name.startswith("npu::")))
def test_a_reference_fits_its_schemas(name, schemas):
    function = REFERENCES[name].function
    # An overload with a reference of its own never reaches this one.
    own = [s for s in schemas[name] if "." in name or f"{name}.{s.overload_name or 'default'}" not in REFERENCES]
    # A function that serves several operators takes the arguments of them all.
    served = [s for other, entry in REFERENCES.items() if entry.function is function for s in schemas.get(other, [])]
    shared = [argument.name for schema in served for argument in schema.arguments]
    assert not set(disagreements(function, own, shared))


@pytest.mark.parametrize(
    ("function", "complaints"),
    [
        (lambda input, gamma, epsilon=1e-6, *, reading="": None, []),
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
    defaults = {field.name: field.default for field in fields(Settings) if field.name != "reading"}
    names = [name for name in REFERENCES if name.startswith("npu::npu_fusion_attention")]
    seen, not_modelled = set(), set()
    for name in names:
        taken = inspect.signature(REFERENCES[name].function).parameters
        for argument in schemas[f"{name}.default"][0].arguments:  # `.out` serves graph capture alone
            own_name = OTHER_SPELLINGS.get(argument.name, argument.name)
            seen.add(argument.name)
            if own_name in defaults:
                assert defaults[own_name] == (argument.default_value if argument.has_default_value() else MISSING)
            elif own_name not in taken and own_name not in WITHOUT_EFFECT:
                assert argument.has_default_value() and argument.default_value is None, argument.name
                not_modelled.add(argument.name)
    assert len(names) == 6 and seen >= {*defaults, *WITHOUT_EFFECT, *OTHER_SPELLINGS}
    assert not_modelled == {"padding_mask", "dropout_mask", "query_rope", "key_rope", "q_start_idx", "kv_start_idx"}
