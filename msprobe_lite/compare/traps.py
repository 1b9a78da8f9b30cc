"""A right kernel given arguments that its caller can hardly have meant."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.rotary import quarter_turn
from msprobe_lite.operators.names import family
from msprobe_lite.records.call import Call, Snapshot

Arguments = dict[str, Any]
_SAMPLE = 1 << 16


def _first(arguments: Arguments, *names: str) -> Any:
    return next((arguments[name] for name in names if name in arguments), None)


def _listed(numbers: Snapshot | list[int] | None) -> list[int]:
    return numbers.tensor().tolist() if isinstance(numbers, Snapshot) else numbers or []


def _layout(arguments: Arguments) -> str:
    """The query's."""
    return str(arguments.get("input_layout", "BSH")).upper().partition("_")[0]


def _usual_size(snapshot: Snapshot) -> float:
    """Of the elements in use: a cache is mostly zeros."""
    values = snapshot.values.flatten()
    sizes = values[:: len(values) // _SAMPLE | 1].double().abs()
    return float(sizes[sizes > 0].median())


def _scale_left_out(arguments: Arguments) -> str:
    if _first(arguments, "scale", "softmax_scale") not in (None, 1):
        return ""
    query, key = arguments["query"], arguments["key"]
    heads = _first(arguments, "head_num", "num_heads", "num_query_heads") or 1
    width = query.shape[-1] // (heads if _layout(arguments).endswith("H") else 1)
    # T5, BART and OPT keep the scale in their queries, which are then smaller than the keys by about sqrt(width).
    if key.dtype.is_floating_point and not _usual_size(query) * width**0.25 > _usual_size(key):
        return ""
    return "its scale is 1, the default, where torch's attention defaults to 1/sqrt(head size)"


def _mode_without_mask(arguments: Arguments) -> str:
    causal = arguments.get("sparse_mode", 0) > 1 or _first(arguments, "next_tockens", "next_tokens") == 0
    if not causal or arguments.get("atten_mask") is not None:
        return ""
    layout, shape = _layout(arguments), arguments["query"].shape
    if shape[layout.index("S")] == 1 if "S" in layout else shape[0] == len(_listed(arguments.get("actual_seq_qlen"))):
        return ""  # a lone query is the last, and has nothing to hide
    return "it hides nothing: `sparse_mode` and `next_tockens` have no effect without `atten_mask`"


def _square_mask(arguments: Arguments, name: str) -> Tensor | None:
    mask = arguments.get(name)
    is_square = isinstance(mask, Snapshot) and len(mask.shape) > 1 and mask.shape[-1] == mask.shape[-2] > 1
    return arguments[name].tensor() != 0 if is_square else None


def _mask_inverted(arguments: Arguments) -> str:
    name = "mask" if "mask" in arguments else "atten_mask"
    hidden = _square_mask(arguments, name)
    # Some models hide a token from itself on purpose, but not from the one before as well.
    if hidden is None or hidden.all() or not all(hidden.diagonal(offset, -2, -1).all() for offset in (0, -1)):
        return ""
    return f"`{name}` hides each token from itself: True hides here, where in torch's attention it shows"


def _not_the_triangle(arguments: Arguments) -> str:
    hidden = _square_mask(arguments, "atten_mask") if arguments.get("sparse_mode") in (2, 3, 4) else None
    if hidden is None or _mask_inverted(arguments) or torch.equal(hidden, torch.ones_like(hidden).triu(1)):
        return ""
    return "`sparse_mode` 2, 3 and 4 need `atten_mask` to be the plain upper triangle; give a real mask with mode 0"


def _lengths_not_cumulative(arguments: Arguments) -> str:
    ends, tokens = _listed(arguments.get("actual_seq_qlen")), arguments["query"].shape[0]
    if _layout(arguments) != "TND" or not max(ends, default=0) < sum(ends) == tokens:
        return ""
    return "`actual_seq_qlen` adds up to the number of tokens: it takes each sequence's end, not its length"


def _rate_as_keep_prob(arguments: Arguments) -> str:
    if (kept := arguments.get("keep_prob", 1)) >= 0.5:
        return ""
    return f"it drops {1 - kept:.0%} of its weights: `keep_prob` is the share kept, not the dropout rate"


def _tables_swapped(arguments: Arguments) -> str:
    """Only at position 0 are all the angles alike."""
    cos, sin = torch.broadcast_tensors(arguments["r1"].tensor(), arguments["r2"].tensor())
    if not cos.numel() or not ((cos == 0) & (sin == 1)).all(-1).any():
        return ""
    return "`r1` looks like the sine and `r2` like the cosine; it takes the cosine first"


def _tables_of_other_mode(arguments: Arguments) -> str:
    cos, mode = arguments["r1"].tensor(), arguments.get("rotary_mode", "half")
    # The two elements that turn together share an angle.
    fits = [way for way in ("half", "interleave") if torch.equal(quarter_turn(cos, way).abs(), cos.abs())]
    if not fits or mode in fits or arguments.get("rotate") is not None:
        return ""
    return f"`r1` is laid out for `rotary_mode` = {fits[0]!r}, and the mode is {mode!r}"


def _rotate_without_gradient(arguments: Arguments) -> str:
    if arguments.get("rotate") is None or not arguments["input"].requires_grad:
        return ""
    matrix = arguments["rotate"].tensor().float()
    if torch.equal(matrix, quarter_turn(torch.eye(len(matrix)), arguments.get("rotary_mode", "half"))):
        return ""
    return "its gradient will be wrong: the backward operator is not given `rotate`, and turns by `rotary_mode`"


_ANY_ATTENTION = (_mask_inverted, _scale_left_out)
_TRAINING = (*_ANY_ATTENTION, _mode_without_mask, _not_the_triangle, _lengths_not_cumulative, _rate_as_keep_prob)
_TRAPS: dict[str, tuple[Callable[[Arguments], str], ...]] = {
    **{f"npu::npu_fusion_attention{version}": _TRAINING for version in ("", "_v2", "_v3")},
    **{f"npu::npu_fused_infer_attention_score{version}": _ANY_ATTENTION for version in ("", "_v2")},
    "npu::npu_scaled_masked_softmax": (_mask_inverted,),
    "npu::npu_rotary_mul": (_tables_swapped, _tables_of_other_mode, _rotate_without_gradient),
}


def trap_in(*parts: Call) -> str:
    """Describe each mistake in the arguments of a call, or of its parts. A test that cannot read them finds nothing."""
    found = []
    for part in parts:
        for trap in _TRAPS.get(family(part.op), ()):
            with contextlib.suppress(Exception):
                found.append(trap(part.arguments))
    return "; ".join(filter(None, dict.fromkeys(found)))
