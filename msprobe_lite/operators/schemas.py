"""What an operator's schema and tags say."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch

from msprobe_lite.operators.names import families, family, namespace

Overload = Any  # torch._ops.OpOverload, whose attributes are untyped

# Views whose schema does not say so.
_UNDECLARED_VIEWS = families("_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk _reshape_alias")
# Under inference_mode these arrive whole, and copy when they must, though their schema says "view".
_MAY_COPY = families("to contiguous reshape reshape_as flatten ravel resolve_conj resolve_neg")
_NO_ARITHMETIC = families("""
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided _efficientzerotensor resize resize_as set
    _resize_output _local_scalar_dense item is_nonzero size stride numel dim storage_offset sym_size sym_stride
    sym_numel sym_storage_offset is_contiguous sym_is_contiguous is_same_size is_set_to is_pinned _pin_memory
    pin_memory record_stream _assert_async _assert_scalar _assert_tensor_metadata _linalg_check_errors _print
    _has_compatible_shallow_copy_type _has_same_storage_numel _fused_sdp_choice _use_cudnn_ctc_loss result_type
    is_floating_point is_complex is_conj is_neg is_inference sym_constrain_range sym_constrain_range_for_size
    _use_miopen_ctc_loss _cudnn_rnn_flatten_weight _cudnn_init_dropout_state
    npu::get_npu_format npu::get_storage_size npu::empty_with_format npu::npu_change_data_ptr
    _c10d_functional::wait_tensor _c10d_functional::_wrap_tensor_autograd c10d::barrier c10d::monitored_barrier
    is_coalesced c10d::check_for_nan c10d_functional::wait_tensor
""")
_BOOKKEEPING_NAMESPACES = families("prim profiler streams debug_mode_ops")
_COLLECTIVE_NAMESPACES = families("""
    c10d _c10d_functional c10d_functional _c10d_functional_autograd _dtensor symm_mem npu_custom_dist
""")
_DTYPE_CODES = dict(
    enumerate(
        [
            torch.uint8,
            torch.int8,
            torch.int16,
            torch.int32,
            torch.int64,
            torch.float16,
            torch.float32,
            torch.float64,
            torch.complex32,
            torch.complex64,
            torch.complex128,
            torch.bool,
        ]
    )
) | {15: torch.bfloat16}
_COMMUNICATOR_ARGUMENTS = ("hcom", "group")


@lru_cache(maxsize=4096)
def find(op: str) -> Overload | None:
    """The aten operator of that name, if this torch has it."""
    try:
        space, name, overload = op.split(".")
        found = getattr(getattr(torch.ops.aten, name), overload) if space == "aten" else None
    except (AttributeError, ValueError, RuntimeError):
        return None
    return found if isinstance(found, torch._ops.OpOverload) else None


def dtype_named_by(value: Any) -> torch.dtype | None:
    """torch_npu passes some dtypes as their ScalarType code."""
    return value if isinstance(value, torch.dtype) else _DTYPE_CODES.get(value)


@cache
def why_nothing_to_check(op: Overload) -> str:
    """Empty for an operator that computes something."""
    name = family(str(op))
    if name in _NO_ARITHMETIC or namespace(str(op)) in _BOOKKEEPING_NAMESPACES:
        return "no arithmetic"
    has_tensors = any("Tensor" in str(value.type) for value in (*op._schema.arguments, *op._schema.returns))
    if op.namespace == "aten" and not has_tensors:  # such as `promote_types`
        return "no arithmetic"
    if name in _UNDECLARED_VIEWS or torch.Tag.inplace_view in op.tags or (op.is_view and name not in _MAY_COPY):
        return "views"
    return ""


def is_collective(op: str) -> bool:
    return namespace(op) in _COLLECTIVE_NAMESPACES


def communicates(op: Overload) -> bool:
    if op.namespace == "fsdp":  # its copies name a group only to choose an allocator
        return False
    return is_collective(str(op)) or any(
        argument.name.startswith(_COMMUNICATOR_ARGUMENTS) and "str" in str(argument.type)
        for argument in op._schema.arguments
    )


@cache
def written_arguments(op: Overload) -> frozenset[str]:
    """Those that the schema admits to writing."""
    return frozenset(each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write)


def with_defaults(op: Overload, arguments: dict[str, Any]) -> dict[str, Any]:
    return _defaults(op) | arguments


@cache
def _defaults(op: Overload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments if _has_default(argument)}


def _has_default(argument: Any) -> bool:
    # A schema gives the default of an enum as a bare int, which the operator would not take back.
    return bool(argument.has_default_value()) and argument.name not in ("dtype", "layout", "memory_format")


def call_by_name(op: Overload, arguments: dict[str, Any]) -> Any:
    args, kwargs = by_position(op, arguments)
    return op(*args, **kwargs)


def by_name(op: Overload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs


def by_position(op: Overload, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Up to the first argument left out, because an old torch cannot take `self` as a keyword."""
    positional = []
    for argument in op._schema.arguments:
        if argument.kwarg_only or argument.name not in arguments:
            break
        positional.append(argument.name)
    keywords = {name: value for name, value in arguments.items() if name not in positional}
    return tuple(arguments[name] for name in positional), keywords
