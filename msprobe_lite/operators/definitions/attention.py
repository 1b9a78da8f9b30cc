"""Defines attention, and the rotary embedding of training."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.bench_functions import attention, fusion_attention, infer_attention, rotary
from msprobe_lite.operators import error_model
from msprobe_lite.operators.attention import probes
from msprobe_lite.operators.attention.paging import BlockReads
from msprobe_lite.operators.attention.traits import Attention, HiddenMask
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.npu import argument_checks
from msprobe_lite.operators.npu.behavior import NpuBehavior
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleInputs, SampleMaker, Samples
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.plan import SliceRule
from msprobe_lite.operators.slicing.rules import along_dim
from msprobe_lite.operators.slicing.rules import attention as attention_slicing
from msprobe_lite.operators.slicing.rules import fusion_attention as fusion_attention_slicing
from msprobe_lite.operators.slicing.rules import infer_attention as infer_attention_slicing
from msprobe_lite.operators.spec import Amplifier, OpFlag

_V2_NAMES = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
}

# What all attention has in common. After its result, or its three gradients, come padded statistics and workspaces.
FORWARD: dict[str, Any] = {
    "flags": OpFlag.ATTENTION,
    "error": error_model.ATTENTION,
    "screened_outputs": 1,
    "amplifies": Amplifier.SOFTMAX,
}
_BACKWARD: dict[str, Any] = FORWARD | {
    "flags": OpFlag.ATTENTION | OpFlag.BACKWARD,
    "error": error_model.ATTENTION_GRADIENT,
    "screened_outputs": 3,
}
# The gradients of torch_npu's fusion attention are held to the bound of its forward pass.
_FUSION_BACKWARD: dict[str, Any] = _BACKWARD | {"error": error_model.ATTENTION}
# Flash attention compares a random byte with the probability of keeping a weight.
_BYTE_RESOLUTION = 1 / 256
# Some of cuDNN's kernels round that probability to a multiple of this.
_CUDNN_RESOLUTION = 1 / 16

_INFERENCE_CHECKS = (argument_checks.mask_inverted, argument_checks.scale_left_out)
_TRAINING_CHECKS = (
    *_INFERENCE_CHECKS,
    argument_checks.sparse_mode_without_mask,
    argument_checks.mask_not_triangular,
    argument_checks.lengths_not_cumulative,
    argument_checks.rate_as_keep_prob,
)
_ROTARY_CHECKS = (
    argument_checks.tables_swapped,
    argument_checks.tables_of_other_mode,
    argument_checks.rotate_without_gradient,
)


def _weights_unless_needed(arguments: Arguments) -> tuple[int, ...]:
    return () if arguments.get("need_weights") else (1,)


def _table_gradients_unless_needed(arguments: Arguments) -> tuple[int, ...]:
    return () if arguments["r1"].requires_grad or arguments["r2"].requires_grad else (1, 2)


def _attention(make: SampleMaker) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return a query, a key, a value and a bias, with grouped heads."""
    batch, key_heads, queries = make.sizes(3)
    heads, keys = key_heads * make.choice(1, 2, 3), queries + make.choice(0, 2)
    query, key = make.contiguous(batch, heads, queries, 8), make.contiguous(batch, key_heads, keys, 8)
    bias = make.tensor(make.choice(1, batch), make.choice(1, heads), queries, keys)
    return query, key, make.contiguous(*key.shape), bias


def _gpu_attention(make: SampleMaker) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return such tensors as torch gives to cuDNN and the efficient backend: dense, aligned and ungrouped."""
    (batch, heads), queries, keys = make.sizes(2, 2, 3), 16, make.choice(16, 32)
    query, key, value = (make.contiguous(batch, heads, tokens, 16) for tokens in (queries, keys, keys))
    return query, key, value, make.contiguous(batch, heads, queries, keys)


def _sdpa_samples(make: SampleMaker) -> Samples:
    query, key, value, bias = _attention(make)
    yield Sample(query, key, value, make.maybe(bias), enable_gqa=True)


def _flash_attention_samples(make: SampleMaker) -> Samples:
    yield Sample(*_attention(make)[:3], 0.0, make.flag())


def _attention_backward(
    make: SampleMaker, *, biased: bool = False, causal: bool = False, aligned: bool = False
) -> tuple[list[Tensor], Tensor | None, Tensor, Tensor]:
    """Return the gradient, query, key and value; then the bias, and the output and log-sum-exp of the forward call."""
    query, key, value, _ = _gpu_attention(make) if aligned else _attention(make)
    bias = make.contiguous(*query.shape[:-1], key.shape[-2]) if biased else None
    inputs = {"query": query, "key": key, "value": value} | ({} if bias is None else {"attn_bias": bias})
    in_fp64: dict[str, Any] = {name: tensor.double() for name, tensor in inputs.items()}
    output, logsumexp = attention.scaled_dot_product_attention(**in_fp64, is_causal=causal, causal_from_end=True)
    saved = output.value.to(make.dtype), logsumexp.value.to(make.statistic_dtype)
    return [make.contiguous(*query.shape), query, key, value], bias, *saved


def _no_packing(inputs: list[Tensor]) -> tuple[Any, ...]:
    """Return the arguments for the cumulative and the longest lengths of queries and keys."""
    return None, None, inputs[1].shape[-2], inputs[2].shape[-2]


def _random_state() -> list[Tensor]:
    return [torch.zeros((), dtype=torch.int64) for _ in range(2)]


def _flash_attention_backward_samples(make: SampleMaker) -> Samples:
    for causal in (False, True):
        inputs, _, *saved = _attention_backward(make, causal=causal)
        yield Sample(*inputs, *saved, *_no_packing(inputs), 0.0, causal, *_random_state())


def _cpu_attention_samples(make: SampleMaker) -> Samples:
    query, key, value, bias = _attention(make)
    yield Sample(query, key, value, attn_mask=make.maybe(bias))


def _biased_attention_samples(make: SampleMaker) -> Samples:
    query, key, value, bias = _gpu_attention(make)
    for compute_log_sumexp in (True, False):
        yield Sample(query, key, value, make.maybe(bias), compute_log_sumexp)


def _overrideable_attention_samples(make: SampleMaker) -> Samples:
    yield Sample(*_attention(make))


def _cpu_attention_backward_samples(make: SampleMaker) -> Samples:
    inputs, bias, *saved = _attention_backward(make, biased=make.flag())
    yield Sample(*inputs, *saved, 0.0, False, attn_mask=bias)


def _efficient_attention_backward_samples(make: SampleMaker) -> Samples:
    inputs, bias, output, logsumexp = _attention_backward(make, biased=True, aligned=True)
    padded = functional.pad(logsumexp, (0, 32 - logsumexp.shape[-1]))
    # The kernel takes the output in the layout that the forward kernel gives it, whatever its strides say.
    output = output.transpose(1, 2).contiguous().transpose(1, 2)
    yield Sample(*inputs, bias, output, padded, *_random_state(), 0.0, make.output_mask(4))


def _cudnn_attention_backward_samples(make: SampleMaker) -> Samples:
    inputs, bias, output, logsumexp = _attention_backward(make, biased=make.flag(), aligned=True)
    yield Sample(*inputs, output, logsumexp.unsqueeze(-1), *_random_state(), bias, *_no_packing(inputs), 0.0, False)


def _without_fp32(samples: Callable[[SampleMaker], Samples]) -> Callable[[SampleMaker], Samples]:
    """Return samples that have fp16 in place of fp32. Torch never gives cuDNN's attention fp32, and it returns NaN."""
    return lambda make: samples(
        SampleMaker(make.random.getrandbits(32), torch.float16) if make.dtype is torch.float32 else make
    )


def _overrideable_attention_backward_samples(make: SampleMaker) -> Samples:
    inputs, bias, *saved = _attention_backward(make, biased=True)
    yield Sample(*inputs, bias, [True] * 4, *saved, *_no_packing(inputs), 0.0, False, *_random_state())


def _in_layout(make: SampleMaker, letters: str, batch: int, heads: int, tokens: int, width: int) -> Tensor:
    lengths = {"B": batch, "N": heads, "S": tokens, "T": tokens, "D": width, "H": heads * width}
    return make.tensor(*(lengths[letter] for letter in letters))


def _causal_mask() -> Tensor:
    """Return the fixed mask of the causal sparse modes, in the size that torch_npu documents."""
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def _fusion_attention_samples(make: SampleMaker, *, ends_as_tensors: bool = False) -> Samples:
    for letters in ("BNSD", "BSND", "BSH", "SBH", "TND"):
        batch, key_heads, queries = make.sizes(3)
        heads, keys, mode = key_heads * make.choice(1, 2, 3), queries + 2, make.choice(0, 2, 3, 6)
        is_plain = letters in ("BNSD", "BSH")  # these have no sink, bias, prefix or narrower values
        mode, value_width = (min(mode, 3), 16) if is_plain else (mode, 8)
        options: dict[str, Any] = {"scale": 0.3, "sparse_mode": mode, "atten_mask": _causal_mask()}
        options["sink"] = None if is_plain else make.tensor(heads).to(make.statistic_dtype)
        options["prefix"] = make.sizes(batch) if mode == 6 else None
        if letters == "TND":
            lengths = make.sizes(batch, 1, 3), make.sizes(batch, 3, 5)
            for name, each in zip(("actual_seq_qlen", "actual_seq_kvlen"), lengths, strict=True):
                ends = [*accumulate(each), 0]  # the last slot is unused
                options[name] = torch.tensor(ends) if ends_as_tensors else ends
            options["softmax_layout"], (queries, keys) = make.choice("", "TND"), map(sum, lengths)
        else:
            options["pse"] = None if is_plain else make.maybe(make.tensor(1, heads, queries, keys))
            if mode == 0:
                mask = make.tensor(*make.choice((), (batch, 1), (batch, heads)), queries, keys) > 0.5
                options["atten_mask"] = mask.index_fill(-1, torch.tensor([0]), False)
        query = _in_layout(make, letters, batch, heads, queries, 16)
        key, value = (_in_layout(make, letters, batch, key_heads, keys, width) for width in (16, value_width))
        yield Sample(query, key, value, heads, letters, **options)


def _fusion_attention_grad_samples(make: SampleMaker, *, ends_as_tensors: bool = False) -> Samples:
    for forward in _fusion_attention_samples(make, ends_as_tensors=ends_as_tensors):
        (*inputs, heads, letters), options = forward.args, dict(forward.kwargs)
        query, key, value = (tensor.to(make.statistic_dtype) for tensor in inputs)
        output, maxima, sums = (
            each.value.contiguous()
            for each in fusion_attention.fusion_attention(query, key, value, heads, letters, **options)
        )
        options["scale_value"] = options.pop("scale")
        saved = {"attention_in": output.to(make.dtype), "softmax_max": maxima, "softmax_sum": sums}
        yield Sample(*inputs, make.tensor(*output.shape), heads, letters, **saved, **options)


def _infer_attention_samples(make: SampleMaker) -> Samples:
    for layout in ("BNSD", "BSH", "BNSD_BSND", "BSH_NBSD", "TND", "TND_NTD"):
        letters, (batch, key_heads), paged = layout.split("_")[0], make.sizes(2), make.flag()
        is_plain = layout in ("BNSD", "BSH")  # these neither decode nor return the log-sum-exp
        heads, queries, keys = key_heads * make.choice(1, 2), 3 if is_plain else make.choice(1, 3), 9
        query_lengths, key_lengths = make.sizes(batch, 1, 3), make.sizes(batch, 4, 9)
        if letters == "TND":
            queries, keys, query_lengths = sum(query_lengths), sum(key_lengths), list(accumulate(query_lengths))
            key_lengths = key_lengths if paged else list(accumulate(key_lengths))
        decoding = letters != "TND" and queries == 1
        mask_shape = (batch, 9) if decoding else make.choice((3, 9), (batch, 3, 9), (batch, heads, 3, 9))
        mask, mode = (make.tensor(*mask_shape) > 1).index_fill(-1, torch.tensor([0]), False), make.choice(0, 3)
        options: dict[str, Any] = {"sparse_mode": mode, "atten_mask": _causal_mask() if mode else mask}
        options |= {"input_layout": layout, "num_heads": heads, "num_key_value_heads": key_heads, "scale": 0.25}
        options |= {"actual_seq_lengths": query_lengths, "actual_seq_lengths_kv": key_lengths}
        options["softmax_lse_flag"] = not is_plain
        if paged:
            cache_shape = make.choice((40, 4, key_heads * 16), (40, key_heads, 4, 16), (40, key_heads, 2, 4, 8))
            key, value = (make.tensor(*cache_shape) for _ in range(2))
            options |= {"block_table": make.permutation(40, torch.int32)[: batch * 4].view(batch, 4), "block_size": 4}
        else:
            key, value = (_in_layout(make, letters, batch, key_heads, keys, 16) for _ in range(2))
        yield Sample(_in_layout(make, letters, batch, heads, queries, 16), key, value, **options)


def _infer_attention_v2_samples(make: SampleMaker) -> Samples:
    for first in _infer_attention_samples(make):
        options = {
            _V2_NAMES.get(name, name): value for name, value in first.kwargs.items() if name != "softmax_lse_flag"
        }
        options["learnable_sink"] = make.tensor(options["num_query_heads"])
        if "_" not in options["input_layout"]:  # the output then has the query's shape
            options |= {"workspace": make.tensor(9), "out": [make.tensor(*first.args[0].shape), make.tensor(1)]}
        yield Sample(*first.args, **options)


def _prompt_attention_samples(make: SampleMaker) -> Samples:
    batch, tokens = make.sizes(2)
    bias = {"pse_shift": make.contiguous(make.choice(1, batch), 4, tokens, tokens)}
    for layout, options in (("BNSD", bias), ("BSH", {"atten_mask": _causal_mask(), "sparse_mode": 2})):
        inputs = (_in_layout(make, layout, batch, heads, tokens, 16).contiguous() for heads in (4, 2, 2))
        yield Sample(*inputs, num_heads=4, num_key_value_heads=2, scale_value=0.25, input_layout=layout, **options)


def _rotary_tables(make: SampleMaker, tokens: int, mode: str) -> list[Tensor]:
    """Return the cosines and the sines for heads of width 16."""
    angles = torch.arange(tokens).double().view(1, -1, 1, 1) * 0.5 ** torch.arange(8)
    angles = angles.repeat(1, 1, 1, 2) if mode == "half" else angles.repeat_interleave(2, -1)
    return [angles.cos().to(make.dtype), angles.sin().to(make.dtype)]


def _rotary_samples(make: SampleMaker) -> Samples:
    batch, tokens, heads = make.sizes(3)
    x = make.tensor(batch, tokens, heads, 16)
    yield Sample(x, *_rotary_tables(make, tokens, "half"))
    for mode in ("half", "interleave"):
        yield Sample(x, *_rotary_tables(make, tokens, mode), mode)
    rotate = torch.block_diag(*[torch.tensor([[0, 1], [-1, 0]], dtype=make.dtype)] * 8)
    yield Sample(x, *_rotary_tables(make, tokens, "half"), "half", rotate)


def _rotary_backward_samples(make: SampleMaker) -> Samples:
    batch, tokens, heads = make.sizes(3)
    for mode in ("half", "interleave"):
        grad, x = (make.tensor(batch, tokens, heads, 16) for _ in range(2))
        yield Sample(grad, x, *(table.requires_grad_() for table in _rotary_tables(make, tokens, mode)), mode)


def _sliced(rule: SliceRule, weight_count: Callable[..., int], hidden_mask: HiddenMask | None = None) -> dict[str, Any]:
    """Return the fields of an operator whose slicing rule can also slice tokens."""
    return {"slicing": rule, "attention": Attention(slicing=rule, weight_count=weight_count, hidden_mask=hidden_mask)}


def _define_backend(
    name: str,
    forward_samples: SampleInputs,
    backward_samples: SampleInputs,
    *,
    causal_from_end: bool = False,
    may_pad: bool = False,
    backward_rule: SliceRule = attention_slicing.backward,
    coarse_draws: bool = False,
    **forward_probe: Any,
) -> None:
    """Define the two operators of one of torch's backends.

    Args:
        name: The forward operator's, without its namespace.
        forward_samples: Its sample inputs.
        backward_samples: Those of the backward operator.
        causal_from_end: Its causal mask aligns the last query with the last key.
        may_pad: It may pad the tokens of its log-sum-exp.
        backward_rule: The slicing rule of the backward operator.
        coarse_draws: It rounds the dropout rate coarsely, and its masks of nearby rows are correlated.
        **forward_probe: Arguments of `TorchProbe` for the forward call. Without any, dropout masks are not recovered.
    """
    mask_fields: dict[str, Any] = {
        "visible_draws": Reference(partial(attention.visible_draws, causal_from_end=causal_from_end)),
        "resolution": _CUDNN_RESOLUTION if coarse_draws else _BYTE_RESOLUTION,
        "is_independent": not coarse_draws,
    }

    def fields(function: Callable[..., Any], rule: SliceRule, **options: Any) -> dict[str, Any]:
        probe = partial(probes.TorchProbe, backward=f"aten.{name}_backward.default", **options)
        hidden_mask = HiddenMask(probe=probe, **mask_fields) if forward_probe else None
        reference = Reference(partial(function, causal_from_end=causal_from_end))
        return {"reference": reference, **_sliced(rule, attention_slicing.weight_count, hidden_mask)}

    rule = partial(attention_slicing.forward, may_pad=may_pad)
    forward = fields(attention.scaled_dot_product_attention, rule, **forward_probe)
    backward = fields(attention.scaled_dot_product_attention_backward, backward_rule)
    define(f"aten::{name}", **FORWARD, **forward, sample_inputs=forward_samples)
    define(f"aten::{name}_backward", **_BACKWARD, **backward, sample_inputs=backward_samples)


def _fusion_slicing(backward: str = "") -> dict[str, Any]:
    """Return the fields that slice torch_npu's training attention. Given `backward`, its dropout mask is recovered."""
    probe, draws = partial(probes.FusionProbe, backward=backward), Reference(fusion_attention.visible_draws)
    # It rounds `keep_prob` to the query's dtype, which moves it by less than this.
    hidden_mask = HiddenMask(probe=probe, visible_draws=draws, resolution=_BYTE_RESOLUTION) if backward else None
    return _sliced(fusion_attention_slicing.by_batch_and_head, fusion_attention_slicing.weight_count, hidden_mask)


def _inference_paging(lengths: str, query_ends: str) -> BlockReads:
    return BlockReads(
        caches=("key", "value"),
        block_size=lambda arguments: arguments.get("block_size") or arguments["key"].shape[-2],
        applies=lambda arguments: arguments.get("block_table") is not None,
        lengths=lengths,
        query_ends=query_ends,
    )


# Torch's attention.
define(
    "aten::scaled_dot_product_attention",
    **FORWARD,
    **_sliced(attention_slicing.forward_with_mask, attention_slicing.weight_count),
    sample_inputs=_sdpa_samples,
)
define(
    "aten::_scaled_dot_product_attention_math",
    **FORWARD,
    slicing=partial(attention_slicing.forward, logsumexp=False),
    sample_inputs=_sdpa_samples,
)
_define_backend(
    "_scaled_dot_product_flash_attention",
    _flash_attention_samples,
    _flash_attention_backward_samples,
    causal_from_end=True,
    results=probes.FLASH_RESULTS,
)
_define_backend(
    "_scaled_dot_product_efficient_attention",
    _biased_attention_samples,
    _efficient_attention_backward_samples,
    may_pad=True,
    results=probes.EFFICIENT_RESULTS,
    statistic_shape=probes.efficient_statistic_shape,
)
_define_backend(
    "_scaled_dot_product_cudnn_attention",
    _without_fp32(_biased_attention_samples),
    _without_fp32(_cudnn_attention_backward_samples),
    coarse_draws=True,
    results=probes.FLASH_RESULTS,
    statistic_shape=probes.cudnn_statistic_shape,
)
_define_backend(
    "_scaled_dot_product_flash_attention_for_cpu",
    _cpu_attention_samples,
    _cpu_attention_backward_samples,
    backward_rule=attention_slicing.backward_with_mask,
)
_define_backend(
    "_scaled_dot_product_fused_attention_overrideable",
    _overrideable_attention_samples,
    _overrideable_attention_backward_samples,
    may_pad=True,
)
define("aten::_native_multi_head_attention", **FORWARD, unspecified=_weights_unless_needed)
define_each(
    "aten::_flash_attention_forward",
    "aten::_flash_attention_forward_no_dropout_inplace",
    "aten::_efficient_attention_forward",
    "aten::_cudnn_attention_forward",
    "aten::_scaled_dot_product_attention_math_for_mps",
    "aten::_triton_multi_head_attention",
    "aten::_triton_scaled_dot_attention",
    **FORWARD,
)
define_each(
    "aten::_flash_attention_backward",
    "aten::_efficient_attention_backward",
    "aten::_cudnn_attention_backward",
    **_BACKWARD,
)

# torch_npu's attention for training.
_FIRST_VERSION = _fusion_slicing("npu.npu_fusion_attention_grad.default")
_THIRD_VERSION = _fusion_slicing("npu.npu_fusion_attention_grad_v3.default")
_FUSION_WITH_VARIANTS: dict[str, Any] = {
    **FORWARD,
    "reference": Reference(fusion_attention.fusion_attention, variants=fusion_attention.pse_variants),
    "npu": NpuBehavior(argument_checks=_TRAINING_CHECKS),
}
define("npu::npu_fusion_attention", **_FUSION_WITH_VARIANTS, **_FIRST_VERSION, sample_inputs=_fusion_attention_samples)
define(
    "npu::npu_fusion_attention_v3",
    **_FUSION_WITH_VARIANTS,
    **_THIRD_VERSION,
    sample_inputs=partial(_fusion_attention_samples, ends_as_tensors=True),
)
define(
    "npu::npu_fusion_attention_v2",
    **FORWARD,
    reference=Reference(fusion_attention.fusion_attention),
    **_fusion_slicing(),
    npu=NpuBehavior(argument_checks=_TRAINING_CHECKS),
    sample_inputs=_fusion_attention_samples,
)
_FUSION_GRAD_WITH_VARIANTS: dict[str, Any] = {
    **_FUSION_BACKWARD,
    "reference": Reference(
        partial(fusion_attention.fusion_attention_grad, outputs_before_sink=4), variants=fusion_attention.pse_variants
    ),
}
define(
    "npu::npu_fusion_attention_grad",
    **_FUSION_GRAD_WITH_VARIANTS,
    **_FIRST_VERSION,
    sample_inputs=_fusion_attention_grad_samples,
)
define(
    "npu::npu_fusion_attention_grad_v3",
    **_FUSION_GRAD_WITH_VARIANTS,
    **_THIRD_VERSION,
    sample_inputs=partial(_fusion_attention_grad_samples, ends_as_tensors=True),
)
define(
    "npu::npu_fusion_attention_grad_v2",
    **_FUSION_BACKWARD,
    reference=Reference(partial(fusion_attention.fusion_attention_grad, outputs_before_sink=6)),
    **_fusion_slicing(),
    sample_inputs=_fusion_attention_grad_samples,
)

# torch_npu's attention for inference.
_INFERENCE: dict[str, Any] = {
    **FORWARD,
    "flags": OpFlag.ATTENTION | OpFlag.UNWRITTEN_GAPS,
    **_sliced(infer_attention_slicing.by_sequence_and_head, infer_attention_slicing.weight_count),
}
define(
    "npu::npu_fused_infer_attention_score",
    **_INFERENCE,
    reference=Reference(infer_attention.infer_attention, writes={"out"}),
    paging=_inference_paging("actual_seq_lengths_kv", "actual_seq_lengths"),
    npu=NpuBehavior(argument_checks=_INFERENCE_CHECKS),
    sample_inputs=_infer_attention_samples,
)
define(
    "npu::npu_fused_infer_attention_score_v2",
    **_INFERENCE,
    reference=Reference(infer_attention.infer_attention_v2, writes={"out"}),
    paging=_inference_paging("actual_seq_kvlen", "actual_seq_qlen"),
    npu=NpuBehavior(argument_checks=_INFERENCE_CHECKS),
    sample_inputs=_infer_attention_v2_samples,
)
define(
    "npu::npu_prompt_flash_attention",
    **_INFERENCE,
    reference=Reference(infer_attention.prompt_attention),
    sample_inputs=_prompt_attention_samples,
    confirmed="op-plugin's `test_prompt_flash_attention.py`",
)

# torch_npu's other attention has no reference yet. It is still screened for NaN.
define_each(
    "npu::npu_block_sparse_attention",
    "npu::npu_fused_attention_score",
    "npu::npu_fused_attention_score_fwd",
    "npu::npu_fused_floyd_attention",
    "npu::npu_incre_flash_attention",
    "npu::npu_multi_head_attention",
    "npu::npu_nsa_compress_attention",
    "npu::npu_nsa_compress_attention_infer",
    "npu::npu_nsa_select_attention",
    "npu::npu_nsa_select_attention_infer",
    "npu::npu_quant_fusion_attention",
    "npu::npu_ring_attention_update",
    **FORWARD,
)
define_each(
    "npu::npu_block_sparse_attention_backward",
    "npu::npu_fused_attention_score_backward",
    "npu::npu_fused_floyd_attention_backward",
    "npu::npu_multi_head_attention_backward",
    "npu::npu_quant_fusion_attention_backward",
    **_BACKWARD,
)
define_each(
    "npu::npu_fused_attention_score_grad",
    "npu::npu_nsa_select_attention_grad",
    "npu::npu_sparse_flash_attention_grad",
    **_FUSION_BACKWARD,
)

# These only allocate the outputs, for graph capture.
define_each(
    "npu::_npu_fused_infer_attention_score_infer_output",
    "npu::_npu_fused_infer_attention_score_v2_infer_output",
    "npu::_npu_fusion_attention_v3_infer_output",
    "npu::_npu_fusion_attention_grad_v3_infer_output",
    flags=OpFlag.UNWRITTEN_GAPS,
)

# Rotary embedding.
define(
    "npu::npu_rotary_mul",
    flags=OpFlag.ELEMENTWISE,
    reference=Reference(rotary.rotary_mul),
    slicing=along_dim.by_row,
    npu=NpuBehavior(argument_checks=_ROTARY_CHECKS),
    sample_inputs=_rotary_samples,
)
define(
    "npu::npu_rotary_mul_backward",
    error=error_model.GRADIENT_SUM,
    reference=Reference(rotary.rotary_mul_backward),
    slicing=along_dim.rotary_backward,
    unspecified=_table_gradients_unless_needed,
    sample_inputs=_rotary_backward_samples,
)
