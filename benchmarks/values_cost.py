"""Measures what recording values adds to the checked steps of a Llama with many small layers. Needs transformers.

python benchmarks/values_cost.py
"""

import argparse
import time
from collections import Counter
from functools import cache

import torch
import transformers as hf
from harness import body_of, captured
from torch.profiler import ProfilerActivity, profile

from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.operators.registry import lookup
from msprobe_lite.records.module_values import StepValues, encode_values

STEPS = {0: "first", 5: "unchecked", 10: "later checked"}


@cache
def is_kernel(name):
    """Return False for a view, an allocation, or a composite, whose inner calls are counted instead."""
    if not name.startswith("aten::"):
        return False
    packet = getattr(torch.ops.aten, name.removeprefix("aten::"))
    overloads = [getattr(packet, each) for each in packet.overloads()]
    op = next((op for op in overloads if torch._C._dispatch_has_kernel(op.name())), overloads[0])
    return lookup(op).computes and not op._can_decompose()


def kernels_in(event):
    """Count the kernels under a profiler event, by name."""
    is_handed_to_mode = any(child.name == "PythonDispatchMode" for child in event.cpu_children)
    if is_kernel(event.name) and not is_handed_to_mode:
        return Counter([event.name])
    return sum(map(kernels_in, event.cpu_children), Counter())


def costs(layers, records, count_kernels):
    """Return each step's kernels or seconds, the bytes of the first step's calls, and those of each step's values."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 500, "hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": layers}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2, use_cache=False))
    optimizer, bodies, spent = torch.optim.AdamW(model.parameters(), 1e-4, foreach=True), [], {}

    def step():
        tokens = torch.randint(500, (2, 24))
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def add_body(values, numbers):
        if isinstance(values, StepValues):
            bodies.append(encode_values(values, numbers, 1))

    # No call is captured twice, since how many would be depends on the clock.
    with captured([model], CaptureOptions(overhead=1e-9, repeat_share=0), add_body if records else None) as calls:
        for number in range(max(STEPS) + 1):
            if count_kernels and number in STEPS:
                with profile(activities=[ProfilerActivity.CPU]) as profiler:
                    step()
                spent[number] = sum((kernels_in(each) for each in profiler.events() if not each.cpu_parent), Counter())
            else:
                began = time.process_time()
                step()
                spent[number] = time.process_time() - began
    return spent, sum(len(body_of(call)) for call in calls if not call.origin.step), [*map(len, bodies)]


def main():
    """Print the costs with and without values."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=22)
    layers = parser.parse_args().layers
    (without, _, _), (with_values, of_calls, of_values) = (
        costs(layers, records, count_kernels=True) for records in (False, True)
    )
    timed = [[costs(layers, records, count_kernels=False)[0] for records in (False, True)] for _ in range(3)]
    for number, name in STEPS.items():
        before, after = without[number].total(), with_values[number].total()
        seconds = [min(each[side][number] for each in timed) for side in (0, 1)]
        print(f"{name} step: {before:,} kernels without values, {after:,} with ({after / before - 1:+.1%})")
        print(f"  added: {dict((with_values[number] - without[number]).most_common(4))}")
        print("  processor time, the least of 3: {:.2f} s without, {:.2f} s with".format(*seconds))
    print(f"bytes of the first step's calls: {of_calls:,}; of each step's values: {of_values}")


if __name__ == "__main__":
    main()
