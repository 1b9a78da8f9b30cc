"""Computes the random numbers that inductor's kernels draw, which differ from those of eager code.

A graph first draws one seed for each random operator. An element is then Philox 4x32-10 of that seed and its position.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture.kernel import Kwargs
from msprobe_lite.capture.shadow.generators import PrivateGenerators
from msprobe_lite.operators.output_rules import Distribution
from msprobe_lite.operators.spec import OpFlag, OpSpec

_WORD = 0xFFFFFFFF
_MULTIPLIERS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10
# Maps 31 bits to [0, 1) in fp32.
_SCALE = 4.6566127342e-10
_CHUNK = 1 << 24


def is_replaced(spec: OpSpec, arguments: Kwargs) -> bool:
    """Return whether inductor computes this draw in a kernel of its own, in a way that `InductorDraws` repeats."""
    if spec.draw is None or not spec.is_aten or not spec.is_random(arguments):
        return False
    if spec.draw.distribution is Distribution.BERNOULLI:  # as dropout on a CPU calls it, and that of whole channels
        return spec.has(OpFlag.IN_PLACE) and isinstance(arguments.get("p"), float)
    is_plain = spec.draw.distribution in (Distribution.UNIFORM, Distribution.NORMAL) and "mean" not in arguments
    return spec.is_dropout or (is_plain and not spec.has(OpFlag.IN_PLACE) and "from" not in arguments)


class InductorDraws:
    """Draws the seeds of a graph from the device's generator, and then answers its random operators in order.

    Args:
        count: The number of calls for which `is_replaced` is true.
        device: The device of the graph.
        generators: Draws the seeds.
        was_seen: Returns whether the compiled run has shown this very mask.
    """

    def __init__(
        self, count: int, device: torch.device, generators: PrivateGenerators, was_seen: Callable[[Tensor], bool]
    ) -> None:
        self._was_seen = was_seen
        limits = torch.iinfo(torch.int64)
        seeds = generators.run(torch.ops.aten.randint.low, (limits.min, limits.max, [count]), {"device": device})
        self._seeds = iter(seeds.tolist())

    def run(self, spec: OpSpec, arguments: Kwargs) -> Any:
        """Return what the next random operator gives under inductor."""
        assert spec.draw is not None
        like = arguments.get("input", arguments.get("self"))
        if like is None:
            like = torch.empty(arguments["size"], dtype=arguments.get("dtype"), device=arguments.get("device"))
        # The elements are numbered in the order in which they lie in memory.
        order = sorted(range(like.dim()), key=like.stride().__getitem__, reverse=True)
        is_normal = spec.draw.distribution is Distribution.NORMAL
        flat = _draw(next(self._seeds, 0), like.numel(), like.device, is_normal, in_triton=not like.is_cpu)
        values = flat.view([like.shape[axis] for axis in order]).permute([order.index(n) for n in range(like.dim())])
        if spec.is_dropout:
            mask = self._mask(values, arguments["p"], like.dtype)
            return like * mask * (1 / (1 - arguments["p"]) if arguments["p"] < 1 else 0), mask
        if spec.draw.distribution is Distribution.BERNOULLI:
            rate = arguments["p"]
            return like.copy_(self._mask(values, 1 - rate, like.dtype) if like.is_cpu else values < rate)
        return values.to(arguments.get("dtype") or like.dtype)

    def _mask(self, values: Tensor, rate: float, dtype: torch.dtype) -> Tensor:
        """Return which elements dropout keeps. Depending on how it is fused, a kernel rounds the draws or the rate."""
        if dtype.itemsize >= 4 or not dtype.is_floating_point:
            return values > rate
        rounded, rounded_rate = values.to(dtype).float(), float(torch.tensor(rate, dtype=dtype, device="cpu"))
        masks = [each > limit for each in (values, rounded) for limit in (rate, rounded_rate)]
        return next(filter(self._was_seen, masks), masks[0])


def _draw(seed: int, count: int, device: torch.device, is_normal: bool, *, in_triton: bool) -> Tensor:
    """Return uniform or normal numbers. Inductor's C++ and Triton kernels turn the same words into other numbers."""
    on_cpu, chunks = not in_triton, [torch.empty(0, dtype=torch.float32, device=device)]
    for start in range(0, count, _CHUNK):
        positions = torch.arange(start, min(start + _CHUNK, count), device=device)
        words = philox((seed & _WORD, 0 if on_cpu else (seed >> 32) & _WORD), positions)
        halves = (each & (_WORD >> 1) if on_cpu else torch.minimum(each, _WORD - each) for each in words[:2])
        first, second = (half.float() * _SCALE for half in halves)
        if is_normal:
            first, second = (1 - first, 1 - second) if on_cpu else (first.clamp_min(1e-7), second)
            first = (-2 * first.log()).sqrt() * (2 * math.pi * second).cos()
        chunks.append(first)
    return torch.cat(chunks)


def philox(key: tuple[int, int], counters: Tensor) -> list[Tensor]:
    """Return the four 32-bit words of Philox 4x32-10 for each counter, as int64."""
    zeros = torch.zeros_like(counters)
    words, keys = [counters, zeros, zeros, zeros], list(key)
    for _ in range(_ROUNDS):
        # A product may wrap around, which leaves its 64 bits right.
        low, high = words[0] * _MULTIPLIERS[0], words[2] * _MULTIPLIERS[1]
        mixed = [(high >> 32) ^ words[1] ^ keys[0], high, (low >> 32) ^ words[3] ^ keys[1], low]
        words = [word & _WORD for word in mixed]
        keys = [(each + step) & _WORD for each, step in zip(keys, _KEY_STEPS, strict=True)]
    return words
