"""Defines the operators that choose the experts of each token."""

from msprobe_lite.bench_functions import softmax
from msprobe_lite.bench_functions.moe import gating
from msprobe_lite.operators.define import define
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.rules.moe import routing
from msprobe_lite.operators.spec import Amplifier


def _scores_unless_needed(arguments: Arguments) -> tuple[int, ...]:
    return () if arguments.get("out_flag") else (2,)


def _gating_samples(make: SampleMaker) -> Samples:
    for norm_type, groups, biased in ((0, 1, False), (1, 4, False), (0, 4, True), (1, 4, True)):
        x, bias = (3 * make.tensor(64, 32)).round() / 2, make.tensor(32) / 8  # with many ties
        grouping = {"k_group": min(groups, 2), "group_count": groups, "group_select_mode": norm_type}
        yield Sample(x, 4, bias=bias if biased else None, **grouping, norm_type=norm_type, routed_scaling_factor=2.5)


def _renorm_samples(make: SampleMaker) -> Samples:
    for sample in _gating_samples(make):
        settings = {name.replace("bias", "bias_opt"): value for name, value in sample.kwargs.items()}
        yield Sample(*sample.args, **settings, renorm=1, out_flag=make.flag(), eps=1e-20)


def _gating_softmax_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(5, 16), None, 3)
    yield Sample(make.tensor(3, 5, 16).round(), make.mask(3, 5), 4)  # with many ties


define(
    "npu::npu_moe_gating_top_k",
    reference=Reference(gating.gating_top_k),
    slicing=routing.gating,
    unspecified=_scores_unless_needed,
    amplifies=Amplifier.CHOICE,
    sample_inputs=_gating_samples,
)
define(
    "_C_ascend::moe_gating_top_k",
    confirmed="vllm-ascend's `test_npu_moe_gating_top_k.py`",
    schema=(
        "(Tensor x, int k, int k_group, int group_count, int group_select_mode, int renorm, int norm_type, "
        "bool out_flag, float routed_scaling_factor, float eps, Tensor? bias_opt=None) "
        "-> (Tensor y, Tensor expert_idx, Tensor out)"
    ),
    reference=Reference(gating.gating_top_k_with_renorm),
    slicing=routing.gating,
    unspecified=_scores_unless_needed,
    amplifies=Amplifier.CHOICE,
    sample_inputs=_renorm_samples,
)
define(
    "npu::npu_moe_gating_top_k_softmax",
    reference=Reference(softmax.gating_top_k_softmax, variants=softmax.gating_variants),
    amplifies=Amplifier.CHOICE | Amplifier.SOFTMAX,
    sample_inputs=_gating_softmax_samples,
)
define("npu::npu_moe_gating_top_k_softmax_v2", amplifies=Amplifier.SOFTMAX)
