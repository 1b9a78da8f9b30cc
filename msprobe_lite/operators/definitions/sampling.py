"""Defines the operators that prepare logits for sampling."""

import torch

from msprobe_lite.bench_functions import sampling
from msprobe_lite.operators.define import define
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.slicing.rules import sampling as sampling_slicing
from msprobe_lite.operators.spec import Amplifier, OpKind


def _top_k_top_p_samples(make: SampleMaker) -> Samples:
    logits = (8 * make.contiguous(5, 96)).round() / 4  # with many ties
    p, k = make.probabilities(5), make.integers(40, (5,), torch.int32, start=1)
    yield Sample(logits, p, k)
    yield Sample(logits, p=p)
    yield Sample(logits, k=k)


define(
    "npu::npu_top_k_top_p",
    confirmed="op-plugin's `test_npu_top_k_top_p.py`",
    kind=OpKind.EXACT,
    reference=Reference(sampling.top_k_top_p),
    slicing=sampling_slicing.by_request,
    amplifies=Amplifier.CHOICE,
    sample_inputs=_top_k_top_p_samples,
)
