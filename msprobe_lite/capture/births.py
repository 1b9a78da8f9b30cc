"""Screens every output of a checked step, and names the calls in which a NaN or an infinity first appears."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.courier import Courier
from msprobe_lite.capture.ledger import Ledger
from msprobe_lite.capture.places import Place, origin_at
from msprobe_lite.capture.profiles import Profile, Traits
from msprobe_lite.capture.sampling import Signature
from msprobe_lite.capture.snapshots import unobserved
from msprobe_lite.capture.staging import Staged
from msprobe_lite.operators import kinds
from msprobe_lite.operators.names import family
from msprobe_lite.records.origin import Phase

SCREENED = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_SLOTS = 2048
# One step's NaNs have few sources. More than these are weights that were spoilt before.
_MOST_BIRTHS = 8
_storage = torch._C._storage_id  # type: ignore[attr-defined]


# The call's site, step, phase and place; whether it was taken; and whether what was taken shows any NaN of its.
Sighting = tuple[int, int, Phase, Place, bool, bool]


class _Slots:
    """Maxima are written straight into one buffer, which is read in one copy."""

    def __init__(self, like: Tensor) -> None:
        with torch.inference_mode(False):
            self.buffer = torch.zeros(_SLOTS, dtype=like.dtype, device=like.device)
            self.each = self.buffer.unbind()
        self.dtype, self.used = like.dtype, 0


class _Flag(NamedTuple):
    """Kept as a plain tuple, unless its step has a NaN."""

    slots: _Slots
    slot: int
    label: int | str
    outputs: Sequence[int]
    inputs: list[int]
    # Whether an argument is itself a NaN or an infinity.
    asked_for: bool
    traits: Traits
    sighting: Sighting


def largest_magnitudes(tensors: list[Tensor]) -> Tensor:
    """They share a dtype and a device, and none is empty."""
    return torch.stack(torch._foreach_norm(tensors, math.inf))


class Births:
    """`on_birth` is called for a signature that has not tripped the screen before."""

    def __init__(self, ledger: Ledger, courier: Courier, on_birth: Callable[[], None]) -> None:
        self._ledger, self._courier, self._on_birth = ledger, courier, on_birth
        self._slots: dict[tuple[torch.device, torch.dtype], _Slots] = {}
        self._flags: list[tuple[Any, ...]] = []
        # By storage, whether what was last written there is spoilt.
        self._spoilt: dict[int, bool] = {}
        self._step = -1
        self._named: set[Signature] = set()
        self.has_loss_scaler = False

    def screen(
        self, profile: Profile, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, at: Sighting
    ) -> None:
        inputs, asked_for = [], False
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind is float:
                asked_for = asked_for or not math.isfinite(value)
            elif kind is list:
                if value and isinstance(value[-1], Tensor):
                    inputs += [_storage(each) for each in value if each is not None]
            elif kind is not int and isinstance(value, Tensor) and value.dtype in SCREENED:
                inputs.append(_storage(value))
        with unobserved():
            # Most calls give one tensor, of the same kind as the last time.
            slots = traits.slots
            if (
                slots
                and type(result) is Tensor
                and result.dtype is slots.dtype
                and slots.used < _SLOTS
                and result.numel()
            ):
                slot, slots.used = slots.used, slots.used + 1
                torch.amax(result, (), out=slots.each[slot])
                self._flags.append((slots, slot, 0, (_storage(result),), inputs, asked_for, traits, at))
                return
            for label, output in _outputs(profile, args, kwargs, result):
                for group in () if label in (traits.unscreened or ()) else _groups(output, traits.on_host):
                    slots = self._free_slots(group[0])
                    values = group[0] if len(group) == 1 else largest_magnitudes(group)
                    slot, slots.used = slots.used, slots.used + 1
                    torch.amax(values, (), out=slots.each[slot])
                    self._flags.append((slots, slot, label, [*map(_storage, group)], inputs, asked_for, traits, at))
                    traits.slots = slots if output is result else None

    def _free_slots(self, like: Tensor) -> _Slots:
        slots = self._slots.get(key := (like.device, like.dtype))
        if slots is None:
            slots = self._slots[key] = _Slots(like)
        elif slots.used == _SLOTS:
            self.flush()
        return slots

    def flush(self) -> None:
        """Has the flags read when the device gets there."""
        used = [slots for slots in self._slots.values() if slots.used]
        places = {slots.buffer.device for slots in used}
        if not used or any(map(devices.is_capturing_graph, places)):
            return
        flags, self._flags = self._flags, []
        with unobserved():
            copies = {slots: Staged(slots.buffer, waits=False) for slots in used}
            for slots in used:
                slots.buffer.zero_()
                slots.used = 0
        self._courier.when_copied(places, lambda: self._read(flags, copies))

    def _read(self, flags: list[tuple[Any, ...]], copies: dict[_Slots, Staged]) -> None:
        with unobserved():
            maxima = {slots: copy.numbers() for slots, copy in copies.items()}
        is_clean = all(largest < math.inf for values in maxima.values() for largest in values)
        if is_clean and (not flags or flags[0][-1][1] != self._step):
            return
        last, inherited = None, False
        for flag in map(_Flag._make, flags):
            sighting, largest = flag.sighting, maxima[flag.slots][flag.slot]
            if (step := sighting[1]) != self._step:
                self._step, self._named, self._spoilt = step, set(), {}
            if sighting is not last:
                last, inherited = sighting, any(map(self._spoilt.get, flag.inputs))
            spoilt = not largest < math.inf
            if spoilt and not inherited and not self._is_innocent(flag, largest):
                inherited = True  # one report will do for all its outputs
                self._report(flag, largest)
            for storage in flag.outputs:
                self._spoilt[storage] = spoilt

    def _is_innocent(self, flag: _Flag, largest: float) -> bool:
        name = family(flag.traits.signature.op)
        unwritten = name in kinds.WRITES_IN_PART and flag.outputs[0] in set(flag.inputs) - self._spoilt.keys()
        routine = self.has_loss_scaler and flag.sighting[2] == "backward"
        moved = name in kinds.EXACT and name not in kinds.CASTS
        came_in = flag.asked_for or flag.traits.crosses
        return came_in or unwritten or name in kinds.LEAVES_GAPS or (largest == math.inf and (routine or moved))

    def _report(self, flag: _Flag, largest: float) -> None:
        (site, step, phase, place, taken, shown), signature = flag.sighting, flag.traits.signature
        if shown or signature in self._named or len(self._named) >= _MOST_BIRTHS:
            return
        self._named.add(signature)
        label = f"output {flag.label}" if isinstance(flag.label, int) else flag.label
        plan = "" if signature.tripped else ", so it is taken in the next step"
        message = f"{largest} first appears in `{label}` of this call; its inputs were not kept{plan}"
        self._ledger.counts["not sampled"] -= not taken
        self._ledger.warn(
            signature.op, origin_at(place, step, phase), devices.describe(flag.traits.device), label, message
        )
        signature.urgent = site
        if not signature.tripped:
            signature.tripped = True
            self._on_birth()


def _outputs(profile: Profile, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Iterable[tuple[Any, Any]]:
    if not profile.returns_nothing:
        return enumerate(result) if type(result) is tuple else ((0, result),)
    return [(name, value) for name, value in profile.named(args, kwargs).items() if name in profile.written]


def _groups(output: Any, on_host: bool) -> Iterable[list[Tensor]]:
    """A copy to the host may still be on its way, so a device's call has only its own tensors screened."""
    if isinstance(output, Tensor):
        return ([output],) if _can_screen(output, on_host) else ()
    groups: dict[Any, list[Tensor]] = {}
    for tensor in output if isinstance(output, list | tuple) else ():
        if isinstance(tensor, Tensor) and _can_screen(tensor, on_host):
            groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return groups.values()


def _can_screen(tensor: Tensor, on_host: bool) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and not tensor._is_zerotensor()
    return tensor.dtype in SCREENED and tensor.is_cpu == on_host and is_dense and tensor.numel() > 0
