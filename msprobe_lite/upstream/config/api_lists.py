"""Translates upstream's lists of Python functions into patterns for the operators that those functions call."""

import difflib
import fnmatch
import importlib.util
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

# Functions, and the operators that do their work, on any device. Every other function is its own operator.
_ROWS = """
    linear: addmm mm matmul npu_linear
    matmul linalg.matmul: matmul mm bmm mv dot
    einsum: bmm matmul
    tensordot chain_matmul linalg.multi_dot: mm matmul
    bilinear: _trilinear
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d: convolution convolution_overrideable
    scaled_dot_product_attention: _scaled_dot_product_* npu_fusion_attention npu_fusion_attention_v3
    softmax softmin: _softmax
    log_softmax: _log_softmax
    cross_entropy: _log_softmax nll_loss nll_loss2d
    nll_loss: nll_loss nll_loss2d
    ctc_loss: _ctc_loss
    layer_norm: native_layer_norm
    group_norm: native_group_norm
    rms_norm: _fused_rms_norm
    batch_norm instance_norm: native_batch_norm _native_batch_norm_legit* cudnn_batch_norm
    embedding: embedding embedding_dense
    embedding_bag: _embedding_bag*
    dropout dropout1d dropout2d dropout3d: native_dropout _npu_dropout bernoulli_
    relu: relu threshold_backward
    relu6: hardtanh
    selu: elu
    prelu: _prelu_kernel
    rrelu: rrelu_with_noise
    logsigmoid: log_sigmoid
    max_pool1d max_pool2d max_pool1d_with_indices: max_pool2d_with_indices
    max_pool3d: max_pool3d_with_indices
    avg_pool1d: avg_pool2d
    adaptive_avg_pool1d adaptive_avg_pool2d: _adaptive_avg_pool2d
    adaptive_avg_pool3d: _adaptive_avg_pool3d
    adaptive_max_pool1d: adaptive_max_pool2d
    interpolate upsample upsample_nearest upsample_bilinear: upsample_* _upsample_*
    grid_sample grid_sampler: grid_sampler_?d
    affine_grid: affine_grid_generator
    pad: constant_pad_nd reflection_pad?d replication_pad?d
    unfold: im2col
    fold: col2im
    to type_as float half bfloat16 double int long short char byte bool: _to_copy
    concat concatenate hstack vstack dstack row_stack column_stack: cat
    tile: repeat
    fliplr flipud: flip
    take_along_dim: gather
    getitem: index
    setitem: index_put_
    argsort msort: sort
    argwhere: nonzero
    unique: _unique2
    max: max maximum
    min: min minimum
    norm vector_norm linalg.norm: linalg_vector_norm
    cdist: _cdist
    pdist: _pdist
    cross: linalg_cross
    inverse linalg.inv: linalg_inv_ex
    svd linalg.svd linalg.svdvals: _linalg_svd
    det linalg.det: _linalg_det
    slogdet logdet linalg.slogdet: _linalg_slogdet
    linalg.solve: _linalg_solve_ex
    qr: linalg_qr
    absolute: abs
    clip: clamp
    fix: trunc
    square: pow
    negative: neg
    subtract: sub
    multiply outer ger: mul
    divide true_divide truediv: div
    floordiv: floor_divide
    mod: remainder
    and: bitwise_and
    or: bitwise_or
    xor: bitwise_xor
    greater: gt
    greater_equal: ge
    less: lt
    less_equal: le
    not_equal: ne
"""
_OPERATORS_OF_FUNCTION = {
    function: operators.split()
    for functions, _, operators in (row.partition(":") for row in _ROWS.strip().splitlines())
    for function in functions.split()
}
# Parts of the names of torch_npu's operators, of collectives, and of Python's operator methods.
_NOT_IN_ATEN = "npu|all_?(reduce|gather|to_?all)|reduce_scatter|^(broadcast|reduce)_?$|^__"
_FORMS = ("", "_forward", "_backward", "_backward_data", "_grad")
_DUNDER_NAMES = "add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|matmul|eq|ne|lt|le|gt|ge|getitem|setitem"
# As in `Functional.linear.0.forward`. All but the function may be left out.
_CALL = re.compile(
    r"((?P<kind>Functional|Tensor|Torch|NPU|Aten|VF)\.)?(?P<function>(linalg\.)?\w+)"
    r"(?P<which>(\.\d+)?(\.(forward|backward))?)\.?",
    re.ASCII,
)


class Translation(NamedTuple):
    """The patterns for one of upstream's lists."""

    # For `include` and `exclude`. They match no module name.
    patterns: tuple[str, ...]
    # They tell the user where the patterns differ from the list.
    notes: tuple[str, ...]


@cache
def _aten_operators() -> dict[str, bool]:
    """Return, for each aten operator, whether it has a kernel that computes.

    The list is read from torch's `native_functions.yaml`, because the server's main process does not load torch.
    """
    computes: dict[str, bool] = {}
    spec = importlib.util.find_spec("torchgen")
    listing = Path((spec and spec.origin) or "").parent / "packaged/ATen/native/native_functions.yaml"
    for entry in listing.read_text("utf-8").split("\n- func: ")[1:] if listing.is_file() else ():
        name, is_view = re.split(r"[.(]", entry)[0], re.search(r"-> Tensor\(a\)", entry)
        has_kernel = re.search(r"^  structured_delegate:|^    (?!CompositeImplicit)[A-Z][\w, ]*: \w", entry, re.M)
        is_out = re.search(r"\*,.*Tensor\(a!\)", entry.partition(" -> ")[0])
        computes[name] = computes.get(name, False) or bool(has_kernel and not is_view and not is_out)
    return computes


def _function_warning(function: str, operators: list[str], is_substring: bool) -> str:
    aten = _aten_operators()
    if not aten or "npu" in function or function.removesuffix("_") in _OPERATORS_OF_FUNCTION:
        return ""
    if any(aten.get(name + form) for name in operators for form in _FORMS):
        return ""
    if is_substring and any(function in name for name, computes in aten.items() if computes):
        return ""
    known = [*_OPERATORS_OF_FUNCTION, *filter(aten.get, aten)]
    close = [] if aten.keys() & operators else difflib.get_close_matches(function, known, 1, 0.8)
    return f"{function} has no operator of its own to pick" + (f" (did you mean {close[0]}?)" if close else "")


def pattern_warnings(patterns: Sequence[str]) -> list[str]:
    """Return a sentence for each operator pattern that, as far as torch's own list shows, will match no call.

    Operators outside aten are not known here, so a pattern with another namespace gets no warning.
    """
    aten, warnings = _aten_operators(), []
    names = {}
    for pattern in (alternative for each in patterns for alternative in each.split("|")):
        match = re.fullmatch(r"(?:aten(?:::|\.)([^.:]+)(?:\..*)?|([^.:]+))", pattern.lower())
        if aten and match and not re.search(_NOT_IN_ATEN, pattern.lower()):
            names[pattern] = match[1] or match[2]
    for pattern, name in names.items():
        called = _OPERATORS_OF_FUNCTION.get(name, [name])
        if name not in called and not aten.get(name):
            if not any(fnmatch.filter(called, other) for other in names.values()):
                warnings.append(f"`{pattern}` matches no call under attach, where it runs as {', '.join(called)}")
        elif not fnmatch.filter([*aten, *_OPERATORS_OF_FUNCTION], name):
            close = difflib.get_close_matches(name.strip("*"), [*filter(aten.get, aten)], 3, 0.7)
            advice = f"did you mean `{'` or `'.join(close)}`?" if close else "write one of your own with its namespace"
            warnings.append(f"`{pattern}` matches none of torch's operators; {advice}")
    return warnings


def _operators_of(function: str) -> list[str]:
    if dunder := re.fullmatch(rf"__([ri]?)({_DUNDER_NAMES})__", function):
        function = "rsub" if function == "__rsub__" else dunder[2] + "_" * (dunder[1] == "i")
    stem = function.removesuffix("_")
    usual = re.sub(r"^arc(?=sin|cos|tan)", "a", stem).replace(".", "_")
    in_place = "_" * (stem != function)
    return [
        name if name.endswith(("_", "_backward")) else name + in_place
        for name in _OPERATORS_OF_FUNCTION.get(stem, [usual])
    ]


def _patterns(operators: Iterable[str]) -> list[str]:
    return [f"{space}::{operator}{form}" for operator in operators for space in ("aten", "npu") for form in _FORMS]


def translate(entries: Iterable[str], *, as_substrings: bool = False, keep: Iterable[str] = ()) -> Translation:
    """Return the operator patterns for a list of function names.

    With `as_substrings`, an entry stands for every function whose name contains it, as in upstream's `list`.
    The operators of the functions in `keep` are left out.
    """
    kept = {operator for function in keep for operator in _operators_of(function)}
    patterns, notes = [], []
    for entry in entries:
        if not (call := _CALL.fullmatch(entry)):
            notes.append(f"{entry!r} names no function, and is left out")
            continue
        function = call["function"] if "npu" in call["function"] else call["function"].lower()
        is_substring = as_substrings and not call["which"]
        similar = (
            [known for known in _OPERATORS_OF_FUNCTION if function in known]
            if is_substring and not call["kind"]
            else []
        )
        called = dict.fromkeys(name for known in (function, *similar) for name in _operators_of(known))
        operators = [name for name in called if name not in kept]
        # Upstream's own clients and dumps do name the function.
        spellings = [f"*::{function.replace('.', '_')}"] * (function not in kept) + _patterns(operators)
        spellings += [f"*::{'*' * (not call['kind'])}{function}*"] * is_substring
        # One pattern for each entry, so that it counts as matched if any of its spellings is.
        patterns += ["|".join(dict.fromkeys(spellings))] if spellings else []
        if call["which"]:
            notes.append(f"{entry} is taken as every call of {function}")
        if warning := _function_warning(function, list(called), is_substring):
            notes.append(warning)
        elif operators != [function]:
            shown = ", ".join(name for name in operators if name != function or not similar)
            notes.append(f"{function} stands for {shown or 'no operator that the white list lacks'}")
    return Translation(tuple(dict.fromkeys(patterns)), tuple(notes))
