"""Cases from torch's own table of operators: its samples, and one of them grown to other shapes and values."""

import difflib
import importlib
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from msprobe_lite.records.call import stored_shape
from msprobe_lite.sweep import fills
from msprobe_lite.sweep.cases import CPU, LAYOUTS, Case, Operand, Shape, SweepError, in_dtypes, in_layout
from msprobe_lite.sweep.grid import Dtypes, Grid, dtypes_named

_DTYPES = ("float32", "float16", "bfloat16")
_PAIRS = ("float32+bfloat16", "bfloat16+float32", "float32+float16", "float16+bfloat16", "int32+float32")
# One element, no element, whole tiles, a tile and one over in each direction, a long row, and a large tensor.
_SHAPES = ((1, 1), (0, 7), (64, 128), (17, 33), (129, 257), (3, 4099), (1025, 1031))
_RAGGED, _IMAGES = (17, 33), (2, 3, 5, 7)
_SAMPLES = 8
_TRIED_SAMPLES = 200


def infos_named(name: str) -> list[Any]:
    """Every variant of the operator. The name of a gradient's operator stands for its forward's."""
    try:
        database = importlib.import_module("torch.testing._internal.common_methods_invocations").op_db
    except ImportError as error:
        raise SweepError(f"torch's OpInfo needs {error.name}; pip install {error.name}") from None
    wanted = name.replace("::", ".").replace("Aten.", "aten.").removeprefix("torch.").removeprefix("aten.")
    wanted = wanted.removesuffix("_backward")
    for spelling in (wanted, f"nn.functional.{wanted}"):
        if found := [info for info in database if info.name == spelling]:
            return found
    if found := [info for info in database if wanted in (info.aten_name, *(alias.name for alias in info.aliases))]:
        return found
    close = difflib.get_close_matches(wanted, {info.name.removeprefix("nn.functional.") for info in database}, 1)
    guess = f"did you mean `{close[0]}`? Otherwise " if close else ""
    raise SweepError(f"torch's OpInfo has no `{name}`; {guess}describe it in a TOML file, or give --from a recording")


def cases_of_info(info: Any, grid: Grid) -> Iterator[Case]:
    for dtypes in grid.dtypes or dtypes_named(_DTYPES + _PAIRS):
        is_pair = len(dtypes) > 1
        samples = _samples(info, torch.float32 if is_pair else dtypes[0])
        template = _template(info, samples)
        if not is_pair and not grid.shapes:
            yield from samples[:: -(-len(samples) // _SAMPLES) or 1]
            if template is None:
                yield from _variants(max(samples, key=_input_bytes), reshapes=False) if samples else ()
        if template is not None and not is_pair:
            yield from _grown(template, grid.shapes)
        elif template is not None and _takes(template, dtypes):
            yield from (_reshaped(in_dtypes(template, dtypes), shape) for shape in grid.shapes or [_RAGGED])


def _samples(info: Any, dtype: torch.dtype) -> list[Case]:
    if not (info.supports_dtype(dtype, "cpu") or info.supports_dtype(dtype, "cuda")):
        return []
    name = ".".join(filter(None, (info.name.removeprefix("nn.functional."), info.variant_test_name)))
    differentiable = info.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        samples = list(itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=differentiable), _TRIED_SAMPLES))
    given = (tree_map(_operand, ((sample.input, *sample.args), dict(sample.kwargs))) for sample in samples)
    return [Case(name, info.op, args, kwargs, f"sample {number}") for number, (args, kwargs) in enumerate(given)]


def _operand(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return value
    shape, strides = tuple(value.shape), value.stride()
    stored = value.detach().as_strided(stored_shape(shape, strides), strides).resolve_conj()
    return Operand(shape, value.dtype, fills.repeating(stored), value.requires_grad, strides)


def _input_bytes(case: Case) -> int:
    return sum(operand.nbytes for operand in case.operands)


def _template(info: Any, samples: list[Case]) -> Case | None:
    """A sample whose tensors have one shape, and which torch also takes at others."""
    domain: Any = getattr(info, "domain", None) or (None, None)
    low, high = domain
    if low is None and high is None:
        fill = fills.normal(3.0)
    else:
        fill = fills.uniform(high - 9 if low is None else low, low + 9 if high is None else high)
    for sample in sorted(samples, key=lambda sample: -len(sample.operands)):
        kinds = {(operand.shape, operand.dtype) for operand in sample.operands}
        if len(kinds) == 1 and sample.operands[0].shape:
            template = replace(sample, variant="").with_operands(lambda _, operand: replace(operand, fill=fill))
            if _runs(_reshaped(template, _RAGGED)) and _runs(_reshaped(template, _RAGGED[::-1])):
                return template
    return None


def _grown(template: Case, shapes: tuple[Shape, ...]) -> Iterator[Case]:
    yield from (_reshaped(template, shape) for shape in shapes or _SHAPES)
    if not shapes:
        yield from _variants(_reshaped(template, _RAGGED), reshapes=True)
        if (images := in_layout(_reshaped(template, _IMAGES), "channels_last")) and _runs(images):
            yield images


def _variants(case: Case, *, reshapes: bool) -> Iterator[Case]:
    yield from filter(None, (in_layout(case, layout) for layout in LAYOUTS[1:]))
    yield from fills.with_special_values(case, reshapes=reshapes)


def _reshaped(case: Case, shape: Shape) -> Case:
    return case.with_operands(lambda _, operand: replace(operand, shape=shape, strides=None))


def _takes(template: Case, dtypes: Dtypes) -> bool:
    return len(template.operands) >= len(dtypes) and _runs(_reshaped(in_dtypes(template, dtypes), _RAGGED))


def _runs(case: Case) -> bool:
    """In fp32 where all is of one dtype, since an old torch has few 16-bit kernels for the CPU."""
    if len({operand.dtype for operand in case.operands}) == 1:
        case = in_dtypes(case, (torch.float32,))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            case.bound(case.function, case.tensors(CPU), CPU)()
    except Exception:
        return False
    return True
