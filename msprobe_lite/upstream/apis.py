"""The closed tables through which upstream's names become functions.

They are filled from torch's own list of operators and the names below. What a client sends is only ever a key.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from msprobe_lite.bench_functions import Reference, reference_for
from msprobe_lite.compare.replay import CannotJudge
from msprobe_lite.operators import kinds, schemas
from msprobe_lite.operators.names import bare_name, families, namespace
from msprobe_lite.records.result import SkipCause

Function = Callable[..., Any]

_VIEWS = families("""
    adjoint alias broadcast_to chunk diagonal dsplit expand expand_as hsplit linalg_diagonal moveaxis movedim narrow
    permute real select slice split split_with_sizes squeeze squeeze_ swapaxes swapdims swapdims_ t t_ tensor_split
    transpose transpose_ unbind unflatten unfold unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze unsqueeze_
    view view_as vsplit
""")
# These have no operator of their own name.
_FUNCTIONAL = families("""
    adaptive_max_pool1d_with_indices adaptive_max_pool2d_with_indices adaptive_max_pool3d_with_indices affine_grid
    cross_entropy dropout1d dropout2d dropout3d fold fractional_max_pool2d_with_indices
    fractional_max_pool3d_with_indices gaussian_nll_loss grid_sample gumbel_softmax interpolate local_response_norm
    logsigmoid lp_pool1d lp_pool2d lp_pool3d max_unpool1d multi_head_attention_forward multilabel_soft_margin_loss
    normalize softmin softsign tanhshrink triplet_margin_with_distance_loss upsample upsample_bilinear upsample_nearest
""")
_METHODS = families("""
    __add__ __bool__ __div__ __eq__ __floordiv__ __ge__ __getitem__ __gt__ __iadd__ __idiv__ __ifloordiv__ __imod__
    __imul__ __ipow__ __isub__ __le__ __lt__ __matmul__ __mod__ __mul__ __ne__ __nonzero__ __pow__ __radd__ __rdiv__
    __rmod__ __rmul__ __ror__ __rpow__ __rsub__ __rxor__ __setitem__ __sub__ __truediv__ bfloat16 bool byte cfloat char
    double float half int long lu short unique
""")
_NOT_A_COMPUTATION = "it computes nothing"
_STRAY = "; 8.1.2 also sends the calls with which it copies and saves its own tensors"
NO_CAST = f"it casts nothing, and only moves a tensor between devices{_STRAY}"
_REASONS = {
    "stride": f"{_NOT_A_COMPUTATION}{_STRAY}",
    **dict.fromkeys(
        families("empty empty_like empty_strided new_empty new_empty_strided resize_ resize_as_"),
        "it leaves memory unwritten",
    ),
    **dict.fromkeys(
        families("numpy detach set_ as_strided _reshape_alias _unsafe_view view_as_complex view_as_real"),
        _NOT_A_COMPUTATION,
    ),
}
_NOT_REPLAYED = {
    "distributed": "a collective cannot be judged from one rank's call",
    "mindspeed": "there is no reference for MindSpeed's operators",
}

# Where a reference takes the rest of its arguments by name, these are their names in the order of the schema.
_ATTENTION = """
    pse padding_mask atten_mask scale keep_prob pre_tockens next_tockens inner_precise prefix actual_seq_qlen
    actual_seq_kvlen sparse_mode gen_mask_parallel sync softmax_layout sink dropout_mask seed offset
"""
_FURTHER_POSITIONS = dict.fromkeys(("npu_fusion_attention", "npu_fusion_attention_v3"), tuple(_ATTENTION.split()))


@cache
def _operators() -> dict[str, list[schemas.Overload]]:
    table = defaultdict(list)
    for qualified in sorted(torch._C._dispatch_get_all_op_names()):
        space, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        found = schemas.find(f"{space}.{name}.{overload or 'default'}")
        if found is not None and (name in _VIEWS or kinds.only_computes(found)):
            table[name].append(found)
    return dict(table)


@cache
def _table() -> dict[tuple[str, str], list[Function]]:
    table: dict[tuple[str, str], list[Function]] = defaultdict(list)

    def enter(kind: str, name: str, owner: object, attribute: str) -> None:
        if inspect.isroutine(function := getattr(owner, attribute, None)):
            table[kind, name].append(function)

    for name, overloads in _operators().items():
        # The name of the overload is not sent. A number fits a Scalar first, and `out` is the last resort.
        table["aten", name] = sorted(overloads, key=lambda op: (len(schemas.written_arguments(op)), _tensors_of(op)))
        enter("torch", name, torch, name)
        enter("vf", name, torch, name)
    for name in _operators().keys() | _METHODS:
        enter("tensor", name, torch.Tensor, name)
    for name in _operators().keys() | _FUNCTIONAL:
        enter("functional", name, torch.nn.functional, name)
    for name in (name for name in _operators() if name.startswith("linalg_")):
        # From 8.1.2 on, `torch.linalg.norm` has the name of `torch.norm`.
        for spelling in (name, short := name.removeprefix("linalg_")):
            enter("torch", spelling, torch.linalg, short)
    return dict(table)


def _tensors_of(op: schemas.Overload) -> int:
    return sum(str(argument.type) == "Tensor" for argument in op._schema.arguments)


def functions_named(op: str) -> list[Function]:
    """Each that the name may stand for."""
    kind, name = namespace(op), bare_name(op)
    if found := _table().get((kind, name)):
        return found
    if reason := _NOT_REPLAYED.get(kind) or _REASONS.get(name):
        raise CannotJudge(reason, SkipCause.NO_REFERENCE if kind in _NOT_REPLAYED else SkipCause.NO_VALUES)
    if kind == "npu" or name.startswith(("npu_", "_npu_")):
        raise CannotJudge(
            "there is no reference for this operator; @msprobe.bench registers one", SkipCause.NO_REFERENCE
        )
    raise CannotJudge(
        f"torch {torch.__version__} has no function of that name that only computes", SkipCause.NO_REFERENCE
    )


def fused_operator(op: str) -> tuple[str, Reference] | None:
    """torch_npu's, if it has a reference. In backward, upstream files them under `Aten` with all the rest."""
    kind, name = namespace(op), bare_name(op)
    if kind != "npu" and (kind != "aten" or (kind, name) in _table()):
        return None
    for own in (f"npu.{name}.default", f"atb.{name.removeprefix('atb_')}.default"):
        if reference := reference_for(own):
            return own, reference
    return None


def device_kernel(op: str) -> schemas.Overload | None:
    """A backward operator that has a reference, since it is handed what only its own device's forward makes."""
    overloads = _operators().get(bare_name(op), ()) if namespace(op) == "aten" and "backward" in op else ()
    return next((each for each in overloads if reference_for(str(each)) and not schemas.written_arguments(each)), None)


def by_name(op: str, reference: Reference, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The server has no schema of torch_npu's, but a reference lists its arguments in the schema's order."""
    parameters = inspect.signature(reference.function).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD and each.name != "reading"]
    names += _FURTHER_POSITIONS.get(bare_name(op), ())
    if any(value is not None for value in args[len(names) :]):
        raise CannotJudge(f"the reference models only its first {len(names)} arguments", SkipCause.NO_REFERENCE)
    return dict(zip(names, args, strict=False)) | kwargs
