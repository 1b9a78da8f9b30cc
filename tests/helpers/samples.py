"""Turns the sample inputs of the operators' specs into calls, and runs them without a device."""

import importlib
from collections import defaultdict
from functools import cache

import torch

from helpers.files import DATA
from msprobe_lite.bench_functions.results import PartialOutput, Unspecified
from msprobe_lite.operators.define import EXTRA_SCHEMAS
from msprobe_lite.operators.definitions.extensions.calls import SchemaOnlyOperator
from msprobe_lite.operators.registry import defined_specs, lookup
from msprobe_lite.operators.samples import SampleMaker
from msprobe_lite.operators.schema import bind_arguments, call_by_name
from msprobe_lite.records.tree import map_leaves

SPECS = defined_specs()
SAMPLED = [name for name, spec in SPECS.items() if spec.sample_inputs]
SLICED = [name for name in SAMPLED if SPECS[name].slicing]
# torch has no CPU kernel for these, and we have no reference.
NO_CPU_KERNEL = ("aten::max_pool2d_backward",)
NO_CPU_KERNEL += tuple(name for name in SAMPLED if name.startswith("torchvision::"))
SAMPLED_ON_CPU = [name for name in SAMPLED if name not in NO_CPU_KERNEL]
SLICED_ON_CPU = [name for name in SLICED if name not in NO_CPU_KERNEL]


@cache
def _schema_texts():
    texts = defaultdict(list)
    for text in (*(DATA / "npu_schemas.txt").read_text().splitlines(), *EXTRA_SCHEMAS.values()):
        texts[text.partition("(")[0].partition(".")[0]].append(text)
    return texts


@cache
def overloads(path):
    """Return the overloads of a name such as `aten.add`, or the one that `aten.add.out` names."""
    namespace, name, *overload = path.split(".")
    if texts := _schema_texts().get(f"{namespace}::{name}"):
        found = [SchemaOnlyOperator(text) for text in texts]
    else:
        if namespace == "fsdp":
            importlib.import_module("torch.distributed.fsdp")
        packet = getattr(getattr(torch.ops, namespace), name, None)
        found = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return [op for op in found if not overload or str(op) == path]


def _accepts(op, args, kwargs):
    try:
        return torch._C._check_schema_allow_fake_script_object(op._schema, *args, **kwargs)
    except RuntimeError:
        return False


def bound_sample(name, sample):
    """Return the operator that a sample of the definition `name` calls, and its arguments by name."""
    path = sample.operator_name(name)
    # A schema cannot say that a tensor may be undefined, so None is tried as a tensor too.
    defined = [torch.empty(0) if each is None else each for each in sample.args]
    for args in (sample.args, defined):
        if op := next((op for op in overloads(path) if _accepts(op, args, sample.kwargs)), None):
            return op, bind_arguments(op, sample.args, sample.kwargs)
    raise AssertionError(f"no overload of {path} accepts its sample")


def samples_of(name, seed=0, dtype=torch.float64):
    return list(SPECS[name].sample_inputs(SampleMaker(seed, dtype)))


def sample_calls(name, seed=0, dtype=torch.float64):
    """Return the operator and the arguments of each sample of a definition."""
    return [bound_sample(name, sample) for sample in samples_of(name, seed, dtype)]


def sliceable_calls(name, seed=0):
    """Return the same for the samples that the slicing rule covers."""
    return [bound_sample(name, sample) for sample in samples_of(name, seed) if sample.is_sliceable]


def run_reference(op, arguments):
    """Run our reference, or else torch's kernel. Ignored elements become 0, and unspecified outputs None."""

    def plain(value):
        if isinstance(value, PartialOutput):
            return value.value if value.ignored is None else value.value.masked_fill(value.ignored, 0)
        return None if isinstance(value, Unspecified) else value

    def without_fp8(value):
        return value.float() if torch.is_tensor(value) and value.dtype == torch.float8_e4m3fn else value

    spec = lookup(op)
    reference = spec.reference
    with torch.no_grad():
        if spec.is_dropout and arguments["p"]:  # a reference cannot draw a mask
            return torch.native_dropout(arguments["input"], arguments["p"], True)
        if reference is None:
            return call_by_name(op, arguments)
        return map_leaves(plain, reference({name: without_fp8(value) for name, value in arguments.items()}))
