"""Which steps are watched, and which of their calls are checked."""

from collections.abc import Container, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from msprobe_lite.operators.patterns import any_match, module_and_holders, operator_spellings
from msprobe_lite.records.call import leaves

# What a watched step may spend on calls whose signature was checked before. A call costs its bytes and a fixed part.
REPEAT_BYTES = 64 << 20
CALL_BYTES = 32 << 10
# Ends the watch in a program where nothing else does.
STEP_CALLS = 200_000
_REMEMBERED_SIGNATURES = 100_000


@dataclass(frozen=True)
class Selection:
    everything: bool = False
    steps: Container[int] | None = None
    ranks: Container[int] | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    def admits(self, op: str, module: str) -> bool:
        if not self.include and not self.exclude:
            return True
        names = [*operator_spellings(op), *module_and_holders(module)]
        return (not self.include or any_match(names, self.include)) and not any_match(names, self.exclude)


def signature(op: str, phase: str, arguments: dict[str, Any]) -> int:
    """Stands for what may select a kernel. Floats are left out: a learning rate changes with every step."""
    return hash((op, phase, *(_selecting_part(value) for _, value in leaves(arguments))))


def _selecting_part(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        dense = value.layout == torch.strided and not value.is_nested
        return (value.dtype, value.device.type, value.shape, value.stride()) if dense else value.layout
    plain = isinstance(value, int | str | torch.dtype | torch.memory_format)
    return value if plain else type(value).__name__


class Sampler:
    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._seen: set[int] = set()
        self._budget = REPEAT_BYTES
        self._calls = 0
        self.saw_backward = False

    def watches(self, step: int, steps_before: int, has_suspects: bool) -> bool:
        if self._selection.steps is not None:
            return step in self._selection.steps
        return self._selection.everything or has_suspects or steps_before.bit_count() <= 1  # 0, 1, 2, 4, 8, ...

    def begin_step(self) -> None:
        self._budget, self._calls, self.saw_backward = REPEAT_BYTES, 0, False

    @property
    def spent(self) -> bool:
        """No repeat fits any more."""
        return self._budget < CALL_BYTES

    @property
    def overdue(self) -> bool:
        return self._calls >= STEP_CALLS

    def takes(self, key: int, nbytes: int) -> bool:
        if self._selection.everything:
            return True
        self._calls += 1
        if key not in self._seen:
            if len(self._seen) >= _REMEMBERED_SIGNATURES:
                self._seen.clear()
            self._seen.add(key)
            return True
        # A repeat that is passed by costs the fixed part too, so that a step of large calls does run out.
        fits = nbytes + CALL_BYTES <= self._budget
        self._budget -= CALL_BYTES + (nbytes if fits else 0)
        return fits

    def renew(self) -> None:
        """A new part of the step is watched even when the rest has used up its share."""
        self._calls = 0
