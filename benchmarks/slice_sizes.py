"""The size of the pieces for each large signature of a training step, on fake tensors. Needs transformers.

python benchmarks/slice_sizes.py
"""

import argparse

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from msprobe_lite.capture.snapshots import stored_bytes
from msprobe_lite.operators.schemas import why_nothing_to_check
from msprobe_lite.operators.slicing import cuts, positions

MB = 1 << 20
LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 1, "num_key_value_heads": 4}
# One layer has every signature.
MODELS = {
    "GPT-2 124M": (transformers.GPT2Config(n_layer=1, attn_pdrop=0), (8, 1024)),
    "Llama 1.1B": (transformers.LlamaConfig(**LLAMA), (4, 2048)),
}


class Sizing(TorchDispatchMode):
    def __init__(self, budget):
        super().__init__()
        self.budget, self.sizes = budget, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        arguments = {each.name: value for each, value in zip(op._schema.arguments, args, strict=False)} | (kwargs or {})
        signature = f"{op} {tree_map_only(torch.Tensor, lambda each: (each.dtype, *each.shape), arguments)}"
        if not why_nothing_to_check(op) and signature not in self.sizes:
            whole = sum(stored_bytes(each) for each in tree_leaves((arguments, result)) if torch.is_tensor(each))
            self.sizes[signature] = (whole, [whole] if whole <= self.budget else self.pieces(op, arguments))
        return result

    def pieces(self, op, arguments):
        """At the position of a list where they come out largest."""
        sizes = []
        for position in range(positions(op, arguments)):
            found = cuts(op, arguments, position)
            sizes.append([cut.nbytes(cut.counts_within(self.budget)) for cut in found])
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
    parser.add_argument("--budget", type=float, default=4, help="MiB for a piece")
    budget = int(parser.parse_args().budget * MB)
    for name, (config, shape) in MODELS.items():
        step(config, shape, sizing := Sizing(budget))
        whole, sent = (sum(each) / MB for each in zip(*((w, sum(p)) for w, p in sizing.sizes.values()), strict=True))
        print(f"{name}: {len(sizing.sizes)} signatures, {whole:,.0f} MiB whole, {sent:,.0f} MiB in pieces")
        for signature, (whole, pieces) in sizing.sizes.items():
            if not pieces or max(pieces) > budget:
                words = " and ".join(f"{piece / MB:.1f}" for piece in pieces) or "no cut"
                print(f"  {words} of {whole / MB:.0f} MiB: {signature.replace('torch.', '')[:170]}")


if __name__ == "__main__":
    main()
