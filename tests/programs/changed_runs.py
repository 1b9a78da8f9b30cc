"""Models with many small modules, each of which one change of `diagnose` must blame or must leave alone.

python changed_runs.py KIND
"""

import ctypes
import sys

import torch
from torch import nn


class Leaf(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Branches(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.first = nn.Linear(8, 8)
        for name, function in functions.items():
            self.add_module(name, Leaf(function))

    def forward(self, x):
        x = self.first(x)
        return [branch(x.clone()) for branch in [*self.children()][1:]]


def custom(forward, backward):
    """Return a function whose backward is given the gradient and the input."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.detach().clone())
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Custom.apply


def autograds(function):
    def backward(grad, x):
        with torch.enable_grad():
            return torch.autograd.grad(function(x.requires_grad_()), x, grad)[0]

    return custom(function, backward)


def backward_cases():
    shared, masks = {}, []

    def remember(x):
        shared["x"] = x.detach().clone()
        return x.square()

    def drop(x):
        masks.append(torch.rand(x.shape) > 0.5)
        return x.sin() * masks[-1]

    stale = custom(remember, lambda grad, _x: 2 * grad * shared["x"].to(grad.dtype))
    return {
        "wrong_sign": custom(torch.cos, lambda grad, x: grad * x.sin()),
        "wrong_by_two_percent": custom(torch.sin, lambda grad, x: 1.02 * grad * x.cos()),
        "wrong_mean": custom(lambda x: x.sin().mean(), lambda grad, x: grad * x.cos()),
        "wrong_none": custom(torch.sin, lambda grad, x: None),
        "wrong_in_bf16": lambda x: custom(torch.sin, lambda grad, x: 2 * grad * x.cos())(x.bfloat16()),
        "wrong_shared_state": lambda x: stale(stale(x).tanh() + 1),
        "right": autograds(lambda x: x.softmax(-1)),
        "right_with_kinks": autograds(lambda x: (x @ x.T - 0.1).relu()),
        "right_in_bf16": lambda x: autograds(lambda x: nn.functional.layer_norm(x, [8]))(x.bfloat16()),
        "right_in_fp32_inside": autograds(lambda x: x.float().exp().to(x.dtype)),
        "right_with_dropout": custom(drop, lambda grad, x: grad * x.cos() * masks[-1]),
        "reversal": custom(lambda x: x.view_as(x), lambda grad, x: -grad),
        "rounding": custom(lambda x: (x * 8).round() / 8, lambda grad, x: grad),
        "scaled_rounding": custom(lambda x: (x / (s := x.abs().max() / 127)).round() * s * 3, lambda grad, x: 3 * grad),
        "signs": custom(lambda x: x.sign() * x.abs().mean(), lambda grad, x: grad * (1 - x.tanh().square())),
        "spike": custom(lambda x: (x > 0).to(x.dtype), lambda grad, x: grad / (1 + x.abs()).square()),
    }


def half_written(x):
    buffer = x.new_empty(2 * len(x), 8)
    buffer[: len(x)] = x
    return buffer


def memory_cases():
    is_written = (torch.arange(24) < 12)[:, None]
    return {
        "wrong_product_with_zero": lambda x: half_written(x) * is_written,
        "wrong_accumulator": lambda x: torch.empty_like(x).add_(x),
        "selected": lambda x: torch.where(is_written, half_written(x), 0.0),
        "sliced_later": lambda x: (half_written(x) * 2)[:12],
        "overwritten": lambda x: torch.empty_like(x).copy_(x),
        "ignored_by_beta": lambda x: torch.addmm(x.new_empty(12, 12), x, x.T, beta=0),
        "own_nan_after_an_update": lambda x: torch.empty_like(x).uniform_().add_(x.sqrt()),
        "own_nan_copied_in": lambda x: torch.empty_like(x).copy_(x.sqrt()),
        "own_nan_in_the_written_part": lambda x: x.new_empty(24, 8)[:12].copy_(x.sqrt()),
    }


def layout_cases():
    @torch.library.custom_op("changed::fill", mutates_args=["x"])
    def fill(x: torch.Tensor, count: int) -> None:
        ctypes.memset(x.data_ptr(), 0, 4 * count)

    def filled(count):
        def run(x):
            fill(own := torch.ones(32)[:16], count)
            return x * own.sum()

        return run

    def written_through_a_view(x):
        fill((buffer := torch.ones(4, 4))[:, 0], 4)
        assert buffer.sum() == 12 and not buffer[:, 0].any()
        return x

    return {
        "wrong_length": filled(17),
        "right_length": filled(16),
        "strided_output": written_through_a_view,
        "strided_function": lambda x: autograds(torch.sin)(x.T),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Branches(globals()[f"{sys.argv[1]}_cases"]())
    for _ in range(2):
        outputs = model(torch.randn(12, 8))
        if sys.argv[1] == "backward":
            sum((each.float() * torch.randn(each.shape)).sum() for each in outputs).backward()
        else:
            print([each.sum().item() for each in outputs])
