"""Makes the interpreter hold every floating-point value in fp64, and round or perturb it as a run asks.

Triton's own types stay as they are, so a kernel takes the same branches and addresses as on the device.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from msprobe_lite.capture.sources.triton.messages import DTYPES, Run

Handle: Any = interpreter.TensorHandle
_Builder: Any = interpreter.InterpreterBuilder

_LARGEST = {
    "fp8e4nv": 448.0,
    "fp8e5": 57344.0,
    "fp16": 65504.0,
    "bf16": 3.3895313892515355e38,
    "fp32": 3.4028234663852886e38,
}
# The operations whose results a device rounds.
_ROUNDED = (
    "fadd fsub fmul fdiv precise_divf fma exp exp2 log log2 sqrt precise_sqrt rsqrt sin cos erf fp_trunc fp_to_fp"
)
_SAME_IN_NUMPY = """
    exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh
    floor ceil trunc rint fmod hypot copysign abs
"""
# The interpreter has none of libdevice. Each of these takes and returns arrays.
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "nearbyint": np.rint,
    "fast_expf": np.exp,
    "fast_logf": np.log,
    "fast_log2f": np.log2,
    "fast_tanhf": np.tanh,
    "sqrt_rn": np.sqrt,
    "pow": np.power,
    "fast_powf": np.power,
    "div_rn": np.divide,
    "fast_dividef": np.divide,
    "isnan": np.isnan,
    "isinf": np.isinf,
    "finitef": np.isfinite,
    "signbit": np.signbit,
    "erf": np.vectorize(math.erf, [float]),
    "erfc": np.vectorize(math.erfc, [float]),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "llrint": lambda x: np.rint(x).astype(np.int64),
}

_run, _noise = Run([], 0.0), np.random.default_rng(0)


def configure(run: Run) -> None:
    """Round or perturb as this run asks, from now on."""
    global _run, _noise
    _run, _noise = run, np.random.default_rng(run.seed)


def rounded(values: Any, dtype: str) -> Any:
    """Return fp64 values rounded to the nearest ones of a floating-point dtype."""
    if (form := DTYPES[dtype][1]) is None or dtype not in _LARGEST:
        return values
    step = np.exp2(np.maximum(np.frexp(values)[1] - 1, form[1]) - float(form[0]))
    nearest, largest = np.rint(values / step) * step, _LARGEST[dtype]
    # Casts to 8 bits saturate.
    return np.where(np.abs(nearest) > largest, np.sign(values) * (largest if "fp8" in dtype else np.inf), nearest)


def libdevice_functions() -> dict[str, Callable[..., Any]]:
    """Return replacements for the functions of libdevice, which take and return Triton's tensors."""

    def lift(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **_builder: Any) -> Any:
            tensors = [each for each in args if isinstance(each, tl.tensor)]
            like = max(tensors, key=lambda each: each.handle.data.size)
            data = np.asarray(
                function(
                    *(
                        each.handle.data if isinstance(each, tl.tensor) else getattr(each, "value", each)
                        for each in args
                    )
                )
            )
            dtype = {"b": tl.int1, "i": tl.int64}.get(data.dtype.kind, tensors[0].dtype)
            return tl.tensor(
                _perturbed(Handle(data, dtype)),
                tl.block_type(dtype, like.type.shape) if like.type.is_block() else dtype,
            )

        return call

    return {name: lift(function) for name, function in _LIBDEVICE.items()}


def _is_float(dtype: Any) -> bool:
    return bool(dtype.scalar.is_floating())


def _perturbed(handle: Any, like: str = "") -> Any:
    """Return a result moved by its share of the noise. With `like`, even an exact value moves, as one of that dtype."""
    if not _run.perturbations or handle.data.dtype.kind != "f":
        return handle
    data, dtype = handle.data, str(handle.dtype.scalar)
    moved = data * (1 + _run.perturbations[like or dtype] * _noise.uniform(-1, 1, data.shape))
    # An exact result may be an index, or may be compared for equality.
    return Handle(moved if like else np.where(rounded(data, dtype) == data, data, moved), handle.dtype)


def _init_handle(self: Any, data: Any, dtype: Any, *_attributes: Any) -> None:
    if (data := np.asarray(data)).dtype.kind == "f":
        data = data.astype(np.float64, copy=False)
        data = rounded(data, str(dtype.scalar)) if _run.rounds and _is_float(dtype) else data
    # The interpreter gives a comparison the type of its operands.
    self.data, self.dtype, self.attr = data, tl.int1 if data.dtype.kind == "b" else dtype, {}


def _cast(_builder: Any, source: Any, target: Any, *_rounding: Any) -> Any:
    return Handle(source.data.astype(interpreter._get_np_dtype(target)), target.scalar)


def _bitcast(_builder: Any, source: Any, target: Any) -> Any:
    data, old, new = source.data, str(source.dtype.scalar), str(target.scalar)
    if "fp8" in old + new and old != new:
        raise NotImplementedError("a bit cast of an 8-bit float")
    if data.dtype.kind == "f" and old != new:
        data = rounded(data, old).astype(DTYPES["fp32" if old == "bf16" else old][0])
        data = (data.view(np.uint32) >> 16).astype(np.uint16) if old == "bf16" else data
    if not _is_float(target):
        return Handle(data.view(interpreter._get_np_dtype(target)), target.scalar)
    if old == new:
        return source
    data = (
        (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32) if new == "bf16" else data.view(DTYPES[new][0])
    )
    return Handle(data, target.scalar)


def _dot(_builder: Any, left: Any, right: Any, total: Any, precision: Any, *_rest: Any) -> Any:
    if total.data.dtype.kind != "f":
        return Handle(np.matmul(left.data, right.data, dtype=total.data.dtype) + total.data, total.dtype.scalar)
    # Unless it is told otherwise, a device multiplies fp32 with the fraction bits of fp16, and truncates to them.
    is_reduced = str(left.dtype.scalar) == "fp32" and "IEEE" not in str(precision).upper()
    left, right = (_perturbed(each, "tf32" if is_reduced else str(total.dtype.scalar)) for each in (left, right))
    return _perturbed(Handle(np.matmul(left.data, right.data) + total.data, total.dtype.scalar))


def _with_perturbed_result(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: _perturbed(method(*args))


def _with_perturbed_terms(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a sum. Its error depends on the size of its terms, and not on that of the result."""
    return lambda self, terms: method(self, tl.tensor(_perturbed(terms.handle, str(terms.dtype)), terms.type))


def _patch() -> None:
    numpy_dtype, fits = interpreter._get_np_dtype, getattr(interpreter, "_validate_np_data_size", None)
    interpreter._get_np_dtype = lambda dtype: np.dtype(np.float64) if _is_float(dtype) else numpy_dtype(dtype)
    if fits is not None:
        interpreter._validate_np_data_size = lambda data, dtype: data.dtype.kind == "f" or fits(data, dtype)
    np.seterr(all="ignore")
    Handle.__init__ = _init_handle
    exponential = _Builder.create_exp
    methods = {
        "cast_impl": _cast,
        "create_fp_to_fp": _cast,
        "create_bitcast": _bitcast,
        "create_dot": _dot,
        "create_fabs": lambda self, x: self.unary_op(x, np.abs),
        "create_erf": lambda self, x: self.unary_op(x, _LIBDEVICE["erf"]),
        # A device rounds the argument once more, when it changes the base to 2.
        "create_exp": lambda self, x: exponential(self, _perturbed(x, "exp")),
        "create_maxnumf": lambda self, x, y: self.binary_op(x, y, np.fmax),
        "create_minnumf": lambda self, x, y: self.binary_op(x, y, np.fmin),
        "get_bf16": lambda _self, value: Handle(rounded(np.array([float(value)]), "bf16"), tl.bfloat16),
    }
    for name, method in methods.items():
        setattr(_Builder, name, method)
    for name in _ROUNDED.split():
        setattr(_Builder, f"create_{name}", _with_perturbed_result(getattr(_Builder, f"create_{name}")))
    interpreter.ReduceOps.sum = _with_perturbed_terms(interpreter.ReduceOps.sum)
    interpreter.ScanOps.cumsum = _with_perturbed_terms(interpreter.ScanOps.cumsum)


_patch()
