"""Prints the size of the slices for each large signature of a training step, on fake tensors. Needs transformers.

python benchmarks/slice_sizes.py
"""

import argparse

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from msprobe_lite.capture.snapshot.host_copy import stored_bytes
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import bind_arguments
from msprobe_lite.operators.slicing.arguments import BoundArguments, schema_info
from msprobe_lite.operators.slicing.slicer import position_count, slicers_for

MB = 1 << 20
LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 1, "num_key_value_heads": 4}
# One layer has every signature.
MODELS = {
    "GPT-2 124M": (transformers.GPT2Config(n_layer=1, attn_pdrop=0), (8, 1024)),
    "Llama 1.1B": (transformers.LlamaConfig(**LLAMA), (4, 2048)),
}


class Sizing(TorchDispatchMode):
    """Records the whole size and the sliced sizes of each new signature."""

    def __init__(self, budget):
        super().__init__()
        self.budget, self.sizes, self.others = budget, {}, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        arguments = bind_arguments(op, args, kwargs or {})
        signature = f"{op} {tree_map_only(torch.Tensor, lambda each: (each.dtype, *each.shape), arguments)}"
        late = lookup(op).late_slicing
        if lookup(op).attention or (late and late.applies(BoundArguments(schema_info(op), arguments))):
            self.others.add(str(op))
        elif lookup(op).computes and signature not in self.sizes:
            whole = sum(stored_bytes(each) for each in tree_leaves((arguments, result)) if torch.is_tensor(each))
            self.sizes[signature] = (whole, [whole] if whole <= self.budget else self.slice_sizes(op, arguments))
        return result

    def slice_sizes(self, op, arguments):
        """Return the size of each slice, at the list position where they are largest."""
        rule, sizes = lookup(op).slicing, []
        for position in range(position_count(rule, op, arguments)):
            slicers = slicers_for(rule, op, arguments, position)
            sizes.append([slicer.nbytes(slicer.counts_near(self.budget // len(slicers), 2 * MB)) for slicer in slicers])
        return max(sizes)


def step(config, shape, sizing):
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = transformers.AutoModelForCausalLM.from_config(config).train()
        optimizer, tokens = torch.optim.AdamW(model.parameters(), foreach=True), torch.zeros(shape, dtype=torch.int64)
        with sizing:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=0.125, help="MiB for the slices of a call")
    budget = int(parser.parse_args().budget * MB)
    for name, (config, shape) in MODELS.items():
        step(config, shape, sizing := Sizing(budget))
        whole, sent = (sum(each) / MB for each in zip(*((w, sum(p)) for w, p in sizing.sizes.values()), strict=True))
        print(f"{name}: {len(sizing.sizes)} signatures, {whole:,.0f} MiB whole, {sent:,.0f} MiB in slices")
        print(f"  sliced in ways of their own, and not counted: {', '.join(sorted(sizing.others))}")
        for signature, (whole, slices) in sizing.sizes.items():
            if not slices or max(slices) > budget:
                words = " and ".join(f"{size / MB:.2f}" for size in slices) or "not sliced"
                print(f"  {words} of {whole / MB:.0f} MiB: {signature.replace('torch.', '')[:170]}")


if __name__ == "__main__":
    main()
