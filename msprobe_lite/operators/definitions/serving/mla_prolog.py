"""Defines the fused kernels before latent attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.serving import mla_prolog
from msprobe_lite.operators.attention.paging import SlotWrites
from msprobe_lite.operators.define import define
from msprobe_lite.operators.definitions.serving.rope import tables
from msprobe_lite.operators.error_model import ErrorModel
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.slicing.serving import mla_prolog as prolog_slicing
from msprobe_lite.operators.spec import OpFlag

# Real kernels take only DeepSeek's widths, whose weights have 15 million elements. The samples are far narrower.
_HIDDEN, _QUERY_RANK, _RANK, _ROPE, _HEADS, _WIDTH, _TOKENS = 128, 96, 64, 16, 2, 32, 3
_QUERIES = _HEADS * (_WIDTH + _ROPE)
_ROUNDED_ON_THE_WAY = ErrorModel(
    roundings_before_quantizing=mla_prolog.ROUNDINGS_BEFORE_QUANTIZING,
    reason="Each product is rounded to 16 bits before it is normalised or quantised, and so is a row's scale.",
)


def _int8(make: SampleMaker, *shape: int) -> Tensor:
    return (32 * make.contiguous(*shape).double()).round().clamp(-127, 127).to(torch.int8)


def _scales(make: SampleMaker, size: float, *shape: int) -> Tensor:
    return (size * (0.5 + make.probabilities(*shape).double())).to(make.statistic_dtype).contiguous()


def _caches(make: SampleMaker) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tokens' slots, and the caches of the latents and of the rotary parts."""
    return make.permutation(32)[:_TOKENS], make.contiguous(2, 16, 1, _RANK), make.contiguous(2, 16, 1, _ROPE)


def _prolog_samples(make: SampleMaker, *, version: int) -> Samples:
    for mode, is_int8_cache in ((0, False), (2, False), (2, True)):
        shapes = {"dq": (_HIDDEN, _QUERY_RANK), "uq_qr": (_QUERY_RANK, _QUERIES), "dkv_kr": (_HIDDEN, _RANK + _ROPE)}
        arguments: dict[str, Any] = {"token_x": (partial(_int8, make) if mode else make.contiguous)(_TOKENS, _HIDDEN)}
        for name, shape in shapes.items():
            arguments[f"weight_{name}"] = _int8(make, *shape) if mode else make.contiguous(*shape) / 8
            arguments[f"dequant_scale_w_{name}"] = _scales(make, 1 / 256, 1, shape[1]) if mode else None
        arguments["dequant_scale_x"] = _scales(make, 1 / 32, _TOKENS, 1) if mode else None
        arguments["weight_uk"] = make.contiguous(_HEADS, _WIDTH, _RANK) / 4
        arguments |= {"rmsnorm_gamma_cq": make.contiguous(_QUERY_RANK), "rmsnorm_gamma_ckv": make.contiguous(_RANK)}
        arguments |= zip(("rope_cos", "rope_sin"), tables(make, _TOKENS, _ROPE), strict=True)
        arguments |= zip(("cache_index", "kv_cache", "kr_cache"), _caches(make), strict=True)
        if is_int8_cache:
            arguments |= {"kv_cache": _int8(make, 2, 16, 1, _RANK), "cache_mode": "PA_NZ"}
            arguments["quant_scale_ckv"] = torch.full((1, _RANK), 20, dtype=make.statistic_dtype)
        if version == 3:
            arguments |= dict.fromkeys(("kv_cache_quant_mode", "query_quant_mode"), int(is_int8_cache))
            arguments |= {"weight_quant_mode": mode, "query_norm_flag": not is_int8_cache}
        yield Sample(**arguments)


def _preprocess_samples(make: SampleMaker, *, of_vllm: bool) -> Samples:
    for cache_mode in ("krope_ctkv", "nzcache"):
        arguments: dict[str, Any] = {"cache_mode": cache_mode, "quant_mode": "per_tensor_quant_asymm"}
        products = (("wdqkv", _HIDDEN, _RANK + _ROPE + _QUERY_RANK), ("wuq", _QUERY_RANK, _QUERIES))
        for number, (name, inputs, outputs) in enumerate(products):
            arguments |= {
                name: _int8(make, 1, inputs // 32, outputs, 32),
                f"descale{number}": _scales(make, 1e-4, outputs),
                f"bias{number}": make.integers(999, (outputs,), torch.int32, start=-999),
                f"quant_scale{number}": _scales(make, 1 / 32, 1).to(make.dtype),
                f"quant_offset{number}": make.integers(9, (1,), torch.int8, start=-9),
            }
        shapes = {
            "hiddenState": (_TOKENS, _HIDDEN),
            "gamma1": (_QUERY_RANK,),
            "beta1": (_QUERY_RANK,),
            "gamma2": (_RANK,),
        }
        shapes |= {
            "wuk": (_HEADS, _WIDTH, _RANK),
            "q_out0": (_TOKENS, _HEADS, _RANK),
            "q_out1": (_TOKENS, _HEADS, _ROPE),
        }
        shapes |= {"inner_out": (_TOKENS, _QUERY_RANK)} if of_vllm else dict.fromkeys(("gamma0", "beta0"), (_HIDDEN,))
        arguments |= {name: make.contiguous(*shape) for name, shape in shapes.items()}
        arguments |= zip(("cos", "sin"), tables(make, _TOKENS, _ROPE), strict=True)
        slots, latents, ropes = _caches(make)
        arguments |= {"slotmapping": slots.int(), "kv_cache": latents, "kv_cache_rope": ropes}
        arguments |= {"kv_cache_out0": latents, "kv_cache_out1": ropes, "ctkv_scale": None, "q_nope_scale": None}
        yield Sample(**arguments | ({"enable_inner_out": True} if of_vllm else {}))


def _writing(rule: Any, slots: str, *caches: str) -> dict[str, Any]:
    writes = SlotWrites(
        slots=slots, caches=caches, applies=lambda arguments: arguments.get("cache_mode") in mla_prolog.CACHE_LAYOUTS
    )
    return {"flags": OpFlag.UNWRITTEN_GAPS, "paging": writes, "slicing": partial(rule, writes=writes)}


_PROLOG = _writing(prolog_slicing.prolog, "cache_index", "kv_cache", "kr_cache")
_PROLOG["error"] = _ROUNDED_ON_THE_WAY
define(
    "npu::npu_mla_prolog_v2",
    **_PROLOG,
    reference=Reference(mla_prolog.mla_prolog_v2, writes={"kv_cache", "kr_cache"}),
    sample_inputs=partial(_prolog_samples, version=2),
    confirmed="op-plugin's `test_mla_prolog_v2.py`",
)
define(
    "npu::npu_mla_prolog_v3",
    **_PROLOG,
    reference=Reference(mla_prolog.mla_prolog_v3, writes={"kv_cache", "kr_cache"}),
    sample_inputs=partial(_prolog_samples, version=3),
    confirmed="op-plugin's `test_mla_prolog_v3.py`",
)

# Callers pass each cache twice, as an input and as an output.
_CACHES = ("kv_cache_out0", "kv_cache_out1", "kv_cache", "kv_cache_rope")
_LAST_ARGUMENTS = "Tensor(a!) q_out0, Tensor(b!) kv_cache_out0, Tensor(c!) q_out1, Tensor(d!) kv_cache_out1"
define(
    "npu::mla_preprocess",
    schema="(Tensor hiddenState, Tensor gamma0, Tensor beta0, Tensor wdqkv, Tensor descale0, Tensor gamma1, "
    "Tensor beta1, Tensor wuq, Tensor descale1, Tensor gamma2, Tensor cos, Tensor sin, Tensor wuk, Tensor kv_cache, "
    "Tensor kv_cache_rope, Tensor slotmapping, Tensor quant_scale0, Tensor quant_offset0, Tensor bias0, "
    "Tensor quant_scale1, Tensor quant_offset1, Tensor bias1, *, Tensor? ctkv_scale=None, Tensor? q_nope_scale=None, "
    f"str? cache_mode=None, str? quant_mode=None, {_LAST_ARGUMENTS}) "
    "-> (Tensor(a!), Tensor(b!), Tensor(c!), Tensor(d!))",
    **_writing(prolog_slicing.preprocess, "slotmapping", *_CACHES),
    reference=Reference(mla_prolog.mla_preprocess, writes={*_CACHES, "q_out0", "q_out1", "inner_out"}),
    sample_inputs=partial(_preprocess_samples, of_vllm=False),
    confirmed="sgl-kernel-npu's `test_mla_preprocess.py`",
)
define(
    "_C_ascend::mla_preprocess",
    like="npu::mla_preprocess",
    schema="(Tensor hiddenState, Tensor wdqkv, Tensor? descale0, Tensor gamma1, Tensor? beta1, Tensor wuq, "
    "Tensor? descale1, Tensor gamma2, Tensor? cos, Tensor? sin, Tensor wuk, Tensor kv_cache, Tensor kv_cache_rope, "
    "Tensor slotmapping, Tensor? quant_scale0, Tensor? quant_offset0, Tensor? bias0, Tensor? quant_scale1, "
    "Tensor? quant_offset1, Tensor? bias1, Tensor? ctkv_scale, Tensor? q_nope_scale, str? cache_mode, "
    f"str? quant_mode, bool? enable_inner_out, {_LAST_ARGUMENTS}, Tensor(e!) inner_out) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    sample_inputs=partial(_preprocess_samples, of_vllm=True),
)
