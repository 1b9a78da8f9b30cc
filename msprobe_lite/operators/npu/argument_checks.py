"""Finds arguments of an NPU's fused operators that the caller probably did not mean.

Each public function is one of the `argument_checks` of some operators' `NpuBehavior`. It returns a description of the
mistake, or an empty string.
"""

from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.attention import TOKEN_POSITIONS
from msprobe_lite.bench_functions.rotary import rotate_half
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.records.call import TensorSnapshot

_SAMPLE_SIZE = 1 << 16


def _first_present(arguments: Arguments, *names: str) -> Any:
    return next((arguments[name] for name in names if name in arguments), None)


def _to_list(numbers: TensorSnapshot | list[int] | None) -> list[int]:
    return numbers.tensor().tolist() if isinstance(numbers, TensorSnapshot) else numbers or []


def _query_layout(arguments: Arguments) -> str:
    return str(arguments.get("input_layout", "BSH")).upper().partition("_")[0]


def _median_magnitude(snapshot: TensorSnapshot) -> float:
    """Return the median magnitude of the nonzero elements. Zeros are left out because a cache is mostly zeros."""
    values = snapshot.values.flatten()
    sizes = values[:: len(values) // _SAMPLE_SIZE | 1].double().abs()
    return float(sizes[sizes > 0].median())


def scale_left_out(arguments: Arguments) -> str:
    """Report attention whose scale is left at 1 although its queries are not scaled."""
    if _first_present(arguments, "scale", "softmax_scale") not in (None, 1):
        return ""
    query, key = arguments["query"], arguments["key"]
    heads = _first_present(arguments, "head_num", "num_heads", "num_query_heads") or 1
    width = query.shape[-1] // (heads if _query_layout(arguments).endswith("H") else 1)
    # T5, BART and OPT keep the scale in their queries, which are then smaller than the keys by about sqrt(width).
    if key.dtype.is_floating_point and not _median_magnitude(query) * width**0.25 > _median_magnitude(key):
        return ""
    return "its scale is 1, the default, where torch's attention defaults to 1/sqrt(head size)"


def sparse_mode_without_mask(arguments: Arguments) -> str:
    """Report attention that asks for a causal mode without the mask that turns it on."""
    causal = arguments.get("sparse_mode", 0) > 1 or _first_present(arguments, "next_tockens", "next_tokens") == 0
    if not causal or arguments.get("atten_mask") is not None:
        return ""
    layout, shape = _query_layout(arguments), arguments["query"].shape
    if shape[layout.index("S")] == 1 if "S" in layout else shape[0] == len(_to_list(arguments.get("actual_seq_qlen"))):
        return ""  # a single query is the last token, so no key needs masking
    return "it hides nothing: `sparse_mode` and `next_tockens` have no effect without `atten_mask`"


def _square_mask(arguments: Arguments, name: str) -> Tensor | None:
    """Return that argument as booleans if it is a square mask, and otherwise None."""
    mask = arguments.get(name)
    is_square = isinstance(mask, TensorSnapshot) and len(mask.shape) > 1 and mask.shape[-1] == mask.shape[-2] > 1
    return arguments[name].tensor() != 0 if is_square else None


def _near_diagonal(arguments: Arguments, name: str) -> Tensor | None:
    """Return whether a square mask hides each query's own token and the one before it. None for any other mask."""
    rows, _, extra_keys = arguments.get(TOKEN_POSITIONS) or (None, None, 0)
    if TOKEN_POSITIONS not in arguments or arguments.get("sparse_mode", 0) in (2, 3, 4, 6):
        if (hidden := _square_mask(arguments, name)) is None:
            return None
        positions = torch.arange(hidden.shape[-1])
    elif isinstance(rows, TensorSnapshot) and not extra_keys and len(rows.values) > 1:  # a slice has only these rows
        hidden, positions = arguments[name].tensor() != 0, rows.tensor()
    else:
        return None
    columns = torch.stack([positions, (positions - 1).clamp(min=0)], 1)
    return None if hidden.all() else hidden[..., torch.arange(len(positions))[:, None], columns]


def mask_inverted(arguments: Arguments) -> str:
    """Report a mask in which True means "attend", as it does in torch's attention."""
    name = "mask" if "mask" in arguments else "atten_mask"
    hidden = _near_diagonal(arguments, name)
    # Some models hide a token from itself on purpose, but not from the one before as well.
    if hidden is None or not hidden.all():
        return ""
    return f"`{name}` hides each token from itself: True hides here, where in torch's attention it shows"


def mask_not_triangular(arguments: Arguments) -> str:
    """Report a mask with contents of its own in a `sparse_mode` that needs the plain triangle."""
    hidden = _square_mask(arguments, "atten_mask") if arguments.get("sparse_mode") in (2, 3, 4) else None
    if hidden is None or mask_inverted(arguments) or torch.equal(hidden, torch.ones_like(hidden).triu(1)):
        return ""
    return "`sparse_mode` 2, 3 and 4 need `atten_mask` to be the plain upper triangle; give a real mask with mode 0"


def lengths_not_cumulative(arguments: Arguments) -> str:
    """Report packed sequences that are given by their lengths and not by their ends."""
    ends, tokens = _to_list(arguments.get("actual_seq_qlen")), arguments["query"].shape[0]
    if _query_layout(arguments) != "TND" or not max(ends, default=0) < sum(ends) == tokens:
        return ""
    return "`actual_seq_qlen` adds up to the number of tokens: it takes each sequence's end, not its length"


def rate_as_keep_prob(arguments: Arguments) -> str:
    """Report a `keep_prob` so low that it is probably the dropout rate."""
    if (kept := arguments.get("keep_prob", 1)) >= 0.5:
        return ""
    return f"it drops {1 - kept:.0%} of its weights: `keep_prob` is the share kept, not the dropout rate"


def tables_swapped(arguments: Arguments) -> str:
    """Report sine and cosine tables in the wrong order. Position 0 shows it, because all its angles are 0."""
    cos, sin = torch.broadcast_tensors(arguments["r1"].tensor(), arguments["r2"].tensor())
    if not cos.numel() or not ((cos == 0) & (sin == 1)).all(-1).any():
        return ""
    return "`r1` looks like the sine and `r2` like the cosine; it takes the cosine first"


def tables_of_other_mode(arguments: Arguments) -> str:
    """Report rotary tables that are laid out for the other `rotary_mode`."""
    cos, mode = arguments["r1"].tensor(), arguments.get("rotary_mode", "half")
    # The two elements that rotate together share an angle.
    fits = [way for way in ("half", "interleave") if torch.equal(rotate_half(cos, way).abs(), cos.abs())]
    if not fits or mode in fits or arguments.get("rotate") is not None:
        return ""
    return f"`r1` is laid out for `rotary_mode` = {fits[0]!r}, and the mode is {mode!r}"


def rotate_without_gradient(arguments: Arguments) -> str:
    """Report a custom `rotate` matrix in training, which the backward operator ignores."""
    if arguments.get("rotate") is None or not arguments["input"].requires_grad:
        return ""
    matrix = arguments["rotate"].tensor().float()
    if torch.equal(matrix, rotate_half(torch.eye(len(matrix)), arguments.get("rotary_mode", "half"))):
        return ""
    return "its gradient will be wrong: the backward operator is not given `rotate`, and turns by `rotary_mode`"
