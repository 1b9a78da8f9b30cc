"""Computes torch_npu's training attention, in all its layouts and versions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.attention import (
    MASKING_BIAS,
    TokenPositions,
    complete_sums,
    dropped,
    positions_in_sequence,
    repeat_kv_heads,
    sum_over_head_groups,
)
from msprobe_lite.bench_functions.results import (
    HiddenDropout,
    NotModelled,
    PartialOutput,
    Unspecified,
    require_defaults,
)

# The kernel stores each softmax statistic this many times.
_STATISTIC_COPIES = 8
_BIAS_FIRST, _BIAS_LAST = "`pse` is added before scaling", "`pse` is added after scaling"
# These only tune how the kernel runs, or concern dropout.
IGNORED_ARGUMENTS = ("gen_mask_parallel", "sync", "inner_precise", "seed", "offset", "numels", "softmax_in")
ARGUMENT_ALIASES = {"pre_tockens": "pre_tokens", "next_tockens": "next_tokens", "scale_value": "scale"}
_OTHER_OPERANDS = ("value", "dy", "softmax_max", "softmax_sum", "attention_in")


@dataclass(frozen=True)
class Settings:
    """The options of an attention call, under one name for all versions of the operator."""

    head_num: int
    input_layout: str
    pse: Tensor | None = None
    pse_type: int = 1
    atten_mask: Tensor | None = None
    scale: float = 1.0
    keep_prob: float = 1.0
    pre_tokens: int = 2**31 - 1
    next_tokens: int = 2**31 - 1
    prefix: Sequence[int] | None = None
    actual_seq_qlen: Tensor | Sequence[int] | None = None
    actual_seq_kvlen: Tensor | Sequence[int] | None = None
    sparse_mode: int = 0
    softmax_layout: str = ""
    sink: Tensor | None = None
    variant: str = ""
    token_positions: TokenPositions | None = None
    # Of packed sequences it is [1, heads, tokens, keys], where the keys count from the start of each sequence.
    kept_weights: Tensor | None = None

    @classmethod
    def from_arguments(cls, head_num: int, input_layout: str, arguments: dict[str, Any]) -> "Settings":
        """Collect the settings of a call. Raise `NotModelled` for an option that the reference does not cover."""
        known, options = {field.name for field in fields(cls)}, {}
        for name, value in arguments.items():
            if ARGUMENT_ALIASES.get(name, name) in known:
                options[ARGUMENT_ALIASES.get(name, name)] = value
            elif name not in IGNORED_ARGUMENTS and value is not None and not (isinstance(value, list) and not value):
                raise NotModelled(f"the reference does not model the argument `{name}`")
        settings = cls(head_num, input_layout.upper(), **options)
        if settings.keep_prob < 1 and settings.kept_weights is None:
            raise HiddenDropout
        if settings.input_layout not in ("BNSD", "BSND", "BSH", "SBH", "TND"):
            require_defaults(input_layout=(input_layout, None))
        return settings

    @property
    def bias_first(self) -> bool:
        """Whether `pse` is added before the scores are scaled."""
        if self.pse_type not in (0, 1):
            require_defaults(pse_type=(self.pse_type, 1))
        return self.variant != _BIAS_LAST and self.pse_type == 1


class _Layout:
    """Converts between the call's layout and a list of [batch, heads, tokens, width] blocks.

    A packed (TND) call has one block for each sequence. Any other call has a single block.
    """

    def __init__(self, settings: Settings, query: Tensor, key: Tensor) -> None:
        self._name, self._statistics_packed = settings.input_layout, settings.softmax_layout == "TND"
        self.query_heads = settings.head_num
        self.key_heads = settings.head_num * key.shape[-1] // query.shape[-1]  # where heads and width share an axis
        self.queries, self.keys = map(sequence_lengths, (settings.actual_seq_qlen, settings.actual_seq_kvlen))
        self.keys = (self.keys + [0] * len(self.queries))[: len(self.queries)]

    def split(self, tensor: Tensor, *, of_keys: bool = False) -> list[Tensor]:
        """Return the blocks of a tensor that is shaped like the query or, with `of_keys`, like the key."""
        if self._name == "TND":
            lengths = self.keys if of_keys else self.queries
            return [part.transpose(0, 1)[None] for part in tensor[: sum(lengths)].split(lengths)]
        return [by_head(tensor, self._name, self.key_heads if of_keys else self.query_heads)]

    def split_kept(self, kept: Tensor | None) -> Sequence[Tensor | None]:
        """Return the dropout mask of each block, or None for each if there is no dropout."""
        if self._name != "TND":
            return [kept]
        if kept is None:
            return [None] * len(self.queries)
        parts = kept[:, :, : sum(self.queries)].split(self.queries, 2)
        return [part[..., :keys] for part, keys in zip(parts, self.keys, strict=True)]

    def join(self, blocks: Sequence[Tensor]) -> Tensor:
        """Return the blocks as one tensor in the call's layout."""
        if self._name == "TND":
            return torch.cat([block[0].transpose(0, 1) for block in blocks])
        tensor = blocks[0].permute([_TO_BNSD[self._name].index(axis) for axis in range(4)])
        return tensor.flatten(-2) if self._name.endswith("H") else tensor

    def split_statistic(self, statistic: Tensor) -> list[Tensor]:
        """Return the blocks of a softmax statistic, with one of its copies."""
        if self._name != "TND":
            return [statistic[..., :1]]
        if self._statistics_packed:
            return self.split(statistic[..., :1])
        parts = statistic[: sum(self.queries), :, 0].split(self.queries)
        return [part.reshape(1, self.query_heads, len(part), 1) for part in parts]

    def join_statistic(self, blocks: Sequence[Tensor]) -> Tensor:
        """Return the blocks of a softmax statistic as the kernel stores it."""
        if self._name != "TND" or self._statistics_packed:
            column = self.join(blocks) if self._name == "TND" else blocks[0]
        else:
            # The shape says [tokens, heads], but the data is one [heads, tokens] block for each sequence.
            column = torch.cat([block.reshape(-1, self.query_heads, 1) for block in blocks])
        return column.expand(*column.shape[:-1], _STATISTIC_COPIES)

    def expected(
        self, blocks: Sequence[Tensor], ignored: Sequence[Tensor], like: Tensor | None = None
    ) -> PartialOutput:
        """Join the blocks into an expected output with as many tokens as `like`, or without `like` into a statistic."""
        join = self.join_statistic if like is None else self.join
        value = join(blocks)
        masks = [mask.expand(block.shape) for mask, block in zip(ignored, blocks, strict=True)]
        if self._name != "TND":
            return PartialOutput(value, ignored=join(masks))
        # Packed tensors may have unused rows after the last sequence.
        shape = None if like is None else (len(like), *value.shape[1:])
        return PartialOutput(value, lambda got: got[: len(value)], join(masks), shape)


_TO_BNSD = {"BNSD": [0, 1, 2, 3], "BSND": [0, 2, 1, 3], "BSH": [0, 2, 1, 3], "SBH": [1, 2, 0, 3]}


def by_head(tensor: Tensor, layout: str, heads: int) -> Tensor:
    """Return a view of a tensor in that layout as [batch, heads, tokens, width]. Packed sequences are a batch of 1."""
    if layout == "TND":
        return tensor.transpose(0, 1)[None]
    return (torch.unflatten(tensor, -1, (heads, -1)) if layout.endswith("H") else tensor).permute(_TO_BNSD[layout])


def sequence_lengths(ends: Tensor | Sequence[int] | None) -> list[int]:
    """Convert cumulative ends to lengths. A repeated end is an empty sequence, and trailing zeros are unused slots."""
    listed = [] if ends is None else ends.tolist() if isinstance(ends, Tensor) else list(ends)
    while listed and not listed[-1]:
        listed.pop()
    if listed != sorted(listed):
        raise NotModelled("`actual_seq_qlen` and `actual_seq_kvlen` must hold cumulative ends")
    return [end - start for start, end in zip([0, *listed], listed, strict=False)]


def _masked_keys(settings: Settings, scores: Tensor, first_sequence: int) -> Tensor:
    """Return True where `atten_mask` and `sparse_mode` hide a key from a query."""
    queries, keys = scores.shape[-2:]
    if settings.atten_mask is None:
        return scores.new_zeros((), dtype=torch.bool)  # without a mask, the mode is ignored
    row, column, extra_keys = positions_in_sequence(scores, settings.token_positions)
    aligned = row + extra_keys  # the key that is as far from the last key as the query is from the last query
    match settings.sparse_mode:
        case 0 | 1 | 5:
            masked = settings.atten_mask[..., :queries, :keys].to(scores.device) != 0
            beyond_band = _beyond_band(settings, column - row)
            if settings.sparse_mode == 0 and (beyond_band & ~masked).any():
                raise NotModelled("`atten_mask` shows keys beyond `pre_tockens` or `next_tockens`, which is undefined")
            return masked
        case 2:
            return column > row
        case 3:
            return column > aligned
        case 4:
            return _beyond_band(settings, column - aligned)
        case 6 if settings.prefix:
            prefixes = torch.tensor(settings.prefix[first_sequence:][: len(scores)], device=scores.device)
            return (column > aligned) & (column >= prefixes.view(-1, 1, 1, 1))
    raise NotModelled(f"the reference does not model `sparse_mode` = {settings.sparse_mode}")


def _beyond_band(settings: Settings, offset: Tensor) -> Tensor:
    return (offset < -settings.pre_tokens) | (offset > settings.next_tokens)


def _scores(settings: Settings, queries: Sequence[Tensor], keys: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield the scores of each block, with the bias added and -inf where a key is masked."""
    for number, (query, key) in enumerate(zip(queries, keys, strict=True)):
        scores, bias = settings.scale * query @ repeat_kv_heads(key, query).mT, settings.pse
        if bias is not None:
            if settings.input_layout == "TND" or bias.dim() != 4 or bias.shape[-2] not in (1, query.shape[-2]):
                raise NotModelled("the reference does not model a packed or compressed `pse`")
            scores = scores + (settings.scale * bias if settings.bias_first else bias)
        yield scores.masked_fill_(_masked_keys(settings, scores, number), -math.inf)


def pse_variants(arguments: dict[str, Any]) -> tuple[str, ...]:
    """List both orders of adding `pse` and scaling, on which torch_npu's sources disagree."""
    return () if arguments.get("pse") is None else (_BIAS_FIRST, _BIAS_LAST)


def fusion_attention(
    query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str, **others: Any
) -> list[PartialOutput]:
    """Compute attention in every layout, with grouped heads, sparse modes 0 to 6, `pse`, `sink` and dropout."""
    settings = Settings.from_arguments(head_num, input_layout, others)
    layout = _Layout(settings, query, key)
    queries, keys, values = layout.split(query), *(layout.split(each, of_keys=True) for each in (key, value))
    outputs, maxima, sums, fully_masked = [], [], [], []
    masks = layout.split_kept(settings.kept_weights)
    for scores, block, kept in zip(_scores(settings, queries, keys), values, masks, strict=True):
        # A sink is one more logit in each row, which takes part in the softmax and is then dropped.
        sink = scores.new_full((), -math.inf) if settings.sink is None else settings.sink.view(-1, 1, 1)
        logits = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
        maxima.append(logits.amax(-1, keepdim=True))
        weights = (logits - maxima[-1]).exp()
        sums.append(weights.sum(-1, keepdim=True))
        outputs.append(dropped(weights[..., :-1] / sums[-1], kept, settings.keep_prob) @ repeat_kv_heads(block, scores))
        fully_masked.append((scores == -math.inf).all(-1, keepdim=True))
    return [
        layout.expected(outputs, fully_masked, query),
        *(layout.expected(each, fully_masked) for each in (maxima, sums)),
    ]


def fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    attention_in: Tensor | None = None,
    *,
    outputs_before_sink: int,
    **others: Any,
) -> list[PartialOutput | Tensor | Unspecified]:
    """Compute the gradients of query, key, value and `sink` from the saved statistics, but not that of `pse`.

    `outputs_before_sink` is the position of the sink's gradient among the operator's results.
    """
    if softmax_max is None or softmax_sum is None or attention_in is None:
        raise NotModelled("the reference needs `softmax_max`, `softmax_sum` and `attention_in`")
    settings = Settings.from_arguments(head_num, input_layout, others)
    layout = _Layout(settings, query, key)
    queries, keys, values = layout.split(query), *(layout.split(each, of_keys=True) for each in (key, value))
    # Not recomputed: ring attention passes statistics that are merged over other devices' keys.
    saved = (*map(layout.split_statistic, (softmax_max, softmax_sum)), *map(layout.split, (dy, attention_in)))
    dq, dk, dv, dsink, fully_masked, affected_keys = [], [], [], [], [], []
    masks, (of_queries, of_keys) = layout.split_kept(settings.kept_weights), complete_sums(settings.token_positions)
    for scores, q, k, v, kept, top, total, grad, out in zip(
        _scores(settings, queries, keys), queries, keys, values, masks, *saved, strict=True
    ):
        masked = scores == -math.inf
        fully_masked.append(masked.all(-1, keepdim=True))
        if not of_queries:  # the slice lacks most keys, so only a row's statistics show that it sees none of them
            fully_masked[-1] &= ~((top > MASKING_BIAS / 2) & (total > 0) & (top + total).isfinite())
        weights = scores.sub_(top).exp_().div_(total).masked_fill_(masked, 0)
        row_dot = (grad * out).sum(-1, keepdim=True).masked_fill(fully_masked[-1], 0)
        grad_weights = dropped(grad @ repeat_kv_heads(v, q).mT, kept, settings.keep_prob)
        grad_scores = grad_weights.sub_(row_dot).mul_(settings.scale * weights)
        if of_queries:
            dq.append(grad_scores @ repeat_kv_heads(k, q))
        if of_keys:
            dk.append(sum_over_head_groups(grad_scores.mT @ q, k))
            dv.append(sum_over_head_groups(dropped(weights, kept, settings.keep_prob).mT @ grad, v))
        # What a fully masked row attends to is unspecified, and so are the gradients of the keys that it could see.
        affected_keys.append(
            sum_over_head_groups((fully_masked[-1] & (grad != 0)).flatten(-2).any(-1)[..., None, None], k) > 0
        )
        if settings.sink is not None:
            dsink.append(-((settings.sink.view(-1, 1, 1) - top).exp() / total * row_dot).sum((0, 2, 3)))
    grads: list[PartialOutput | Unspecified] = [
        layout.expected(dq, fully_masked, query) if of_queries else Unspecified(),
        layout.expected(dk, affected_keys, key) if of_keys else Unspecified(),
        layout.expected(dv, affected_keys, value) if of_keys else Unspecified(),
    ]
    return [*grads, *[Unspecified()] * (outputs_before_sink - 3), *([torch.stack(dsink).sum(0)] if dsink else [])]


def visible_draws(query: Tensor, key: Tensor, head_num: int, input_layout: str, **others: Any) -> Tensor:
    """Return the elements of `kept_weights` that `atten_mask` and `sparse_mode` do not hide."""
    options = {name: value for name, value in others.items() if name not in _OTHER_OPERANDS}
    settings = Settings.from_arguments(head_num, input_layout, options)
    masks = _Layout(settings, query, key).split_kept(settings.kept_weights)
    numbered = ((number, kept) for number, kept in enumerate(masks) if kept is not None)
    return torch.cat([kept.masked_select(~_masked_keys(settings, kept, number)) for number, kept in numbered])
