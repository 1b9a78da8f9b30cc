"""Decodes by replaying a captured graph with a static cache: healthy, with three faults, and timed. Needs transformers.

python benchmarks/replays.py --device cuda
python benchmarks/replays.py --device npu --small --tokens 300     # on the simulated NPU

It exits 1 unless the healthy run is clean and keeps its tokens, and each fault is named.
"""

import argparse
import contextlib
import io
import statistics
import sys
import time
import warnings

import torch
import transformers as hf
from always_on import describe_graph_checks, graph_checks, without_hooks
from real_models import MODELS
from servers import serving

import msprobe_lite as msprobe
from msprobe_lite.testing import simulate_npu

CACHE_TOKENS, BLOCK = 512, 100


class Decoder:
    def __init__(self, options):
        torch.manual_seed(0)
        self.device, backend = options.device, getattr(torch, options.device)
        with torch.device("cuda" if self.device == "cuda" else "cpu"):
            model = MODELS["llama"](options.small)[0]
        self.model = model.to(self.device, torch.bfloat16).eval().requires_grad_(False)
        self.cache = hf.StaticCache(self.model.config, max_cache_len=CACHE_TOKENS)
        self.token, self.position = (torch.ones(1, 1, dtype=torch.int64, device=self.device) for _ in range(2))
        self.columns = torch.arange(CACHE_TOKENS, device=self.device)
        with backend.stream(backend.Stream()):
            self.forward()
        backend.synchronize()
        self.graph = (backend.CUDAGraph if self.device == "cuda" else backend.NPUGraph)()
        with backend.graph(self.graph):
            self.logits = self.forward()
        self.replay = self.graph.replay
        self.restart()

    def forward(self):
        static_token, mask = self.token, (self.columns <= self.position)[None, None]
        inputs = {"position_ids": self.position, "attention_mask": mask, "past_key_values": self.cache}
        return self.model(static_token, **inputs, use_cache=True).logits

    def restart(self):
        self.cache.reset()
        self.position.zero_()

    def decode(self, count):
        tokens = []
        for _ in range(count):
            self.replay()
            self.token.copy_(self.logits.argmax(-1))
            self.position += 1
            tokens.append(self.token.item())
        return tokens


def replace_weight(decoder):
    layer = decoder.model.model.layers[1].mlp.up_proj
    layer.weight = torch.nn.Parameter(layer.weight * 0.5, requires_grad=False)


def rebind_input(decoder):
    decoder.token = decoder.logits.argmax(-1)
    # Zeros take the freed memory. As a token, what else lands there would stop a GPU and so end the other trials.
    decoder.fillers = [torch.zeros_like(decoder.token) for _ in range(4096)]


@contextlib.contextmanager
def wrong_silu(device):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library = torch.library.Library("aten", "IMPL")
        library.impl("silu", lambda x: x * (x * 1.2).sigmoid(), "CUDA" if device == "cuda" else "PrivateUse1")
    yield
    library._destroy()


def outcome(server, options, change=None):
    """Return the tokens, and the summary of a run that applies `change` after 10 of them."""
    with contextlib.redirect_stderr(io.StringIO()), msprobe.attach(**server) as session:
        decoder = Decoder(options)
        tokens = decoder.decode(10)
        if change is not None:
            change(decoder)
        tokens += decoder.decode(40)
    return tokens, session.summary


def print_time(server, options):
    """Print how much longer a token takes once the allowance is spent, from blocks that alternate in one process."""
    seconds = {True: [], False: []}
    with contextlib.redirect_stderr(io.StringIO()), msprobe.attach(**server) as session:
        decoder, controller = Decoder(options), session._attachment.controller
        decoder.decode(10)
        controller._rotation.allowance, earlier = 0.0, graph_checks(controller)
        for is_checked in [True, False] * (options.tokens // BLOCK):
            decoder.restart()
            replay = decoder.graph.replay
            decoder.replay = replay if is_checked else lambda replay=replay: replay.__wrapped__(decoder.graph)
            with contextlib.nullcontext() if is_checked else without_hooks(controller):
                began = time.perf_counter()
                decoder.decode(BLOCK)
                seconds[is_checked].append((time.perf_counter() - began) / BLOCK)
    checked, plain = seconds[True], seconds[False]
    print(
        f"{options.tokens:,} tokens of {statistics.mean(plain) * 1e3:.2f} ms: "
        f"mean {statistics.mean(checked) / statistics.mean(plain):.4f}x, "
        f"median of the blocks {statistics.median(checked) / statistics.median(plain):.4f}x\n"
        f"  {describe_graph_checks(controller, earlier)}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "npu"])
    parser.add_argument("--tokens", type=int, default=20_000, help="how many to time")
    parser.add_argument("--small", action="store_true", help="shrink the model")
    options = parser.parse_args()
    if options.device == "npu" and not hasattr(torch, "npu"):
        simulate_npu()
    with serving("cpu") as server:
        tokens, summary = outcome(server, options)
        is_same = tokens == Decoder(options).decode(50)
        print(f"healthy: {summary.outcome}, {summary.checked:,} calls checked; the same tokens: {is_same}")
        print("".join(f"  {each.operator}: {each.message}\n" for each in summary.findings), end="")
        summaries = {"up_proj.weight": outcome(server, options, replace_weight)[1]}
        summaries["static_token"] = outcome(server, options, rebind_input)[1]
        if options.tokens:
            print_time(server, options)
        with wrong_silu(options.device):
            summaries["Aten.silu"] = outcome(server, options)[1]
    is_good = summary.ok and is_same
    for name, each in summaries.items():
        errors = [f"{finding.operator}: {finding.message}" for finding in each.findings if finding.status == "error"]
        is_good &= len(errors) == 1 and name in errors[0]
        print(f"{name}: {errors}")
    sys.exit(not is_good)


if __name__ == "__main__":
    main()
