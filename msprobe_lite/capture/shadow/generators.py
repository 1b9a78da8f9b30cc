"""Lets a shadow run draw the random numbers of the real run, without moving the user's generators."""

import contextlib
import random
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from msprobe_lite.capture import devices
from msprobe_lite.capture.kernel import Args, Kwargs
from msprobe_lite.capture.snapshot.rng import default_generator_state
from msprobe_lite.capture.torch_compat.redispatching import redispatch
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.capture.torch_compat.versions import device_module
from msprobe_lite.errors import NotCapturable
from msprobe_lite.records.tree import tensors_in

GeneratorStates = dict[torch.device, Tensor]


def generator_states(device: torch.device) -> GeneratorStates:
    """Return the states of the default generators of the CPU and of a device."""
    return {each: _get_state(each) for each in {devices.CPU, device}}


def python_generator_states() -> tuple[Any, ...]:
    """Return a value that changes when anything draws from Python's or NumPy's default generator."""
    module = sys.modules.get("numpy.random")
    _, words, *position = module.get_state() if module else ("", b"")
    return random.getstate(), bytes(words), position


class PrivateGenerators:
    """Draws from generators of its own, which start at these states.

    A data loader's thread may be drawing on the CPU meanwhile, so that generator is passed as an argument. Where an
    operator takes none, and on a device, the default generator gets our state for that one call.
    """

    def __init__(self, states: GeneratorStates) -> None:
        self._states = dict(states)

    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """Run a random operator from inside a dispatch mode's handler."""
        device = devices.device_of(tensors_in([args, kwargs]), kwargs.get("device"))
        if device.type != "cpu" or (overload := _with_generator(op, len(args))) is None:
            with self.as_default(device):
                return redispatch(op, args, kwargs)
        generator = torch.Generator().set_state(self._states[device])
        result = redispatch(overload, args, {**kwargs, "generator": generator})
        self._states[device] = generator.get_state()
        return result

    @contextlib.contextmanager
    def as_default(self, device: torch.device) -> Iterator[None]:
        """Give a device's default generator our state meanwhile."""
        known = (each for each in self._states if each.type == device.type and device.index in (None, each.index))
        if (own := next(known, None)) is None:
            raise NotCapturable("it draws random numbers on a second device")
        users = _get_state(own)
        try:
            _set_state(own, self._states[own])
            yield
            self._states[own] = _get_state(own)
        finally:
            _set_state(own, users)


@cache
def _with_generator(op: OpOverload, positional: int) -> OpOverload | None:
    """Return the overload that takes the same arguments, and a generator by name."""

    def arguments(overload: OpOverload) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments if each.name != "generator"]

    for overload in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        takes_one = any(each.name == "generator" for each in overload._schema.arguments[positional:])
        if takes_one and arguments(overload) == arguments(op):
            return overload  # type: ignore[no-any-return,unused-ignore]
    return None


def _get_state(device: torch.device) -> Tensor:
    with no_modes():
        return default_generator_state(device)


def _set_state(device: torch.device, state: Tensor) -> None:
    with no_modes():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            device_module(device.type).set_rng_state(state, device)
