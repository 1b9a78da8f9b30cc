"""Shows, with torch alone, the faults that we find in its own kernels."""

import torch
from torch.nn import functional

torch.manual_seed(0)
print("torch", torch.__version__)

ones = torch.ones(1 << 16, device="cuda", dtype=torch.bfloat16)
first, second = (functional.dropout(ones, 0.5).view(-1, 8) != 0 for _ in range(2))
print(
    f"dropout: {(first[:, 4:] == second[:, :4]).float().mean():.0%} of the next mask's groups of four repeat this one's"
)

for dtype in (torch.bfloat16, torch.float16):
    for shape in ((16, 16), (8, 8, 8)):
        image = torch.randn(1, 2, *shape, device="cuda").to(dtype)
        grid = torch.rand(1, *shape, len(shape), device="cuda").mul(2).sub(1).to(dtype)
        grads = []
        for precision in (dtype, torch.float64):
            leaf = grid.to(precision).detach().requires_grad_()
            functional.grid_sample(image.to(precision), leaf, align_corners=False).sum().backward()
            grads.append(leaf.grad.double())
        worst = (grads[0] - grads[1]).abs().max() / grads[1].square().mean().sqrt()
        print(
            f"grid_sample {len(shape)}d backward, {dtype}: off by {worst / torch.finfo(dtype).eps:.0f} eps of the rms"
        )

    got, expected = (
        torch.logspace(4.3, 1, 9, base=1.1 if dtype == torch.half else 10, device="cuda", dtype=d)
        for d in (dtype, torch.float64)
    )
    print(f"logspace, {dtype}: off by {((got - expected) / expected).abs().max() / torch.finfo(dtype).eps:.1f} eps")

x = torch.full((1,), 9.0, device="cuda", dtype=torch.float64)
print(f"hardsigmoid(9) in fp64: {functional.hardsigmoid(x).item()!r}; hardswish(9): {functional.hardswish(x).item()!r}")

for layout in (torch.contiguous_format, torch.channels_last):
    image, incoming = torch.randn(2, 2, 8, 10, 10)
    grads = []
    for device in ("cuda", "cpu"):
        leaf = image.to(device, memory_format=layout).detach().requires_grad_()
        functional.avg_pool2d(leaf, 3, 1, padding=1).backward(incoming.to(device, memory_format=layout))
        grads.append(leaf.grad.cpu())
    wrong = ~torch.isclose(*grads, atol=1e-5)
    print(f"avg_pool2d backward with padding, {layout}: {wrong.float().mean():.0%} of the elements are not the CPU's")

signal, weight = torch.randn(3, 128, 37), torch.randn(128, 8, 128)
got, expected = (
    functional.conv1d(signal.to(d), weight.to(d), padding=64, groups=16) for d in (torch.bfloat16, torch.float64)
)
print(f"grouped conv1d in bf16 on this CPU: off by {(got - expected).norm() / expected.norm():.1%}")
