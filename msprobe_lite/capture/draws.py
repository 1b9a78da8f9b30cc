"""Keeps a little of each random call's draw, so that the next one can be tested against it."""

import hashlib
from typing import Any, NamedTuple

import torch

from msprobe_lite.capture.devices import must_reach_user
from msprobe_lite.operators.kinds import DRAWN_OUTPUT
from msprobe_lite.operators.names import family
from msprobe_lite.records.call import Snapshot, leaves

KEPT_BYTES = 8 << 20


class _Draw(NamedTuple):
    family: str
    state_after: bytes
    values: Snapshot


def generator_state(op: str, device: torch.device, arguments: dict[str, Any]) -> bytes | None:
    """Reading it draws nothing. None if the call draws nothing that we follow, or the device does not tell."""
    return state_of_generator(device, arguments) if family(op) in DRAWN_OUTPUT else None


def state_of_generator(device: torch.device, arguments: dict[str, Any]) -> bytes | None:
    try:
        if (generator := arguments.get("generator")) is not None:
            state = generator.get_state()
        else:
            state = torch.get_rng_state() if device.type == "cpu" else getattr(torch, device.type).get_rng_state(device)
        return hashlib.blake2b(bytes(state.tolist())).digest()
    except (AttributeError, RuntimeError, TypeError) as error:
        if must_reach_user(error):
            raise
        return None


def drawn_in(op: str, result: Any) -> Any:
    return [value for _, value in leaves(result)][DRAWN_OUTPUT[family(op)]]


class Draws:
    def __init__(self) -> None:
        self._last: _Draw | None = None

    def follow(self, op: str, drawn: Snapshot, state_before: bytes, state_after: bytes) -> Snapshot | None:
        """The draw before, if the generator went straight on from it. After a reseeding, repeats are right."""
        last, name = self._last, family(op)
        values = drawn.values.flatten()[: KEPT_BYTES // drawn.dtype.itemsize].clone()
        self._last = _Draw(name, state_after, Snapshot(values, (len(values),), (1,), storage=-1))
        return last.values if last and (last.family, last.state_after) == (name, state_before) else None
