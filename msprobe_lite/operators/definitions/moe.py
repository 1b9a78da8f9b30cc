"""Defines the gating and routing of a mixture of experts."""

import torch
from torch import Tensor

from msprobe_lite.bench_functions import moe_routing, softmax
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import (
    Sample,
    SampleMaker,
    Samples,
)
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.rules import along_dim, indexing
from msprobe_lite.operators.spec import Amplifier, OpFlag, OpKind


def _scores_unless_needed(arguments: Arguments) -> tuple[int, ...]:
    return () if arguments.get("out_flag") else (2,)


def _gating_samples(make: SampleMaker) -> Samples:
    for norm_type, groups, biased in ((0, 1, False), (1, 4, False), (0, 4, True), (1, 4, True)):
        x, bias = (3 * make.tensor(64, 32)).round() / 2, make.tensor(32) / 8  # with many ties
        grouping = {"k_group": min(groups, 2), "group_count": groups, "group_select_mode": norm_type}
        yield Sample(x, 4, bias=bias if biased else None, **grouping, norm_type=norm_type, routed_scaling_factor=2.5)


def _gating_softmax_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(5, 16), None, 3)
    yield Sample(make.tensor(3, 5, 16).round(), make.mask(3, 5), 4)  # with many ties


def _choices(make: SampleMaker) -> Tensor:
    """Return 2 of 8 experts for each of 9 tokens."""
    return make.integers(8, (9, 2), torch.int32)


def _init_routing_samples(make: SampleMaker) -> Samples:
    rows = torch.arange(18, dtype=torch.int32).view(2, 9).T.contiguous()
    yield Sample(make.tensor(9, 32), rows, _choices(make), 9)


def _init_routing_v2_samples(make: SampleMaker) -> Samples:
    counting = {"expert_num": 8, "expert_tokens_num_flag": True}
    yield Sample(make.tensor(9, 32), _choices(make), **counting)
    smoothing = make.positive(8, 32).to(make.statistic_dtype)
    yield Sample(make.tensor(9, 32), _choices(make), scale=smoothing, quant_mode=1, **counting).unsliceable()


def _expert_tokens_samples(make: SampleMaker) -> Samples:
    yield Sample(_choices(make).flatten().sort().values, 8)


def _token_permute_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(9, 32), _choices(make))


def _finalize_routing_samples(make: SampleMaker) -> Samples:
    for mode in range(4):
        dropping = mode % 2  # the rows then come by expert, and -1 marks a dropped choice
        rows = make.tensor(6, 3, 16) if dropping else make.tensor(18, 16)
        skip, bias, scales = make.tensor(9, 16), make.tensor(8, 16), make.tensor(9, 2)
        yield Sample(rows, skip, None, bias, scales, make.permutation(18, torch.int32) - dropping, _choices(make), mode)


def _token_unpermute_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(18, 32), make.permutation(18, torch.int32), make.probabilities(9, 2))


# Gating.
define(
    "npu::npu_moe_gating_top_k",
    reference=Reference(moe_routing.gating_top_k),
    slicing=along_dim.gating,
    unspecified=_scores_unless_needed,
    amplifies=Amplifier.CHOICE,
    sample_inputs=_gating_samples,
)
define(
    "npu::npu_moe_gating_top_k_softmax",
    reference=Reference(softmax.gating_top_k_softmax, variants=softmax.gating_variants),
    amplifies=Amplifier.CHOICE | Amplifier.SOFTMAX,
    sample_inputs=_gating_softmax_samples,
)
define("npu::npu_moe_gating_top_k_softmax_v2", amplifies=Amplifier.SOFTMAX)

# From tokens to experts.
define(
    "npu::npu_moe_init_routing",
    kind=OpKind.EXACT,
    reference=Reference(moe_routing.init_routing),
    slicing=indexing.routing,
    sample_inputs=_init_routing_samples,
)
define(
    "npu::npu_moe_init_routing_v2",
    flags=OpFlag.UNWRITTEN_GAPS,
    reference=Reference(moe_routing.init_routing_v2),
    slicing=indexing.routing,
    sample_inputs=_init_routing_v2_samples,
)
define(
    "npu::npu_moe_compute_expert_tokens",
    reference=Reference(moe_routing.compute_expert_tokens),
    sample_inputs=_expert_tokens_samples,
)
define(
    "npu::npu_moe_token_permute",
    kind=OpKind.EXACT,
    reference=Reference(moe_routing.token_permute),
    slicing=indexing.routing,
    sample_inputs=_token_permute_samples,
)

# From experts back to tokens.
define(
    "npu::npu_moe_finalize_routing",
    reference=Reference(moe_routing.finalize_routing),
    slicing=indexing.routing,
    sample_inputs=_finalize_routing_samples,
)
# Outside inference mode, a dispatch mode sees the second name.
define_each(
    "npu::npu_moe_token_unpermute",
    "npu::_npu_moe_token_unpermute",
    reference=Reference(moe_routing.token_unpermute),
    slicing=indexing.routing,
    sample_inputs=_token_unpermute_samples,
)
