"""Small ports with one mistake each, which no kernel's check can find.

python ports.py CASE [--fixed | --original]
"""

import ctypes
import os
import sys
import tempfile
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

FIXED, ORIGINAL = "--fixed" in sys.argv, "--original" in sys.argv
IS_RIGHT = FIXED or ORIGINAL
DEVICE = os.environ.get("PORTS_DEVICE", "cpu")


class Suspect(nn.Module):
    """The module that every diagnosis must name. Its code is `function(self, x)`."""

    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(1 + torch.randn(16) / 4)

    def forward(self, x):
        return self.function(self, x)


def model_with(function):
    torch.manual_seed(0)
    layers = {"first": nn.Linear(16, 16), "suspect": Suspect(function), "act": nn.Tanh(), "last": nn.Linear(16, 16)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model.to(DEVICE)


def train(model, dtype=torch.float32, before_step=lambda step: None, before_update=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(12):
        before_step(step)
        x = torch.randn(24, 16).to(DEVICE, dtype)
        loss = (model(x).float() - x.float().flip(1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        before_update()
        optimizer.step()
    print(f"loss {loss.item():.6f}")


def unwritten_padding():
    def padded_mean(module, x):
        padded = (x.new_zeros if IS_RIGHT else x.new_empty)(32, 16)
        padded[:24] = x
        return x * module.weight - (padded * (torch.arange(32, device=DEVICE) < 24)[:, None]).sum(0) / 24

    train(model_with(padded_mean))


def unwritten_counts():
    def counted(module, x):
        counts = (torch.zeros if IS_RIGHT else torch.empty)(1 << 20, dtype=torch.int64, device=DEVICE)
        counts[:8] = 3
        return x * module.weight / (1 + counts[:16].clamp(0, 3))

    train(model_with(counted))


def ignored_strides():
    @torch.library.custom_op("ports::scale_rows", mutates_args=())
    def scale_rows(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        rows = x.detach().cpu().numpy()
        rows = rows if IS_RIGHT else rows.ravel("K").reshape(rows.shape)
        return torch.from_numpy(np.ascontiguousarray(rows * weight.detach().cpu().numpy())).to(x.device)

    model = model_with(lambda module, x: scale_rows(x.T.contiguous().T, module.weight))
    with torch.no_grad():
        print(sum(model(torch.randn(24, 16).to(DEVICE)).sum().item() for _ in range(6)))


def write_past_the_end():
    def clear_tail(module, x):
        scratch = torch.ones(64)[:20]
        ctypes.memset(scratch[16:].data_ptr(), 0, 4 * (4 if IS_RIGHT else 8))
        return x * module.weight * scratch.sum().item() / 16

    train(model_with(clear_tail))


def wrong_backward():
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            scale = x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()
            ctx.save_for_backward(x * scale, scale, weight)
            return x * scale * weight

        @staticmethod
        def backward(ctx, grad):
            normed, scale, weight = ctx.saved_tensors
            weighted = grad * weight
            projection = normed * (weighted * normed).mean(-1, keepdim=True)
            return (weighted - projection * IS_RIGHT) * scale, (grad * normed).sum(0)

    train(model_with(lambda module, x: Norm.apply(x, module.weight)))


def constant_kept_by_the_compiler():
    def stale_backend(graph, _inputs):
        return graph

    gain = np.ones(1)

    @torch._dynamo.assume_constant_result
    def read_gain():
        return float(gain[0])

    model = model_with(lambda module, x: x * module.weight * (module.gain if IS_RIGHT else read_gain()))
    model.suspect.compile(backend=stale_backend)

    def before_step(step):
        gain[0] = model.suspect.gain = 1.0 + (step >= 4)

    train(model, before_step=before_step)


def variance_in_bf16():
    def norm(module, x):
        shifted = x.float() + 40 if IS_RIGHT else x + 40
        variance = (shifted.square().mean(-1, keepdim=True) - shifted.mean(-1, keepdim=True).square()).abs()
        return (x * (variance + 0.1).rsqrt()).to(x.dtype) * module.weight

    train(model_with(norm).bfloat16(), torch.bfloat16)


def late_nan():
    model = model_with(lambda module, x: x * module.weight * (module.floor + x.abs() * 1e-3).sqrt())
    train(model, before_step=lambda step: setattr(model.suspect, "floor", 1.0 if IS_RIGHT or step != 7 else -1.0))


def wrong_argument():
    train(model_with(lambda module, x: nn.functional.leaky_relu(x * module.weight, *[0.2] * IS_RIGHT)))


def _reduce_without_waiting(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)

    def centred(module, x):
        time.sleep(0.1 * rank)
        work = dist.all_reduce(mean := x.detach().mean(0) + rank, async_op=True)
        if IS_RIGHT:
            work.wait()
        result = x * module.weight - mean / 2
        work.wait()
        return result

    model = model_with(centred)
    with torch.no_grad():
        print(sum(model(torch.randn(24, 16)).sum().item() for _ in range(6)))
    dist.destroy_process_group()


def collective_not_awaited():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_reduce_without_waiting, (folder,), nprocs=2)


def number_frozen_in_a_graph():
    device = DEVICE if DEVICE != "cpu" else "npu"
    if device == "npu":
        from msprobe_lite.testing import simulate_npu

        simulate_npu()
    backend = getattr(torch, device)
    model = model_with(lambda module, x: x * module.weight * module.gain).to(device).eval().requires_grad_(False)
    model.suspect.gain, x = torch.ones((), device=device) if IS_RIGHT else 1.0, torch.zeros(24, 16, device=device)
    with backend.stream(backend.Stream()):
        model(x)
    backend.synchronize()
    with backend.graph(graph := (backend.NPUGraph if device == "npu" else backend.CUDAGraph)()):
        output = model(x)
    for _ in range(6):
        x.copy_(torch.randn(24, 16))
        graph.replay()
        print(output.square().sum().item())
        model.suspect.gain *= 0.5


if __name__ == "__main__":
    globals()[sys.argv[1]]()
