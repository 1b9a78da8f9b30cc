"""Defines the operators that route tokens by a map of each token's experts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.bench_functions.moe import routing_map
from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.rules.moe import routing
from msprobe_lite.operators.spec import OpKind

_TOKENS, _EXPERTS, _ROWS, _WIDTH = 8, 4, 16, 32


class _Routed(NamedTuple):
    """Two experts for each token, and the indices that permuting gives for them."""

    map: Tensor
    probs: Tensor | None
    indices: Tensor
    is_padded: bool


def _routings(make: SampleMaker) -> Iterator[_Routed]:
    for is_padded in (False, True):
        for probs in (None, make.probabilities(_TOKENS, _EXPERTS).contiguous()):
            marks = torch.stack([make.permutation(_EXPERTS) < 2 for _ in range(_TOKENS)])
            yield _Routed(marks, probs, routing_map.permute(marks, marks, None, _ROWS, is_padded)[2], is_padded)


def _permute_samples(make: SampleMaker) -> Samples:
    for each in _routings(make):
        settings: dict[str, Any] = {"probs": each.probs, "num_out_tokens": _ROWS, "drop_and_pad": each.is_padded}
        yield Sample(make.contiguous(_TOKENS, _WIDTH), each.map, **settings)


def _permute_grad_samples(make: SampleMaker) -> Samples:
    for each in _routings(make):
        grads = make.contiguous(_ROWS, _WIDTH), None if each.probs is None else make.contiguous(_ROWS)
        yield Sample(*grads, each.indices, each.map, _EXPERTS, _TOKENS, each.is_padded)


def _unpermute_samples(make: SampleMaker) -> Samples:
    for each in _routings(make):
        settings: dict[str, Any] = {"probs": each.probs, "routing_map": each.map, "drop_and_pad": each.is_padded}
        yield Sample(make.contiguous(_ROWS, _WIDTH), each.indices, [_TOKENS, _WIDTH], **settings)


def _unpermute_grad_samples(make: SampleMaker) -> Samples:
    for each in _routings(make):
        tokens, rows = each.indices.sort(stable=True)
        indices = (rows.int(), tokens) if each.is_padded else (each.indices, each.indices)
        saved = each.map, make.contiguous(_ROWS, _WIDTH), each.probs
        sample = Sample(make.contiguous(_TOKENS, _WIDTH), *indices, *saved, each.is_padded, [_TOKENS, _WIDTH])
        yield sample.unsliceable() if each.is_padded and each.probs is not None else sample


def _second_unless_weighted(arguments: Arguments) -> tuple[int, ...]:
    return (1,) if arguments.get("probs") is None and arguments.get("probs_grad") is None else ()


def _unsaved(arguments: Arguments) -> tuple[int, ...]:
    return (() if arguments.get("drop_and_pad") else (1, 2)) + ((3,) if arguments.get("probs") is None else ())


define(
    "npu::npu_moe_token_permute_with_routing_map",
    confirmed="op-plugin's `test_npu_moe_token_permute_with_routing_map.py`",
    kind=OpKind.EXACT,
    reference=Reference(routing_map.permute),
    slicing=routing.by_map,
    unspecified=_second_unless_weighted,
    sample_inputs=_permute_samples,
)
define(
    "npu::npu_moe_token_permute_with_routing_map_grad",
    confirmed="op-plugin's `test_npu_moe_token_permute_with_routing_map.py`",
    error=error_model.SCATTER_ADD,
    reference=Reference(routing_map.permute_grad),
    slicing=routing.by_map,
    unspecified=_second_unless_weighted,
    sample_inputs=_permute_grad_samples,
)
define(
    "npu::npu_moe_token_unpermute_with_routing_map",
    error=error_model.SCATTER_ADD,
    reference=Reference(routing_map.unpermute),
    slicing=routing.by_map,
    sample_inputs=_unpermute_samples,
)
# Outside inference mode, a dispatch mode sees this name.
define(
    "npu::_npu_moe_token_unpermute_with_routing_map",
    confirmed="op-plugin's `test_npu_moe_token_unpermute_with_routing_map.py`",
    like="npu::npu_moe_token_unpermute_with_routing_map",
    reference=Reference(routing_map.unpermute_and_save),
    unspecified=_unsaved,
)
define(
    "npu::npu_moe_token_unpermute_with_routing_map_grad",
    confirmed="op-plugin's `test_npu_moe_token_unpermute_with_routing_map.py`",
    reference=Reference(routing_map.unpermute_grad),
    slicing=routing.unpermute_grad_by_map,
    unspecified=_second_unless_weighted,
    sample_inputs=_unpermute_grad_samples,
)
