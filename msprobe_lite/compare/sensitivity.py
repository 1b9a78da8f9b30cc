"""How far each element of the reference moves per unit of relative noise on the inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.numbers import is_inexact, is_narrow
from msprobe_lite.compare.replay import INTERMEDIATE, Alteration, Replay
from msprobe_lite.operators import kinds
from msprobe_lite.operators.names import family
from msprobe_lite.records.call import Snapshot, leaves

NOISE = 1e-9
# Beyond this a value is a mask or a limit, not a measurement, and noise on it would swamp all else.
_HUGE = 1e30


class Sensitivity:
    """`is_noisy` chooses among the recorded tensors and floats, and intermediates. Draws are seeded, and so repeat."""

    def __init__(self, replay: Replay, labels: list[str], is_noisy: Callable[[Snapshot | float], bool]) -> None:
        self._replay, self._labels, self._is_noisy = replay, labels, is_noisy
        self._squares: dict[str, Tensor] = {}
        self._draws = 0

    def of(self, label: str, draws: int) -> Tensor | None:
        """The root mean square over at least that many draws."""
        while self._draws < draws:
            self._draw()
        return (self._squares[label] / self._draws).sqrt() if label in self._squares else None

    def _draw(self) -> None:
        self._draws += 1
        # Both runs step off the recorded point in one direction. An input that sits on a jump, such as 3 for
        # hardswish, is then on the same side in both, and the jump is not taken for a slope.
        near, far = (self._replay.altered(self._noise(distance)) for distance in (NOISE, 2 * NOISE))
        if near is None or far is None:
            return
        for label in self._labels:
            one, other = self._replay.value(near, label), self._replay.value(far, label)
            if isinstance(one, Tensor) and is_inexact(one.dtype) and one.shape == other.shape:
                square = ((other - one).abs() / NOISE).square().nan_to_num(0, 0)
                if self._squares.setdefault(label, torch.zeros_like(square)).shape == square.shape:
                    self._squares[label] += square

    def _noise(self, distance: float) -> Alteration:
        generators: dict[torch.device, torch.Generator] = {}

        def normal(like: Tensor) -> Tensor:
            if like.device not in generators:
                generators[like.device] = torch.Generator(like.device).manual_seed(self._draws)
            single = torch.complex64 if like.is_complex() else torch.float32
            draw = torch.randn(like.shape, dtype=single, device=like.device, generator=generators[like.device])
            return draw.to(like.dtype)

        def alter(recorded: Any, value: Any) -> Any:
            is_tensor = isinstance(recorded, Snapshot) or (recorded is INTERMEDIATE and isinstance(value, Tensor))
            if is_tensor and is_inexact(value.dtype) and self._is_noisy(recorded):
                return torch.where(value.abs() < _HUGE, value + distance * value * normal(value), value)
            if isinstance(recorded, float) and _needs_rounding(recorded) and self._is_noisy(recorded):
                return value * (1 + distance * float(normal(torch.empty((), dtype=torch.float64))))
            return value

        return alter


def _needs_rounding(scalar: float) -> bool:
    return abs(scalar) < _HUGE and float(torch.tensor(scalar, dtype=torch.float64).bfloat16()) != scalar


class Sensitivities:
    """Shared by the outputs of one call."""

    def __init__(self, replay: Replay, labels: list[str]) -> None:
        name = family(replay.call.op)
        # A weight is not rounded on its way into an update, and noise on it would hide the update.
        self.updated = {replay.tensors[label] for label in replay.written} if name in kinds.UPDATES else set()
        if "out" in replay.call.arguments and name not in kinds.OPTIMIZERS:
            self.updated &= {replay.tensors.get("self")}
        narrow_scalars = kinds.is_pointwise(replay.call.op) and name not in kinds.OPTIMIZERS

        def is_noisy(recorded: Snapshot | float) -> bool:
            return recorded is not INTERMEDIATE and recorded not in self.updated

        def is_narrow_input(recorded: Snapshot | float) -> bool:
            if isinstance(recorded, float):
                return narrow_scalars
            return is_noisy(recorded) and (is_narrow(recorded.dtype) or (narrow_scalars and not recorded.shape))

        self.to_all = Sensitivity(replay, labels, is_noisy)
        self.to_intermediates = Sensitivity(replay, labels, lambda recorded: recorded is INTERMEDIATE)
        inputs = [value for _, value in leaves(replay.call.arguments) if _is_real_number(value)]
        alike = all(is_noisy(value) == is_narrow_input(value) for value in inputs)
        self.to_narrow = self.to_all if alike else Sensitivity(replay, labels, is_narrow_input)


def _is_real_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, Snapshot) and is_inexact(value.dtype))
