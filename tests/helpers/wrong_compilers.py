"""Backends of `torch.compile` that each get one thing wrong, and a model with the nodes that they change."""

import contextlib
import operator
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

aten = torch.ops.aten


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.transpose(-2, -1)
        scaled = scores / 1.5
        weights = scaled.softmax(-1)
        return weights @ v


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = Attention(), nn.LayerNorm(16)
        self.up, self.down = nn.Linear(16, 40), nn.Linear(40, 16)

    def forward(self, x):
        x = x + self.attention(x)
        activated = F.gelu(self.up(self.norm(x)))
        return self.down(activated)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.block, self.head = nn.Linear(16, 16), Block(), nn.Linear(16, 4)

    def forward(self, x):
        squashed = torch.tanh(self.embed(x))
        gated = torch.sigmoid(self.block(squashed))
        return self.head(gated)


def rewriting(matches, change):
    """Return a function that applies `change` to the first node of a graph module that `matches`."""

    def rewrite(module, _inputs):
        change(next(node for node in module.graph.nodes if matches(node.target)))
        module.recompile()
        return module

    return rewrite


def becomes(target, **kwargs):
    def change(node):
        node.op, node.target, node.kwargs = "call_function", target, kwargs

    return change


def with_argument(position, value):
    return lambda node: node.update_arg(position, value)


def spoiled(spoil):
    def change(node):
        right = node.target
        node.target = torch.fx.node.has_side_effect(lambda *args, **kwargs: spoil(right(*args, **kwargs)))
        node.target.__name__ = "spoiled"

    return change


def wrong_tail(values):
    return torch.cat([values[..., :-1], values[..., -2:-1]], -1)


def in_aot(forward=None, backward=None):
    def backend(module, inputs):
        from torch._dynamo.backends.common import aot_autograd
        from torch._functorch.aot_autograd import make_boxed_func

        def boxed(rewrite):
            return lambda graph, examples: make_boxed_func(rewrite(graph, examples) if rewrite else graph)

        return aot_autograd(fw_compiler=boxed(forward), bw_compiler=boxed(backward))(module, inputs)

    return backend


@contextlib.contextmanager
def wrong_generated_code(operation, wrong):
    """Have inductor generate `wrong(ops, x)` for one elementwise operation, past its caches."""
    from torch._inductor import config, lowering
    from torch._inductor.virtualized import ops

    kernel = lowering.make_pointwise(lambda x: wrong(ops, x))
    with (
        mock.patch.dict(lowering.lowerings, {getattr(aten, operation).default: kernel}),
        config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


class Fault(NamedTuple):
    backend: object
    phase: str
    # The node that is wrong, and its module.
    node: str
    module: str
    context: object = contextlib.nullcontext


def gelu_as_relu(module, inputs):
    return rewriting(lambda target: target is F.gelu, becomes(torch.relu))(module, inputs)


def is_(wanted):
    return lambda target: target is wanted or target == wanted


FAULTS = {
    "gelu becomes relu": Fault(gelu_as_relu, "forward", "activated", "block"),
    "sigmoid becomes hard": Fault(rewriting(is_(torch.sigmoid), becomes(F.hardsigmoid)), "forward", "gated", ""),
    "the scale is dropped": Fault(
        rewriting(is_(operator.truediv), with_argument(1, 4.0)), "forward", "scaled", "block.attention"
    ),
    "softmax over another axis": Fault(
        rewriting(is_("softmax"), with_argument(1, 0)), "forward", "weights", "block.attention"
    ),
    "another epsilon": Fault(
        in_aot(rewriting(is_(aten.native_layer_norm.default), with_argument(4, 1e-2))),
        "forward",
        "layer_norm",
        "block.norm",
    ),
    "a wrong last column": Fault(
        in_aot(rewriting(is_(aten.tanh.default), spoiled(wrong_tail))), "forward", "squashed", ""
    ),
    "through fp16": Fault(
        in_aot(rewriting(is_(aten.sigmoid.default), spoiled(lambda y: y.half().float()))), "forward", "gated", ""
    ),
    "a detached branch": Fault(
        rewriting(is_(torch.tanh), spoiled(lambda y: y * 0.5 + y.detach() * 0.5)), "backward", "squashed", ""
    ),
    "gelu's gradient is 1% off": Fault(
        in_aot(backward=rewriting(is_(aten.gelu_backward.default), spoiled(lambda g: g * 1.01))),
        "backward",
        "activated",
        "block",
    ),
    "softmax's gradient over another axis": Fault(
        in_aot(backward=rewriting(is_(aten._softmax_backward_data.default), with_argument(2, 0))),
        *("backward", "weights", "block.attention"),
    ),
    "a gradient's last column": Fault(
        in_aot(backward=rewriting(is_(aten.sigmoid_backward.default), spoiled(wrong_tail))), "backward", "gated", ""
    ),
    "inductor's tanh clamps": Fault(
        *("inductor", "forward", "squashed", ""),
        lambda: wrong_generated_code("tanh", lambda ops, x: ops.tanh(ops.minimum(x, ops.constant(1.0, torch.float32)))),
    ),
    "inductor's erf is tanh": Fault(
        "inductor", "forward", "activated", "block", lambda: wrong_generated_code("erf", lambda ops, x: ops.tanh(x))
    ),
}
