"""Finds the function that one of upstream's API names stands for.

The tables are filled from torch's list of operators and from the names below. A client's name is only a key.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from msprobe_lite.errors import CannotCheck, SkipCause
from msprobe_lite.operators import schema
from msprobe_lite.operators.names import bare_name, namespace
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.registry import lookup

Function = Callable[..., Any]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_VIEWS = _names("""
    adjoint alias broadcast_to chunk diagonal dsplit expand expand_as hsplit linalg_diagonal moveaxis movedim narrow
    permute real select slice split split_with_sizes squeeze squeeze_ swapaxes swapdims swapdims_ t t_ tensor_split
    transpose transpose_ unbind unflatten unfold unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze unsqueeze_
    view view_as vsplit
""")
# No operator has the name of one of these functions.
_FUNCTIONAL = _names("""
    adaptive_max_pool1d_with_indices adaptive_max_pool2d_with_indices adaptive_max_pool3d_with_indices affine_grid
    cross_entropy dropout1d dropout2d dropout3d fold fractional_max_pool2d_with_indices
    fractional_max_pool3d_with_indices gaussian_nll_loss grid_sample gumbel_softmax interpolate local_response_norm
    logsigmoid lp_pool1d lp_pool2d lp_pool3d max_unpool1d multi_head_attention_forward multilabel_soft_margin_loss
    normalize softmin softsign tanhshrink triplet_margin_with_distance_loss upsample upsample_bilinear upsample_nearest
""")
_METHODS = _names("""
    __add__ __bool__ __div__ __eq__ __floordiv__ __ge__ __getitem__ __gt__ __iadd__ __idiv__ __ifloordiv__ __imod__
    __imul__ __ipow__ __isub__ __le__ __lt__ __matmul__ __mod__ __mul__ __ne__ __nonzero__ __pow__ __radd__ __rdiv__
    __rmod__ __rmul__ __ror__ __rpow__ __rsub__ __rxor__ __setitem__ __sub__ __truediv__ bfloat16 bool byte cfloat char
    double float half int long lu short unique
""")
_NOT_A_COMPUTATION = "it computes nothing"
_OWN_CALLS_NOTE = "; 8.1.2 also sends the calls with which it copies and saves its own tensors"
NO_CAST = f"it casts nothing, and only moves a tensor between devices{_OWN_CALLS_NOTE}"
_REASONS = {
    "stride": f"{_NOT_A_COMPUTATION}{_OWN_CALLS_NOTE}",
    **dict.fromkeys(
        _names("empty empty_like empty_strided new_empty new_empty_strided resize_ resize_as_"),
        "it leaves memory unwritten",
    ),
    **dict.fromkeys(
        _names("numpy detach set_ as_strided _reshape_alias _unsafe_view view_as_complex view_as_real"),
        _NOT_A_COMPUTATION,
    ),
}
_NOT_REPLAYED = {
    "distributed": "a collective cannot be checked from one rank's call",
    "mindspeed": "there is no reference for MindSpeed's operators",
}

# Where a reference takes the rest of its arguments by name, these are their names in the order of the schema.
_ATTENTION = """
    pse padding_mask atten_mask scale keep_prob pre_tockens next_tockens inner_precise prefix actual_seq_qlen
    actual_seq_kvlen sparse_mode gen_mask_parallel sync softmax_layout sink dropout_mask seed offset
"""
_FURTHER_POSITIONS = dict.fromkeys(("npu_fusion_attention", "npu_fusion_attention_v3"), tuple(_ATTENTION.split()))


@cache
def _replayable_operators() -> dict[str, list[schema.Overload]]:
    table = defaultdict(list)
    for qualified in sorted(torch._C._dispatch_get_all_op_names()):
        space, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        found = schema.find_overload(f"{space}.{name}.{overload or 'default'}")
        if found is not None and (name in _VIEWS or lookup(found).is_safe_to_replay):
            table[name].append(found)
    return dict(table)


@cache
def _functions() -> dict[tuple[str, str], list[Function]]:
    table: dict[tuple[str, str], list[Function]] = defaultdict(list)

    def register(kind: str, name: str, owner: object, attribute: str) -> None:
        if inspect.isroutine(function := getattr(owner, attribute, None)):
            table[kind, name].append(function)

    for name, overloads in _replayable_operators().items():
        # The name of the overload is not sent. Overloads that take a Scalar are tried first, and those with `out` last.
        table["aten", name] = sorted(overloads, key=lambda op: (len(schema.written_arguments(op)), _tensor_count(op)))
        register("torch", name, torch, name)
        register("vf", name, torch, name)
    for name in _replayable_operators().keys() | _METHODS:
        register("tensor", name, torch.Tensor, name)
    for name in _replayable_operators().keys() | _FUNCTIONAL:
        register("functional", name, torch.nn.functional, name)
    for name in (name for name in _replayable_operators() if name.startswith("linalg_")):
        # From 8.1.2 on, `torch.linalg.norm` has the name of `torch.norm`.
        for spelling in (name, short := name.removeprefix("linalg_")):
            register("torch", spelling, torch.linalg, short)
    return dict(table)


def _tensor_count(op: schema.Overload) -> int:
    return sum(str(argument.type) == "Tensor" for argument in op._schema.arguments)


def find_functions(op: str) -> list[Function]:
    """Return every function that the name may stand for, or raise `CannotCheck`."""
    kind, name = namespace(op), bare_name(op)
    if found := _functions().get((kind, name)):
        return found
    if reason := _NOT_REPLAYED.get(kind) or _REASONS.get(name):
        raise CannotCheck(reason, SkipCause.NO_REFERENCE if kind in _NOT_REPLAYED else SkipCause.NO_VALUES)
    if kind == "npu" or name.startswith(("npu_", "_npu_")):
        raise CannotCheck(
            "there is no reference for this operator; @msprobe_lite.bench registers one", SkipCause.NO_REFERENCE
        )
    raise CannotCheck(
        f"torch {torch.__version__} has no function of that name that only computes", SkipCause.NO_REFERENCE
    )


def find_fused_operator(op: str) -> tuple[str, Reference] | None:
    """Return the name and reference of the torch_npu operator that the API calls, or None.

    In backward, upstream lists torch_npu's operators under `Aten`, with all the others.
    """
    kind, name = namespace(op), bare_name(op)
    if kind != "npu" and (kind != "aten" or (kind, name) in _functions()):
        return None
    for candidate in (f"npu.{name}.default", f"atb.{name.removeprefix('atb_')}.default"):
        if reference := lookup(candidate).reference:
            return candidate, reference
    return None


def find_backward_operator(op: str) -> schema.Overload | None:
    """Return the aten backward operator of this name if it has a reference, or None.

    Such an operator cannot be replayed, because its inputs come from the forward kernel of the same device.
    """
    overloads = _replayable_operators().get(bare_name(op), ()) if namespace(op) == "aten" and "backward" in op else ()
    return next((each for each in overloads if lookup(each).reference and not schema.written_arguments(each)), None)


def bind_reference_arguments(op: str, reference: Reference, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments by name, for a call of `reference`.

    The server has no torch_npu schemas, but a reference lists its parameters in the order of the schema.
    """
    parameters = inspect.signature(reference.function).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    names += _FURTHER_POSITIONS.get(bare_name(op), ())
    if any(value is not None for value in args[len(names) :]):
        raise CannotCheck(f"the reference models only its first {len(names)} arguments", SkipCause.NO_REFERENCE)
    return dict(zip(names, args, strict=False)) | kwargs
