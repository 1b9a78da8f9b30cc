"""Defines vLLM's norms, activations, rotary embedding, linear layer and sampler."""

import math
from collections.abc import Callable
from functools import partial

import torch

from msprobe_lite.bench_functions.vllm import vllm_layers, vllm_sampler
from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.slicing.rules.vllm import layers as slicing
from msprobe_lite.operators.spec import Amplifier, OpFlag, OpKind

# The build for GPUs calls some outputs `result`.
_writing_out = partial(Reference, writes={"out", "result"}, renames={"result": "out"})
_ACTIVATIONS: dict[str, Callable[..., None]] = {
    "silu_and_mul": vllm_layers.silu_and_mul,
    "gelu_and_mul": vllm_layers.gelu_and_mul,
    "gelu_tanh_and_mul": partial(vllm_layers.gelu_and_mul, approximate="tanh"),
    "gelu_quick": vllm_layers.gelu_quick,
    **dict.fromkeys(("gelu_tanh", "gelu_new", "gelu_fast"), vllm_layers.gelu_tanh),
}


def _norm_samples(make: SampleMaker) -> Samples:
    yield Sample(make.contiguous(5, 32), make.contiguous(5, 32), make.contiguous(32), 1e-5)
    yield Sample(make.contiguous(4, 48), make.contiguous(4, 48), None, 1e-6)


def _activation_samples(make: SampleMaker, halves: int) -> Samples:
    yield Sample(make.contiguous(5, 32), make.contiguous(5, halves * 32))
    yield Sample(make.contiguous(2, 3, 16), make.contiguous(2, 3, halves * 16))


def _rotary_samples(make: SampleMaker) -> Samples:
    def table(width: int) -> torch.Tensor:
        angles = 3 * make.contiguous(40, width // 2)
        return torch.cat([angles.cos(), angles.sin()], 1)

    positions = make.integers(40, (6,))
    query, key, _ = make.contiguous(6, 256).split([128, 64, 64], 1)
    yield Sample(positions, query, key, 32, table(32), True)
    yield Sample(positions, make.contiguous(6, 64), make.contiguous(6, 32), 32, table(16), False)
    yield Sample(positions, make.contiguous(6, 96), None, 48, table(32), make.flag())


def _linear_samples(make: SampleMaker) -> Samples:
    for bias in (None, make.contiguous(8)):
        handle = torch.zeros((), dtype=torch.int64)
        yield Sample(make.contiguous(5, 8), make.contiguous(5, 24), bias, handle, make.contiguous(24, 8))


def _sampler_samples(make: SampleMaker, has_seeds: bool) -> Samples:
    logits = make.contiguous(5, 50).to(make.statistic_dtype)
    logits[:, 1::2] = -math.inf
    yield Sample(logits, *[make.integers(2**31, (5,))] * has_seeds)


define(
    "_C::rms_norm",
    schema="(Tensor(a!) out, Tensor input, Tensor? weight, float epsilon) -> ()",
    reference=_writing_out(vllm_layers.rms_norm),
    slicing=slicing.by_token,
    sample_inputs=_norm_samples,
)
define(
    "_C::fused_add_rms_norm",
    schema="(Tensor(a!) input, Tensor(b!) residual, Tensor? weight, float epsilon) -> ()",
    reference=Reference(vllm_layers.fused_add_rms_norm, writes={"input", "residual"}),
    slicing=slicing.by_token,
    sample_inputs=_norm_samples,
)
for _name, _function in _ACTIVATIONS.items():
    define(
        f"_C::{_name}",
        schema="(Tensor(a!) out, Tensor input) -> ()",
        flags=OpFlag.ELEMENTWISE,
        reference=_writing_out(_function),
        slicing=slicing.by_token,
        sample_inputs=partial(_activation_samples, halves=2 if _name.endswith("_and_mul") else 1),
    )
define(
    "_C::rotary_embedding",
    schema="(Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, Tensor cos_sin_cache, bool is_neox, "
    "int rope_dim_offset=0, bool inverse=False) -> ()",
    flags=OpFlag.ELEMENTWISE,
    reference=Reference(vllm_layers.rotary_embedding, writes={"query", "key"}),
    slicing=slicing.rotary_embedding,
    sample_inputs=_rotary_samples,
)
define(
    "_C::onednn_mm",
    # The kernel has no `weight`. The plug-in for vLLM adds it to the record of a call.
    schema="(Tensor(a!) c, Tensor a, Tensor? bias, Tensor handler_tensor, Tensor? weight=None) -> ()",
    error=error_model.MATMUL,
    reference=Reference(vllm_layers.onednn_mm, writes={"c"}),
    slicing=slicing.onednn_mm,
    sample_inputs=_linear_samples,
)
define("_C::create_onednn_mm_handler", schema="(Tensor b, int primitive_cache_size) -> int", kind=OpKind.NO_COMPUTE)
define("_C::release_dnnl_matmul_handler", schema="(int handler) -> ()", kind=OpKind.NO_COMPUTE)
for _name, _arguments, _choose in (
    ("greedy_argmax", "Tensor logits", Reference(vllm_sampler.greedy_argmax)),
    ("fused_gumbel_argmax", "Tensor logits, Tensor seeds", Reference(vllm_sampler.gumbel_argmax)),
):
    define(
        f"_C::{_name}",
        schema=f"({_arguments}) -> Tensor",
        kind=OpKind.EXACT,
        reference=_choose,
        slicing=slicing.by_request,
        amplifies=Amplifier.CHOICE,
        sample_inputs=partial(_sampler_samples, has_seeds="seeds" in _arguments),
    )
