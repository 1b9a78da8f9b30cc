"""Defines the routing of tokens to experts and back."""

import torch
from torch import Tensor

from msprobe_lite.bench_functions.moe import routing
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import (
    Sample,
    SampleMaker,
    Samples,
)
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.rules.moe import routing as routing_slicing
from msprobe_lite.operators.spec import OpFlag, OpKind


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
    yield Sample(make.tensor(9, 32), _choices(make), quant_mode=1, **counting)


def _init_routing_quant_samples(make: SampleMaker) -> Samples:
    for mode in (1, 2):
        yield Sample(make.contiguous(9, 32), _choices(make), active_num=18, expert_num=8, expert_tokens_num_mode=mode)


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
    yield Sample(make.tensor(18, 32), make.permutation(18, torch.int32))


def _permute_grad_samples(make: SampleMaker) -> Samples:
    for rows in (18, 15):  # the last choices may have been dropped
        yield Sample(make.tensor(rows, 32), make.permutation(18, torch.int32), 9, make.dtype, 2)


def _unpermute_grad_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(18, 32), make.permutation(18, torch.int32), 18, make.dtype)
    for rows in (18, 15):
        saved = {"probs": make.probabilities(9, 2), "permuted_tokens": make.tensor(rows, 32)}
        yield Sample(make.tensor(9, 32), make.permutation(18, torch.int32), rows, make.dtype, **saved)


def _weights_gradient_unless_weighted(arguments: Arguments) -> tuple[int, ...]:
    return (1,) if arguments.get("probs") is None else ()


# From tokens to experts.
define(
    "npu::npu_moe_init_routing",
    kind=OpKind.EXACT,
    reference=Reference(routing.init_routing),
    slicing=routing_slicing.by_column,
    sample_inputs=_init_routing_samples,
)
define(
    "npu::npu_moe_init_routing_v2",
    flags=OpFlag.UNWRITTEN_GAPS,
    reference=Reference(routing.init_routing_v2),
    slicing=routing_slicing.by_column,
    sample_inputs=_init_routing_v2_samples,
)
define(
    "npu::npu_moe_init_routing_quant",
    confirmed="op-plugin's `test_npu_moe_init_routing_quant.py`",
    flags=OpFlag.UNWRITTEN_GAPS,
    reference=Reference(routing.init_routing_quant),
    slicing=routing_slicing.by_column,
    unspecified=(3,),
    sample_inputs=_init_routing_quant_samples,
)
define(
    "npu::npu_moe_compute_expert_tokens",
    reference=Reference(routing.compute_expert_tokens),
    sample_inputs=_expert_tokens_samples,
)
define(
    "npu::npu_moe_token_permute",
    confirmed="op-plugin's `test_npu_moe_token_permute_and_unpermute_backward.py`",
    kind=OpKind.EXACT,
    reference=Reference(routing.token_permute),
    slicing=routing_slicing.by_column,
    sample_inputs=_token_permute_samples,
)

# From experts back to tokens.
define(
    "npu::npu_moe_finalize_routing",
    reference=Reference(routing.finalize_routing),
    slicing=routing_slicing.by_column,
    sample_inputs=_finalize_routing_samples,
)
# Outside inference mode, a dispatch mode sees the second name.
define_each(
    "npu::npu_moe_token_unpermute",
    "npu::_npu_moe_token_unpermute",
    reference=Reference(routing.token_unpermute),
    slicing=routing_slicing.by_column,
    sample_inputs=_token_unpermute_samples,
)

# Their gradients.
define(
    "npu::npu_moe_token_permute_grad_v2",
    confirmed="op-plugin's `test_npu_moe_token_permute_and_unpermute_backward.py`",
    reference=Reference(routing.token_permute_grad),
    slicing=routing_slicing.permute_grad,
    sample_inputs=_permute_grad_samples,
)
define(
    "npu::npu_moe_token_unpermute_grad_v2",
    confirmed="op-plugin's `test_npu_moe_token_permute_and_unpermute_backward.py`",
    reference=Reference(routing.token_unpermute_grad),
    slicing=routing_slicing.unpermute_grad,
    unspecified=_weights_gradient_unless_weighted,
    sample_inputs=_unpermute_grad_samples,
)
