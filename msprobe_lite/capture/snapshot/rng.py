"""Reads a random generator's state, and keeps the previous draw so that the next one can be tested for repeats."""

import hashlib
from typing import NamedTuple

import torch

from msprobe_lite.capture import devices
from msprobe_lite.capture.torch_compat.versions import device_module
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.records.call import TensorSnapshot

MAX_DRAW_BYTES = 8 << 20


class _Draw(NamedTuple):
    operator: str
    state_after: bytes
    values: TensorSnapshot


def default_generator_state(device: torch.device) -> torch.Tensor:
    """Return the state of a device's default generator."""
    return torch.get_rng_state() if device.type == "cpu" else device_module(device.type).get_rng_state(device)


def generator_state(device: torch.device, arguments: Arguments) -> bytes | None:
    """Return a hash of the state of the generator that a call uses, or None if the device does not provide it.

    Reading the state does not advance the generator.
    """

    def read() -> bytes:
        generator = arguments.get("generator")
        state = default_generator_state(device) if generator is None else generator.get_state()
        return hashlib.blake2b(bytes(state.tolist())).digest()

    state: bytes | None = devices.query_or_none(read)
    return state


class RngHistory:
    """Remembers the start of the latest draw that was captured."""

    def __init__(self) -> None:
        self._last: _Draw | None = None

    def record(
        self, operator: str, draw: TensorSnapshot, state_before: bytes, state_after: bytes
    ) -> TensorSnapshot | None:
        """Remember a draw, and return the previous one if it came from the same operator directly before.

        Otherwise return None: after a reseeding, repeated numbers are correct.
        """
        last = self._last
        values = draw.values.flatten()[: MAX_DRAW_BYTES // draw.dtype.itemsize].clone()
        self._last = _Draw(operator, state_after, TensorSnapshot(values, (len(values),), (1,), storage=-1))
        return last.values if last and (last.operator, last.state_after) == (operator, state_before) else None
