"""Shows, with torch and FlagGems alone, the faults that sweeps find in FlagGems 5.0.2 on a Hopper GPU."""

import math

import flag_gems
import torch
from torch.nn import functional


def on_gpu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).cuda()


def gradient(function, x):
    leaf = x.detach().requires_grad_()
    output = function(leaf)
    return torch.autograd.grad(output, leaf, torch.arange(1, output.numel() + 1).to(output).view_as(output))[0]


square, nan = on_gpu([[1, 2], [3, 4]]), on_gpu([math.nan])
doubles = on_gpu([1, 2], torch.float64)
CALLS = {
    "mul of a transposed operand": lambda: square * square.T,
    "mul that broadcasts its first operand": lambda: square[:1] * square,
    "mul that broadcasts its second operand": lambda: square * square[:1],
    "mul of bf16 and fp32": lambda: on_gpu([1], torch.bfloat16) * on_gpu([1.001]),
    "cross-entropy's gradient": lambda: gradient(
        lambda x: functional.cross_entropy(x, on_gpu([[0.25, 0.75]] * 2), reduction="none"), square
    ),
    "amax of a strided view": lambda: square[:, 0].amax(),
    "amax of an expanded view": lambda: square[:1].expand(2, 2).amax(),
    "amax of NaN": lambda: on_gpu([1, math.nan]).amax(),
    "maximum of NaN": lambda: torch.maximum(nan, on_gpu([1])),
    "relu of NaN": lambda: nan.relu(),
    "elu's gradient at NaN": lambda: gradient(functional.elu, nan),
    "expm1 near 0": lambda: on_gpu([1e-8]).expm1(),
    "softplus far below 0": lambda: functional.softplus(on_gpu([-20])),
    "remainder of inf": lambda: on_gpu([math.inf]).remainder(on_gpu([math.inf])),
    "remainder by a subnormal": lambda: on_gpu([1]).remainder(on_gpu([1e-45])),
    "floor division by a subnormal": lambda: torch.div(on_gpu([1]), on_gpu([1e-45]), rounding_mode="floor"),
    "log_softmax in fp64": lambda: doubles.log_softmax(0),
    "log_softmax's gradient in fp64": lambda: gradient(lambda x: x.log_softmax(0), doubles),
    "softmax's gradient in fp64": lambda: gradient(lambda x: x.softmax(0), doubles),
}

print(f"torch {torch.__version__}, FlagGems {flag_gems.__version__}, {torch.cuda.get_device_name()}")
for name, call in CALLS.items():
    stock = call().cpu()
    with flag_gems.use_gems():
        own = call().cpu()
    print(f"{name}: {own.tolist()} in {own.dtype}; stock torch gives {stock.tolist()} in {stock.dtype}")
