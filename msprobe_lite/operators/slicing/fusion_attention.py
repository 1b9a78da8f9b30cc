"""torch_npu's training attention: by batch and head, or one packed sequence by head."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.operators.slicing.attention import head_cuts
from msprobe_lite.operators.slicing.layouts import WHOLE, Blocks, Layout, Made, Piece, Plan, counted, require, stretch
from msprobe_lite.operators.slicing.registry import Given, rule

_COPIES = 8
_CORNER = 128
# In these modes the mask is one fixed triangle, and its corner shows which way round it is.
_FIXED_MASK_MODES = (2, 3, 4, 6)
CORNER = Made(
    lambda piece, mask: mask[..., :_CORNER, :_CORNER].clone(), (_CORNER, _CORNER), traceable=True, relation="corner"
)
_ENDS = ("actual_seq_qlen", "actual_seq_kvlen")


def spelled(letters: str, batch: Any, head: Blocks, tokens: Any, width: int) -> Layout:
    """The layout for a name such as BSND. H is heads and width together."""
    entries = {"B": batch, "N": head, "S": tokens, "T": tokens, "D": width, "H": Blocks(head.axis, head.size * width)}
    return tuple(entries[letter] for letter in letters)


def width_of(tensor: Tensor, letters: str, heads: int) -> int:
    require(tensor.dim() == len(letters))
    return tensor.shape[-1] // heads if "H" in letters else tensor.shape[-1]


def _sequences(given: Given) -> list[tuple[int, tuple[int, int], tuple[int, int]]]:
    """Of each packed sequence that is not empty: its number, and where its queries and its keys lie."""
    spans = []
    for ends in (given[name] for name in _ENDS):
        require(ends is not None and (not isinstance(ends, Tensor) or ends.device.type == "cpu"))
        spans.append(pairwise([0, *(ends.tolist() if isinstance(ends, Tensor) else ends)]))
    numbered = enumerate(zip(*spans, strict=False))
    return [(number, own, keys) for number, (own, keys) in numbered if own[0] < own[1] and keys[0] < keys[1]]


def _positions(given: Given) -> int:
    return len(_sequences(given)) if given["input_layout"].upper() == "TND" else 1


def _head_by_head(start: int, end: int, heads: int, head: Blocks) -> Made:
    """A statistic whose shape says [tokens, heads], while each sequence's data is [heads, tokens]."""

    def cut(piece: Piece, statistic: Tensor) -> Tensor:
        require(statistic.dim() == 3 and len(statistic) >= end and statistic.shape[1] == heads)
        block = statistic[start:end].reshape(heads, end - start, -1)
        return piece.take(block, (head,)).reshape(end - start, piece.size(head), -1).clone()

    return Made(cut, (end - start, head, _COPIES))


def _one_sequence(given: Given) -> tuple[Plan, tuple[int, int]]:
    number, queries, keys = _sequences(given)[given.position]
    query, mask = given["query"], given["atten_mask"]
    require(given["pse"] is None and (mask is None or mask.dim() == 2))
    plain: dict[str, Any] = {"prefix": [given["prefix"][number]]} if given["prefix"] else {}
    for name, (start, end) in zip(_ENDS, (queries, keys), strict=True):
        as_tensor = isinstance(given[name], Tensor)
        plain[name] = torch.tensor([end - start], dtype=given[name].dtype, device="cpu") if as_tensor else [end - start]
    derived = {
        "token": stretch(*queries, len(query), query.device),
        "key token": stretch(*keys, len(given["key"]), query.device),
    }
    return Plan({}, [], plain, derived=derived), queries


@rule(
    """
    npu::npu_fusion_attention npu::npu_fusion_attention_v2 npu::npu_fusion_attention_v3
    npu::npu_fusion_attention_grad npu::npu_fusion_attention_grad_v2 npu::npu_fusion_attention_grad_v3
    """,
    _positions,
)
def fusion_attention(given: Given) -> Iterator[Plan]:
    query, key, value, mask, bias = (given[name] for name in ("query", "key", "value", "atten_mask", "pse"))
    letters, query_heads, backward = given["input_layout"].upper(), given["head_num"], given["dy"] is not None
    require(letters in ("BNSD", "BSND", "BSH", "SBH", "TND") and (bias is None or bias.dim() == 4))
    require(mask is None or mask.dim() in (2, 4))
    width = width_of(query, letters, query_heads)
    key_heads = key.shape[-1] // width if "H" in letters else key.shape[letters.index("N")]
    value_width = width_of(value, letters, key_heads)
    batch: Any = None
    if packed := letters == "TND":
        (shared, span), queries, keys = _one_sequence(given), "token", "key token"
    else:
        shared, queries, keys = Plan({}, []), query.shape[letters.index("S")], key.shape[letters.index("S")]
        # `prefix` has an entry for each row of the batch, and lies on the host.
        batch = query.shape[letters.index("B")] if given["prefix"] else "batch"

    for heads in head_cuts(query_heads, key_heads, query.device, backward=backward):
        of_query, of_output = (spelled(letters, batch, heads.query, queries, each) for each in (width, value_width))
        of_key, of_value = (spelled(letters, batch, heads.key, keys, each) for each in (width, value_width))
        statistic: Layout | Made = (queries, heads.query, _COPIES) if packed else (batch, heads.query, queries, _COPIES)
        if packed and given["softmax_layout"] != "TND":
            statistic = _head_by_head(*span, query_heads, heads.query)
        of_scores = (..., batch, heads.query, None, None)
        inputs = {
            "query": of_query,
            "key": of_key,
            "value": of_value,
            "pse": of_scores,
            "atten_mask": CORNER if given["sparse_mode"] in _FIXED_MASK_MODES else of_scores,
            "sink": (heads.query,),
            **dict.fromkeys(("dy", "attention_in"), of_output),
            **dict.fromkeys(("softmax_max", "softmax_sum"), statistic),
            **dict.fromkeys(_ENDS, WHOLE),
        }
        gradients = [of_query if heads.gives_query else None, *([of_key, of_value] if heads.gives_keys else [])]
        outputs = gradients if backward else [of_output, statistic, statistic]
        plain = shared.plain | {"head_num": counted(heads.query)}
        yield Plan(inputs, outputs, plain, derived=shared.derived | heads.derived)
