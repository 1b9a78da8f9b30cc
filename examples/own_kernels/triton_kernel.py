"""A bug in a Triton kernel's source or arguments needs a reference to be found, here through `watch`. Needs a GPU.

With --faulty, its backward divides by the padded width.
"""

import sys

import torch
import triton
import triton.language as tl

import msprobe

FAULTY = "--faulty" in sys.argv
EPS = 1e-6


@triton.jit
def forward_kernel(xs, ys, width, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * width + columns, columns < width
    x = tl.load(xs + places, inside, 0.0).to(tl.float32)
    tl.store(ys + places, x * tl.rsqrt(tl.sum(x * x) / width + eps), inside)


@triton.jit
def backward_kernel(xs, dys, dxs, width, divisor, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * width + columns, columns < width
    x, dy = tl.load(xs + places, inside, 0.0).to(tl.float32), tl.load(dys + places, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / width + eps)
    tl.store(dxs + places, scale * (dy - x * scale * scale * tl.sum(dy * x) / divisor), inside)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        y = torch.empty_like(x)
        forward_kernel[(len(x),)](x, y, x.shape[1], EPS, triton.next_power_of_2(x.shape[1]))
        return y

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        dx, block = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
        backward_kernel[(len(x),)](x, dy.contiguous(), dx, x.shape[1], block if FAULTY else x.shape[1], EPS, block)
        return dx


def plain_rms_norm(x):
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + EPS).rsqrt()).to(x.dtype)


rms_norm = msprobe.watch(RMSNorm.apply, reference=plain_rms_norm)

layer = torch.nn.Linear(64, 96, device="cuda", dtype=torch.bfloat16)
with msprobe.attach(layer) as session:
    hidden = rms_norm(layer(torch.randn(128, 64, device="cuda", dtype=torch.bfloat16)))
    (hidden - 0.5).abs().mean().backward()
raise SystemExit(session.summary.exit_status)
