"""Measures how far each element of the reference moves per unit of relative noise on the inputs."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.floats import is_float_or_complex, is_low_precision
from msprobe_lite.compare.replay.operator import INTERMEDIATE, ROUNDED, Perturbation, Replay
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.records.call import TensorSnapshot
from msprobe_lite.records.tree import leaves

NOISE = 1e-9
# A larger value is a mask or a limit, not data, and noise on it would hide everything else.
_MAX_PERTURBED = 1e30
# An input with more elements than this gets one tile of noise over and over, each time with a random sign. That is
# much cheaper, and no two elements are correlated. The tile's length is a prime, so it lines up with no axis.
_MAX_UNTILED, _TILE = 1 << 21, 16_381
# A slice of attention has inputs that are much larger than its outputs, and always needs its sensitivity.
_MAX_UNTILED_IN_ATTENTION = 1 << 16


class Sensitivity:
    """The sensitivity of a call's outputs to some of its inputs. The noise is seeded, so verdicts repeat.

    Args:
        replay: The call.
        labels: The outputs to measure.
        is_perturbed: Chooses the inputs. It is given a recorded tensor or float, `INTERMEDIATE` or `ROUNDED`.
    """

    def __init__(
        self, replay: Replay, labels: list[str], is_perturbed: Callable[[TensorSnapshot | float], bool]
    ) -> None:
        self._replay, self._labels, self._is_perturbed = replay, labels, is_perturbed
        self._sums_of_squares: dict[str, Tensor] = {}
        self._draws = 0
        self._max_untiled = _MAX_UNTILED_IN_ATTENTION if replay.spec.has(OpFlag.ATTENTION) else _MAX_UNTILED
        self._can_tile: dict[TensorSnapshot, bool] = {}

    def of(self, label: str, draws: int) -> Tensor | None:
        """Return the root mean square over at least that many draws, or None if it cannot be measured."""
        while self._draws < draws:
            self._draw()
        return (self._sums_of_squares[label] / self._draws).sqrt() if label in self._sums_of_squares else None

    def _draw(self) -> None:
        self._draws += 1
        # Both runs move away from the recorded point in the same direction. An input that is exactly at a jump, such
        # as 3 for hardswish's gradient, is then on the same side in both, and the jump is not mistaken for a slope.
        near, far = (self._replay.perturbed(self._noise(distance)) for distance in (NOISE, 2 * NOISE))
        if near is None or far is None:
            return
        for label in self._labels:
            one, other = self._replay.value(near, label), self._replay.value(far, label)
            if isinstance(one, Tensor) and is_float_or_complex(one.dtype) and one.shape == other.shape:
                square = ((other - one).abs() / NOISE).square().nan_to_num(0, 0)
                if self._sums_of_squares.setdefault(label, torch.zeros_like(square)).shape == square.shape:
                    self._sums_of_squares[label] += square

    def _noise(self, distance: float) -> Perturbation:
        generators: dict[torch.device, torch.Generator] = {}

        def normal(like: Tensor) -> Tensor:
            if like.device not in generators:
                generators[like.device] = torch.Generator(like.device).manual_seed(self._draws)
            single = torch.complex64 if like.is_complex() else torch.float32
            draw = torch.randn(like.shape, dtype=single, device=like.device, generator=generators[like.device])
            return draw.to(like.dtype)

        def add_tiles(value: Tensor) -> Tensor:
            change, tiles = distance * normal(value.new_empty(_TILE)), value.view(-1).split(_TILE)
            factors, signs = (1 - change, 1 + change), normal(value.new_empty(len(tiles))) > 0
            for tile, is_positive in zip(tiles, signs.tolist(), strict=True):
                tile.mul_(factors[is_positive][: len(tile)])
            return value

        def perturb(recorded: Any, value: Any) -> Any:
            is_computed = recorded is INTERMEDIATE or recorded is ROUNDED
            is_tensor = isinstance(recorded, TensorSnapshot) or (is_computed and isinstance(value, Tensor))
            if is_tensor and is_float_or_complex(value.dtype) and self._is_perturbed(recorded):
                is_large = value.numel() > self._max_untiled and not is_computed
                if is_large and self._takes_tiles(recorded) and value.is_contiguous():
                    return add_tiles(value)
                moved, magnitude = value + distance * value * normal(value), value.abs()
                if value.is_cpu and magnitude.sum().item() < _MAX_PERTURBED:
                    return moved
                return torch.where(magnitude < _MAX_PERTURBED, moved, value)
            if isinstance(recorded, float) and _needs_rounding(recorded) and self._is_perturbed(recorded):
                return value * (1 + distance * float(normal(torch.empty((), dtype=torch.float64))))
            return value

        return perturb

    def _takes_tiles(self, recorded: Any) -> bool:
        """Return whether each run gets a copy of its own of this input, in which every element may be perturbed."""
        if not (self._replay.is_single_kernel and recorded.dtype.is_floating_point and recorded.dtype.itemsize > 1):
            return False
        if recorded not in self._can_tile:
            self._can_tile[recorded] = all(abs(each.item()) < _MAX_PERTURBED for each in recorded.values.aminmax())
        return self._can_tile[recorded]


class Sensitivities:
    """The three sensitivities that the bounds of one call's outputs share.

    Attributes:
        updated: The destinations of an in-place update. They get no noise: a weight is not rounded on its way into
            an update, and noise on it would hide the update.
    """

    def __init__(self, replay: Replay, labels: list[str]) -> None:
        self._replay, self._labels, model = replay, labels, replay.spec.error
        self.updated = {replay.tensors[label] for label in replay.written} if model.updates_in_place else set()
        if "out" in replay.call.arguments and not model.optimizer:
            self.updated &= {replay.tensors.get("self")}

    @cached_property
    def to_all(self) -> Sensitivity:
        """The sensitivity to every floating input that is not `updated`."""
        return Sensitivity(self._replay, self._labels, partial(_is_input, self.updated))

    @cached_property
    def to_low_precision(self) -> Sensitivity:
        """The sensitivity to the inputs that a kernel may hold in 16 bits."""
        spec, is_input = self._replay.spec, partial(_is_input, self.updated)
        may_round_scalars = spec.is_elementwise and not spec.error.optimizer

        def is_low_precision_input(recorded: TensorSnapshot | float) -> bool:
            if isinstance(recorded, float):
                return may_round_scalars
            if recorded is ROUNDED:
                return True
            return is_input(recorded) and (
                is_low_precision(recorded.dtype) or (may_round_scalars and not recorded.shape)
            )

        inputs = [value for _, value in leaves(self._replay.call.arguments) if _gets_noise(value)]
        are_same = all(is_input(value) == is_low_precision_input(value) for value in inputs)
        if are_same or spec.error.rounds_terms:
            return self.to_all
        return Sensitivity(self._replay, self._labels, is_low_precision_input)

    @cached_property
    def to_intermediates(self) -> Sensitivity:
        """The sensitivity to the result of each step of a function."""
        return Sensitivity(self._replay, self._labels, lambda recorded: recorded is INTERMEDIATE)


def _is_input(updated: set[TensorSnapshot], recorded: TensorSnapshot | float) -> bool:
    return recorded is not INTERMEDIATE and recorded not in updated


def _needs_rounding(scalar: float) -> bool:
    """Return whether bf16 cannot hold the scalar exactly. A scalar such as 2.0 is exact in every kernel."""
    return abs(scalar) < _MAX_PERTURBED and float(torch.tensor(scalar, dtype=torch.float64).bfloat16()) != scalar


def _gets_noise(value: Any) -> bool:
    if isinstance(value, float):
        return _needs_rounding(value)
    return isinstance(value, TensorSnapshot) and is_float_or_complex(value.dtype)
