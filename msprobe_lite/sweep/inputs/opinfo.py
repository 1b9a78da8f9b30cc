"""Makes cases from torch's OpInfo database: an operator's samples, and one of them in other shapes and values."""

import difflib
import importlib
import itertools
import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map

from msprobe_lite.capture.devices import CPU
from msprobe_lite.config.sweep_file import DEFAULT_DTYPES, LAYOUTS
from msprobe_lite.errors import MsprobeError
from msprobe_lite.operators.patterns import opinfo_name
from msprobe_lite.operators.resolve import spec_of_function
from msprobe_lite.sweep import generators
from msprobe_lite.sweep.cases import Case, Shape, TensorGenerator
from msprobe_lite.sweep.grid import DtypeGroup, Grid, resolve_dtypes
from msprobe_lite.util import progress

_DTYPE_PAIRS = (
    ("float32", "bfloat16"),
    ("bfloat16", "float32"),
    ("float32", "float16"),
    ("float16", "bfloat16"),
    ("int32", "float32"),
)
# One element, no element, whole tiles, whole tiles plus one in each direction, a long row, and a large tensor.
_SHAPES = ((1, 1), (0, 7), (64, 128), (17, 33), (129, 257), (3, 4099), (1025, 1031))
_UNALIGNED_SHAPE, _IMAGE_SHAPE = (17, 33), (2, 3, 5, 7)
_MAX_SAMPLES_RUN = 8
_MAX_SAMPLES_READ = 200
# The width of the range of values, for a domain that has only one end.
_DOMAIN_WIDTH = 9


def find_opinfos(name: str) -> list[Any]:
    """Return the OpInfo of every variant of an operator, if any. A backward operator stands for its forward."""
    wanted = opinfo_name(name)
    for spelling in (wanted, f"nn.functional.{wanted}"):
        if found := [info for info in _database() if info.name == spelling]:
            return found
    return [info for info in _database() if wanted in (info.aten_name, *(alias.name for alias in info.aliases))]


def closest_opinfo_name(name: str) -> str | None:
    """Return the name in the database that a mistyped name probably meant."""
    return next(iter(difflib.get_close_matches(opinfo_name(name), set(map(_short_name, _database())), 1, 0.7)), None)


def opinfo_cases(info: Any, grid: Grid) -> Iterator[Case]:
    """Yield the cases of one OpInfo, for each dtype and each pair of dtypes."""
    for dtypes in grid.dtypes or resolve_dtypes(DEFAULT_DTYPES + _DTYPE_PAIRS):
        if len(dtypes) == 1:
            yield from _single_dtype_cases(info, dtypes[0], grid.shapes)
        else:
            yield from _mixed_dtype_cases(info, dtypes, grid.shapes)


def _database() -> Any:
    try:
        with progress.activity("loading torch's sample inputs (OpInfo)"):
            return importlib.import_module("torch.testing._internal.common_methods_invocations").op_db
    except ImportError as error:
        raise MsprobeError(
            f"torch's OpInfo needs {error.name}, which is missing; run: pip install expecttest numpy"
        ) from None


def _short_name(info: Any) -> str:
    return str(info.name).removeprefix("nn.functional.")


def _single_dtype_cases(info: Any, dtype: torch.dtype, shapes: tuple[Shape, ...]) -> Iterator[Case]:
    samples = _samples(info, dtype)
    template = _resizable_sample(info, samples)
    if shapes:
        yield from map(template.with_shape, shapes) if template else ()
        return
    yield from samples[:: math.ceil(len(samples) / _MAX_SAMPLES_RUN) or 1]
    if template:
        yield from map(template.with_shape, _SHAPES)
        yield from _layouts_and_special_values(template.with_shape(_UNALIGNED_SHAPE), may_reshape=True)
        if (images := template.with_shape(_IMAGE_SHAPE).with_layout("channels_last")) and _runs_on_cpu(images):
            yield images
    elif samples:
        yield from _layouts_and_special_values(max(samples, key=_input_bytes), may_reshape=False)


def _mixed_dtype_cases(info: Any, dtypes: DtypeGroup, shapes: tuple[Shape, ...]) -> Iterator[Case]:
    template = _resizable_sample(info, _samples(info, torch.float32))
    if template and len(template.operands) >= len(dtypes):
        mixed = template.with_dtypes(dtypes)
        if _runs_on_cpu(mixed.with_shape(_UNALIGNED_SHAPE)):
            yield from map(mixed.with_shape, shapes or [_UNALIGNED_SHAPE])


def _samples(info: Any, dtype: torch.dtype) -> list[Case]:
    if not (info.supports_dtype(dtype, "cpu") or info.supports_dtype(dtype, "cuda")):
        return []
    name = ".".join(filter(None, (_short_name(info), info.variant_test_name)))
    differentiable = info.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        inputs = info.sample_inputs("cpu", dtype, requires_grad=differentiable)
        samples = list(itertools.islice(inputs, _MAX_SAMPLES_READ))
    arguments = (tree_map(generators.as_operand, ((each.input, *each.args), dict(each.kwargs))) for each in samples)
    spec = spec_of_function(info.name)
    return [Case(name, spec, info.op, args, kwargs, f"sample {n}") for n, (args, kwargs) in enumerate(arguments)]


def _input_bytes(case: Case) -> int:
    return sum(operand.nbytes for operand in case.operands)


def _resizable_sample(info: Any, samples: list[Case]) -> Case | None:
    """Return a sample whose tensors have one shape and dtype, and that torch also accepts in other shapes."""
    generate = _domain_generator(info)
    for sample in sorted(samples, key=lambda sample: -len(sample.operands)):
        if len({(operand.shape, operand.dtype) for operand in sample.operands}) == 1 and sample.operands[0].shape:
            template = replace(sample, variant="").map_operands(lambda _, each: replace(each, generate=generate))
            if all(_runs_on_cpu(template.with_shape(shape)) for shape in (_UNALIGNED_SHAPE, _UNALIGNED_SHAPE[::-1])):
                return template
    return None


def _domain_generator(info: Any) -> TensorGenerator:
    domain: Any = getattr(info, "domain", None) or (None, None)
    low, high = domain
    if low is None and high is None:
        return generators.normal(3.0)
    return generators.uniform(
        high - _DOMAIN_WIDTH if low is None else low, low + _DOMAIN_WIDTH if high is None else high
    )


def _layouts_and_special_values(case: Case, *, may_reshape: bool) -> Iterator[Case]:
    yield from filter(None, (case.with_layout(layout) for layout in LAYOUTS if layout != "contiguous"))
    yield from generators.special_value_cases(case, may_reshape=may_reshape)


def _runs_on_cpu(case: Case) -> bool:
    """Return whether torch accepts the case. One dtype is tried as fp32, since an old torch has few 16-bit kernels."""
    if len({operand.dtype for operand in case.operands}) == 1:
        case = case.with_dtypes((torch.float32,))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            case.bind(case.function, case.make_tensors(CPU), CPU)()
    except Exception:
        return False
    return True
