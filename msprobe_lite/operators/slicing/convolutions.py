"""Convolutions: by image and channel, or by image and group. Planes stay whole."""

import math
from collections.abc import Iterator
from typing import Any

from msprobe_lite.operators.slicing.layouts import Blocks, Layout, Plan, counted, require, sized
from msprobe_lite.operators.slicing.registry import Given, rule


def _is_transposed(given: Given) -> bool:
    return bool(given["transposed"]) or "transpose" in given.signature.family


def _channels(given: Given, source: Any, target: Any) -> tuple[Any, Any, Layout, dict[str, Any]]:
    """The entries of the input's and the output's channels, the weight's layout, and the arguments that follow.

    Without groups they are `source` and `target`. With groups, those are cut instead.
    """
    (first, second, *kernel), groups, transposed = given["weight"].shape, given["groups"], _is_transposed(given)
    if groups == 1:
        ends = (source or first, target or second) if transposed else (target or first, source or second)
        return source, target, (*ends, *kernel), {}
    require(first % groups == 0)
    outer, inner = Blocks("group", first // groups), Blocks("group", second)
    source, target = (outer, inner) if transposed else (inner, outer)
    return source, target, (outer, second, *kernel), {"groups": counted("group")}


@rule("""
    convolution _convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    cudnn_convolution cudnn_convolution_transpose
""")
def convolution(given: Given) -> Iterator[Plan]:
    name, rank = given.name_of("input", "self"), given["weight"].dim()
    source, target, weight, plain = _channels(given, None, "out channel")
    image = ("image",) if given[name].dim() == rank else ()
    strides = list(given["stride"] or [1])
    thinning = math.prod(strides * (rank - 2) if len(strides) == 1 else strides)
    plane = math.prod(given[name].shape[len(image) + 1 :])
    plane = plane * thinning if _is_transposed(given) else -(-plane // thinning)
    yield Plan({name: (*image, source), "weight": weight, "bias": (target,)}, [(*image, target, plane)], plain)


@rule("convolution_backward")
def convolution_backward(given: Given) -> Iterator[Plan]:
    of_input, of_weight, of_bias = given["output_mask"]
    require(given["input"].dim() == given["weight"].dim())
    if of_input:
        source, target, weight, plain = _channels(given, "in channel", None)
        layout = ("image", source, *given["input"].shape[2:])
        inputs = {"grad_output": ("image", target), "input": layout, "weight": weight}
        yield Plan(inputs, [layout], plain | {"output_mask": [True, False, False], "bias_sizes": None})
    if of_weight or of_bias:
        source, target, weight, plain = _channels(given, "in channel", "out channel")
        inputs = {"grad_output": (None, target), "input": (None, source), "weight": weight}
        plain |= {"output_mask": [False, of_weight, of_bias], "bias_sizes": sized((target,)) if of_bias else None}
        yield Plan(inputs, [None, weight if of_weight else None, (target,) if of_bias else None], plain)
