"""torch_npu's training attention, in all its layouts and versions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.attention import per_key_head, per_query_head
from msprobe_lite.bench_functions.registry import HiddenDropout, NotModelled, Partly, Unspecified, bench, only_defaults

# Each statistic is stored this many times over.
_COPIES = 8
_BIAS_FIRST, _BIAS_LAST = "`pse` is added before scaling", "`pse` is added after scaling"
# They steer how the kernel runs, or concern dropout alone.
WITHOUT_EFFECT = ("gen_mask_parallel", "sync", "inner_precise", "seed", "offset", "numels", "softmax_in")
OTHER_SPELLINGS = {"pre_tockens": "pre_tokens", "next_tockens": "next_tokens", "scale_value": "scale"}


@dataclass(frozen=True)
class Settings:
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
    reading: str = ""

    @classmethod
    def of(cls, head_num: int, input_layout: str, given: dict[str, Any]) -> "Settings":
        known, taken = {field.name for field in fields(cls)}, {}
        for name, value in given.items():
            if OTHER_SPELLINGS.get(name, name) in known:
                taken[OTHER_SPELLINGS.get(name, name)] = value
            elif name not in WITHOUT_EFFECT and value is not None and not (isinstance(value, list) and not value):
                raise NotModelled(f"the reference does not model the argument `{name}`")
        settings = cls(head_num, input_layout.upper(), **taken)
        if settings.keep_prob < 1:
            raise HiddenDropout
        if settings.input_layout not in ("BNSD", "BSND", "BSH", "SBH", "TND"):
            only_defaults(input_layout=(input_layout, None))
        return settings

    @property
    def bias_first(self) -> bool:
        if self.pse_type not in (0, 1):
            only_defaults(pse_type=(self.pse_type, 1))
        return self.reading != _BIAS_LAST and self.pse_type == 1


class _Layout:
    """Cuts tensors into [batch, heads, sequence, width] blocks: one in all, or one for each packed sequence."""

    def __init__(self, settings: Settings, query: Tensor, key: Tensor) -> None:
        self._name, self._statistics_packed = settings.input_layout, settings.softmax_layout == "TND"
        self.query_heads = settings.head_num
        self.key_heads = settings.head_num * key.shape[-1] // query.shape[-1]  # where heads and width share an axis
        self.queries, self.keys = _lengths(settings.actual_seq_qlen), _lengths(settings.actual_seq_kvlen)
        self.keys = (self.keys + [0] * len(self.queries))[: len(self.queries)]

    def blocks(self, tensor: Tensor, *, of_keys: bool = False) -> list[Tensor]:
        if self._name == "TND":
            lengths = self.keys if of_keys else self.queries
            return [part.transpose(0, 1)[None] for part in tensor[: sum(lengths)].split(lengths)]
        if self._name.endswith("H"):
            tensor = torch.unflatten(tensor, -1, (self.key_heads if of_keys else self.query_heads, -1))
        return [tensor.permute(_TO_BNSD[self._name])]

    def joined(self, blocks: Sequence[Tensor]) -> Tensor:
        if self._name == "TND":
            return torch.cat([block[0].transpose(0, 1) for block in blocks])
        tensor = blocks[0].permute([_TO_BNSD[self._name].index(axis) for axis in range(4)])
        return tensor.flatten(-2) if self._name.endswith("H") else tensor

    def statistic_blocks(self, statistic: Tensor) -> list[Tensor]:
        if self._name != "TND":
            return [statistic[..., :1]]
        if self._statistics_packed:
            return self.blocks(statistic[..., :1])
        parts = statistic[: sum(self.queries), :, 0].split(self.queries)
        return [part.reshape(1, self.query_heads, len(part), 1) for part in parts]

    def joined_statistic(self, blocks: Sequence[Tensor]) -> Tensor:
        if self._name != "TND" or self._statistics_packed:
            column = self.joined(blocks) if self._name == "TND" else blocks[0]
        else:
            # The shape says [tokens, heads], but the data is one [heads, tokens] block for each sequence.
            column = torch.cat([block.reshape(-1, self.query_heads, 1) for block in blocks])
        return column.expand(*column.shape[:-1], _COPIES)

    def expected(self, blocks: Sequence[Tensor], free: Sequence[Tensor], like: Tensor | None = None) -> Partly:
        """The output has as many tokens as `like`. Without that it is a statistic."""
        join = self.joined_statistic if like is None else self.joined
        value = join(blocks)
        masks = [mask.expand(block.shape) for mask, block in zip(free, blocks, strict=True)]
        if self._name != "TND":
            return Partly(value, free=join(masks))
        # Packed tensors may have rows to spare after the last sequence.
        shape = None if like is None else (len(like), *value.shape[1:])
        return Partly(value, lambda got: got[: len(value)], join(masks), shape)


_TO_BNSD = {"BNSD": [0, 1, 2, 3], "BSND": [0, 2, 1, 3], "BSH": [0, 2, 1, 3], "SBH": [1, 2, 0, 3]}


def _lengths(ends: Tensor | Sequence[int] | None) -> list[int]:
    """From cumulative ends. A repeat is an empty sequence, and zeros at the end are unused slots."""
    listed = [] if ends is None else ends.tolist() if isinstance(ends, Tensor) else list(ends)
    while listed and not listed[-1]:
        listed.pop()
    if listed != sorted(listed):
        raise NotModelled("`actual_seq_qlen` and `actual_seq_kvlen` must hold cumulative ends")
    return [end - start for start, end in zip([0, *listed], listed, strict=False)]


def _hidden(settings: Settings, scores: Tensor, first_sequence: int) -> Tensor:
    queries, keys = scores.shape[-2:]
    row, column = torch.arange(queries, device=scores.device)[:, None], torch.arange(keys, device=scores.device)
    ahead, ahead_from_end = column - row, column - row - (keys - queries)
    if settings.atten_mask is None:
        return torch.zeros_like(ahead, dtype=torch.bool)  # whatever the mode says
    match settings.sparse_mode:
        case 0 | 1 | 5:
            hidden = settings.atten_mask[..., :queries, :keys].to(scores.device) != 0
            beyond_band = (ahead < -settings.pre_tokens) | (ahead > settings.next_tokens)
            if settings.sparse_mode == 0 and (beyond_band & ~hidden).any():
                raise NotModelled("`atten_mask` shows keys beyond `pre_tockens` or `next_tockens`, which is undefined")
            return hidden
        case 2:
            return ahead > 0
        case 3:
            return ahead_from_end > 0
        case 4:
            return (ahead_from_end < -settings.pre_tokens) | (ahead_from_end > settings.next_tokens)
        case 6 if settings.prefix:
            prefixes = torch.tensor(settings.prefix[first_sequence:][: len(scores)], device=scores.device)
            return (ahead_from_end > 0) & (column >= prefixes.view(-1, 1, 1, 1))
    raise NotModelled(f"the reference does not model `sparse_mode` = {settings.sparse_mode}")


def _scores(settings: Settings, queries: Sequence[Tensor], keys: Sequence[Tensor]) -> Iterator[Tensor]:
    for number, (query, key) in enumerate(zip(queries, keys, strict=True)):
        scores, bias = settings.scale * query @ per_query_head(key, query).mT, settings.pse
        if bias is not None:
            if settings.input_layout == "TND" or bias.dim() != 4 or bias.shape[-2] not in (1, query.shape[-2]):
                raise NotModelled("the reference does not model a packed or compressed `pse`")
            scores = scores + (settings.scale * bias if settings.bias_first else bias)
        yield scores.masked_fill(_hidden(settings, scores, number), -math.inf)


def _readings(arguments: dict[str, Any]) -> tuple[str, ...]:
    return () if arguments.get("pse") is None else (_BIAS_FIRST, _BIAS_LAST)


@bench("npu::npu_fusion_attention_v2")
@bench("npu::npu_fusion_attention", "npu::npu_fusion_attention_v3", readings=_readings)
def fusion_attention(
    query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str, **others: Any
) -> list[Partly]:
    """Every layout, grouped heads, sparse modes 0 to 6, `pse` and `sink`; not dropout."""
    settings = Settings.of(head_num, input_layout, others)
    layout = _Layout(settings, query, key)
    queries, keys, values = layout.blocks(query), *(layout.blocks(each, of_keys=True) for each in (key, value))
    outputs, maxima, sums, blind = [], [], [], []
    for scores, block in zip(_scores(settings, queries, keys), values, strict=True):
        # A sink is one more logit in each row, which takes its share and is then dropped.
        sink = scores.new_full((), -math.inf) if settings.sink is None else settings.sink.view(-1, 1, 1)
        logits = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
        maxima.append(logits.amax(-1, keepdim=True))
        weights = (logits - maxima[-1]).exp()
        sums.append(weights.sum(-1, keepdim=True))
        outputs.append(weights[..., :-1] / sums[-1] @ per_query_head(block, scores))
        blind.append((scores == -math.inf).all(-1, keepdim=True))
    return [layout.expected(outputs, blind, query), *(layout.expected(each, blind) for each in (maxima, sums))]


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
) -> list[Partly | Tensor | Unspecified]:
    """The gradients of query, key, value and `sink`, from the statistics that it is given; not that of `pse`."""
    if softmax_max is None or softmax_sum is None or attention_in is None:
        raise NotModelled("the reference needs `softmax_max`, `softmax_sum` and `attention_in`")
    settings = Settings.of(head_num, input_layout, others)
    layout = _Layout(settings, query, key)
    queries, keys, values = layout.blocks(query), *(layout.blocks(each, of_keys=True) for each in (key, value))
    # Not recomputed: ring attention passes statistics that are merged over other devices' keys.
    saved = (*map(layout.statistic_blocks, (softmax_max, softmax_sum)), *map(layout.blocks, (dy, attention_in)))
    dq, dk, dv, dsink, blind, spoilt = [], [], [], [], [], []
    for scores, q, k, v, top, total, grad, out in zip(
        _scores(settings, queries, keys), queries, keys, values, *saved, strict=True
    ):
        blind.append((scores == -math.inf).all(-1, keepdim=True))
        weights = ((scores - top).exp() / total).masked_fill(scores == -math.inf, 0)
        along = (grad * out).sum(-1, keepdim=True).masked_fill(blind[-1], 0)
        grad_scores = settings.scale * weights * (grad @ per_query_head(v, q).mT - along)
        dq.append(grad_scores @ per_query_head(k, q))
        dk.append(per_key_head(grad_scores.mT @ q, k))
        dv.append(per_key_head(weights.mT @ grad, v))
        # What a wholly hidden row attends to is unspecified, and so is where its gradient goes.
        spoilt.append(per_key_head((blind[-1] & (grad != 0)).flatten(-2).any(-1)[..., None, None], k) > 0)
        if settings.sink is not None:
            dsink.append(-((settings.sink.view(-1, 1, 1) - top).exp() / total * along).sum((0, 2, 3)))
    grads = [layout.expected(dq, blind, query), layout.expected(dk, spoilt, key), layout.expected(dv, spoilt, value)]
    return [*grads, *[Unspecified()] * (outputs_before_sink - 3), *([torch.stack(dsink).sum(0)] if dsink else [])]


bench("npu::npu_fusion_attention_grad", "npu::npu_fusion_attention_grad_v3", readings=_readings)(
    partial(fusion_attention_grad, outputs_before_sink=4)
)
bench("npu::npu_fusion_attention_grad_v2")(partial(fusion_attention_grad, outputs_before_sink=6))
