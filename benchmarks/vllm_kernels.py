"""Runs vLLM's real CPU kernels on the samples of their references, and checks each call.

    .environments/vllm/bin/python benchmarks/vllm_kernels.py

`vllm_serving.py` makes that environment. The exit status is 1 if a call is wrong or has no verdict.
A warning is expected without AVX-512, where vLLM's kernels round to bf16 toward zero.
"""

import sys
from collections import Counter

import torch
from harness import capturing
from vllm import _custom_ops as custom_ops

from msprobe_lite.compare.checking import check
from msprobe_lite.operators.registry import defined_specs
from msprobe_lite.operators.samples import SampleMaker
from msprobe_lite.operators.schema import bind_arguments
from msprobe_lite.stacks.vllm_weights import follow_packed_weights


def prepared(name, op, sample):
    """Return a function that makes the call, with the plan or the handle that only vLLM can make."""
    if name == "onednn_mm":
        _, a, bias, _, weight = sample.args
        handle = custom_ops.create_onednn_mm(weight)
        return lambda: custom_ops.onednn_mm(handle, a, bias)
    args = bind_arguments(op, sample.args, sample.kwargs)
    if name == "cpu_attention_with_kv_cache":
        (_, heads, width), dtype, lengths = args["query"].shape, args["query"].dtype, args["seq_lens"]
        batch = (len(lengths), heads, args["key_cache"].shape[1], width, lengths, dtype, args["query_start_loc"])
        settings = (args["causal"], args["sliding_window_size"], "vec", True)
        args["scheduler_metadata"] = custom_ops.cpu_attn_get_scheduler_metadata(*batch, *settings)
    return lambda: op(**args)


def outcomes_of(name, spec):
    op = getattr(torch.ops._C, name).default
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for sample in (each for seed in range(5) for each in spec.sample_inputs(SampleMaker(seed, dtype))):
            try:
                run = prepared(name, op, sample)
                with capturing(sample_all=True) as calls, torch.inference_mode():
                    run()
            except RuntimeError:  # this processor lacks the instruction set, or oneDNN the dtype
                yield "refused"
                continue
            (result,) = (check(call) for call in calls if call.op == str(op))
            if result.status.name not in ("PASS", "WARNING"):
                print(f"{name}, {dtype}: {result.message}")
            yield result.status.name.lower()


follow_packed_weights(custom_ops)
total = Counter()
for full_name, each_spec in defined_specs().items():
    if full_name.startswith("_C::") and each_spec.reference:
        counts = Counter(outcomes_of(full_name.removeprefix("_C::"), each_spec))
        print(f"{full_name:40} {dict(counts)}")
        total += counts
print(dict(total))
sys.exit(bool(total.keys() - {"pass", "warning", "refused"}))
