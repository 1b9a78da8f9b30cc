"""Defines the operators that send tokens to the ranks of their experts, and back."""

from functools import partial

import torch
from torch import Tensor

from msprobe_lite.bench_functions.parallel import expert_parallel
from msprobe_lite.bench_functions.quantization.rounding import ROW_MAXIMA
from msprobe_lite.operators import error_model
from msprobe_lite.operators.collectives import Collective
from msprobe_lite.operators.define import define
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.rules.parallel import fused_collectives

_EXPERTS = 4
_ROUTING, _COUNTS = ("expert_ids", "x_active_mask"), ("send_counts", "recv_counts")


def _bookkeeping(arguments: Arguments) -> tuple[int, ...]:
    return (2, 5, 6) if arguments.get("quant_mode") else (1, 2, 5, 6)


def _unless_asked_for(arguments: Arguments) -> tuple[int, ...]:
    wanted = {1: arguments.get("mm_x") is not None, 2: arguments.get("permute_out_flag")}
    return tuple(position for position, is_wanted in wanted.items() if not is_wanted)


def _choices(make: SampleMaker) -> Tensor:
    """Return two different experts for each of six tokens."""
    return torch.stack([make.permutation(_EXPERTS, torch.int32)[:2] for _ in range(6)])


def _dispatch_samples(make: SampleMaker) -> Samples:
    yield Sample(make.contiguous(6, 64), _choices(make), "group", 1, 0, _EXPERTS)
    settings = {"x_active_mask": torch.arange(6) < 4, "quant_mode": 2, "expert_token_nums_type": 0}
    yield Sample(make.contiguous(6, 64), _choices(make), "group", 1, 0, _EXPERTS, **settings)


def _combine_samples(make: SampleMaker) -> Samples:
    experts, weights = _choices(make), make.probabilities(6, 2).to(make.statistic_dtype)
    bookkeeping = torch.zeros(12, dtype=torch.int32), experts.flatten().bincount(minlength=_EXPERTS).cumsum(0).int()
    for shared in (None, make.contiguous(6, 64)):
        operands = make.contiguous(12, 64), experts, *bookkeeping, weights
        yield Sample(*operands, "group", 1, 0, _EXPERTS, shared_expert_x=shared)


def _exchange_samples(make: SampleMaker, **settings: bool) -> Samples:
    exchange = "group", 1, [2, 0, 7], [2, 0, 7]
    yield Sample(make.contiguous(9, 64), make.contiguous(3, 64, 32), *exchange)
    shared = {"mm_x": make.contiguous(5, 48), "mm_weight": make.contiguous(16, 48), "trans_mm_weight": True}
    yield Sample(
        make.contiguous(9, 64), make.contiguous(3, 32, 64), *exchange, **shared, trans_gmm_weight=True, **settings
    )


define(
    "npu::npu_moe_distribute_dispatch_v2",
    confirmed="op-plugin's `test_moe_distribute_dispatchA2.py`",
    collective=Collective("all_to_all", "x", shared=("x", *_ROUTING, ROW_MAXIMA), receipt=4),
    reference=Reference(expert_parallel.dispatch),
    slicing=fused_collectives.dispatch,
    unspecified=_bookkeeping,
    sample_inputs=_dispatch_samples,
)
define(
    "npu::npu_moe_distribute_dispatch",
    confirmed="op-plugin's `test_moe_distribute_dispatchA2.py`",
    like="npu::npu_moe_distribute_dispatch_v2",
)
define(
    "npu::npu_moe_distribute_combine_v2",
    confirmed="op-plugin's `test_moe_distribute_combineA2.py`",
    collective=Collective("all_to_all", "expand_x", shared=("expand_x", *_ROUTING, "ep_send_counts")),
    reference=Reference(expert_parallel.combine),
    slicing=fused_collectives.combine,
    sample_inputs=_combine_samples,
)
define(
    "npu::npu_moe_distribute_combine",
    confirmed="op-plugin's `test_moe_distribute_combineA2.py`",
    like="npu::npu_moe_distribute_combine_v2",
)

define(
    "npu::npu_alltoallv_gmm",
    collective=Collective("all_to_all", "gmm_x", shared=("gmm_x", *_COUNTS)),
    error=error_model.MATMUL,
    reference=Reference(expert_parallel.alltoallv_gmm),
    slicing=fused_collectives.alltoallv_gmm,
    unspecified=_unless_asked_for,
    sample_inputs=partial(_exchange_samples, permute_out_flag=True),
)
define(
    "npu::npu_gmm_alltoallv",
    collective=Collective("all_to_all", "gmm_x", shared=("gmm_x", "gmm_weight", *_COUNTS)),
    error=error_model.MATMUL,
    reference=Reference(expert_parallel.gmm_alltoallv),
    slicing=fused_collectives.gmm_alltoallv,
    unspecified=_unless_asked_for,
    sample_inputs=_exchange_samples,
)
