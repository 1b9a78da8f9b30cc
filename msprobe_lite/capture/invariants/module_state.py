"""Notes what, apart from its inputs, decides a module's output, so that a changed recomputation can be explained."""

import ctypes
from typing import Any

import torch
from torch import nn

from msprobe_lite.capture import devices
from msprobe_lite.capture.invariants.saved_tensors import is_written_by_design
from msprobe_lite.capture.snapshot.rng import default_generator_state
from msprobe_lite.capture.torch_compat.versions import autocast_dtype
from msprobe_lite.records.call import torch_name

_SETTING_TYPES = (bool, int, float, str, type(None))
# Every BatchNorm counts its calls, which changes no output.
_COUNTER = "num_batches_tracked"


def generator_hash(device: torch.device | None) -> int:
    """Return a hash of the state of the device's default generator, or 0 if it cannot be read."""
    if device is None or devices.is_capturing_graph(device):
        return 0
    state = devices.query_or_none(lambda: default_generator_state(device))
    return 0 if state is None else hash(ctypes.string_at(state.data_ptr(), state.numel()))


class ModuleState:
    """A module's plain attributes and buffers' versions, and the autocast and the generator of its input's device."""

    __slots__ = ("_device", "_generator", "_settings", "_tensors", "autocast")

    def __init__(self, module: nn.Module, device: torch.device | None) -> None:
        self._device, self._generator = device, generator_hash(device)
        self.autocast = None if device is None else autocast_dtype(device.type)
        attributes = vars(module)
        self._settings = {name: value for name, value in attributes.items() if type(value) in _SETTING_TYPES}
        # Sharding replaces the parameters, and hooks replace plain tensors, so only the buffers are followed.
        self._tensors = {
            name: (id(tensor), tensor._version)
            for name, tensor in module._buffers.items()
            if not (tensor is None or tensor.is_inference() or is_written_by_design(name) or name == _COUNTER)
        }

    def has_drawn_since(self) -> bool:
        """Return whether the default generator has moved since this state was noted."""
        return self._generator != generator_hash(self._device)

    def has_other_generator(self, later: "ModuleState") -> bool:
        """Return whether the default generator was in another state then."""
        return self._generator != later._generator

    def autocast_change(self, later: "ModuleState") -> str:
        """Return a phrase if autocast is set differently, or else an empty string."""
        if self.autocast == later.autocast or self._device != later._device:
            return ""
        old, new = (torch_name(each.autocast) if each.autocast else "off" for each in (self, later))
        return f"autocast was {old} and is now {new}: restore it for the recomputation"

    def changes(self, later: "ModuleState", owner: str, *, draws: bool) -> list[str]:
        """Return a phrase for each difference. `owner` is a possessive, and `draws` says that the generator matters."""
        old: dict[str, Any] = self._settings
        changes = [
            f"{owner} `{name}` was {old[name]!r:.40} and is now {value!r:.40}"
            for name, value in later._settings.items()
            if name in old and repr(old[name]) != repr(value)
        ]
        if draws and self.has_other_generator(later):
            changes.append("it draws other random numbers: restore the generator, as preserve_rng_state=True does")
        written = (name for name, version in later._tensors.items() if self._tensors.get(name, version) != version)
        return changes + [f"{owner} buffer `{name}` has been written since" for name in written]
