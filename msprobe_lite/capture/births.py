"""Screens every output of a checked step, and names the calls in which a NaN or an infinity first appears.

A call is named only if its inputs are known to have been finite. Most inputs are earlier outputs of the same step. The
others, such as weights, optimizer state and the batch, are screened once, just before the first call that reads them.
"""

import cmath
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.capture import compiler, devices
from msprobe_lite.capture.courier import Courier
from msprobe_lite.capture.extremes import Batch, Contents, Extremes, Slot, storage_id
from msprobe_lite.capture.ledger import Ledger
from msprobe_lite.capture.places import Place, origin_at
from msprobe_lite.capture.profiles import Profile, Traits
from msprobe_lite.capture.sampling import Signature
from msprobe_lite.capture.screening import Screening
from msprobe_lite.capture.snapshots import unobserved
from msprobe_lite.operators import kinds
from msprobe_lite.operators.names import families, family
from msprobe_lite.records.call import tensors_in
from msprobe_lite.records.origin import Phase

# In one step. More would only repeat the same fault.
_MOST_BIRTHS = 8
# Up to this many inputs of one call are screened one by one, and more as a group.
_FEW_INPUTS = 4
# These are not defined for every finite input.
_PARTIAL = families("div reciprocal sqrt rsqrt pow log")

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# The call's site, step, phase and place; whether it was taken; and whether what was taken shows any NaN of its.
Sighting = tuple[int, int, Phase, Place, bool, bool]


class Inputs(NamedTuple):
    """What is known of a call's floating inputs before it runs."""

    # None for an input that could not be screened.
    slots: list[Slot | None]
    storages: set[int]
    # The arguments that are floating numbers.
    numbers: list[complex]


class _Flag(NamedTuple):
    """One screened output. It is kept as a plain tuple unless it is not finite."""

    slot: Slot
    label: int | str
    inputs: Inputs
    traits: Traits
    sighting: Sighting
    # The values that the call may make on purpose.
    may_mean: tuple[str, ...]


class Births:
    """`on_birth` asks for the next step to be checked."""

    def __init__(self, ledger: Ledger, courier: Courier, screening: Screening, on_birth: Callable[[], None]) -> None:
        self._ledger, self._courier, self._screening, self._on_birth = ledger, courier, screening, on_birth
        self._extremes, self._contents = Extremes(screening), Contents()
        self._flags: list[tuple[Any, ...]] = []
        self._step = -1
        self._named: set[Signature] = set()
        # Infinities of a backward pass. A loss scaler would excuse them, and shows itself only after that pass.
        self._overflows: list[tuple[_Flag, float]] = []
        self.has_loss_scaler = False

    def before(self, profile: Profile, traits: Traits, args: Args, kwargs: Kwargs) -> Inputs:
        """Screens the inputs that are not known yet. Runs for every call, so it is written for speed."""
        if compiler.has_compiled_code():  # its kernels write in place, unseen
            self._contents.clear()
        tensors, numbers = _read_by(profile, args, kwargs)
        slots: list[Slot | None] = []
        storages, unknown = set(), []
        for tensor in tensors:
            storages.add(storage := storage_id(tensor))
            if (slot := self._contents.find(tensor, storage)) is None:
                unknown.append(tensor)
            else:
                slots.append(slot)
        if unknown and not traits.crosses:
            with unobserved():
                slots += self._screen_inputs(unknown)
        if profile.written or (profile.returns_nothing and not profile.is_stock):
            named = profile.named(args, kwargs)
            written = [named.get(name) for name in profile.written] if profile.is_stock else named
            for storage in map(storage_id, tensors_in(written)):
                storages.add(storage)
                self._contents.forget(storage)
        return Inputs(slots, storages, numbers)

    def screen(
        self, profile: Profile, traits: Traits, args: Args, kwargs: Kwargs, result: Any, inputs: Inputs, at: Sighting
    ) -> None:
        """Screens the outputs. Runs for every call, so it is written for speed."""
        with unobserved():
            if not profile.is_stock:  # its schema may hide that it writes an argument and returns that
                for tensor in _with_storage(result):
                    self._contents.forget(storage_id(tensor))
            # Most calls give one tensor, of the same kind as the last time.
            is_usual = type(result) is Tensor and result.dtype is traits.lone_dtype and result.numel()
            for label, group in ((0, [result]),) if is_usual else self._outputs(profile, traits, args, kwargs, result):
                if (slot := self._extremes.of_group(group)) is None:
                    continue
                if traits.on_host and not self._extremes.is_finite_on_host(slot):
                    inputs.slots.extend(self._screen_inputs(_unwritten(profile, args, kwargs)))
                may_mean = _meant_by_optimizer(profile, args, group[0]) if at[2] == "optimizer" else ()
                self._flags.append((slot, label, inputs, traits, at, may_mean))
                # A kernel that we do not see, such as a Triton one, often fills what `zeros` has made.
                if inputs.slots or traits.crosses:
                    self._contents.note(group, slot, inputs.storages)
        if self._extremes.has_copies:
            self._send(ends_step=False)

    def not_screened(self, args: Args, kwargs: Kwargs) -> None:
        """For a call that may write its arguments and is not screened, such as a collective."""
        for tensor in _with_storage([args, kwargs]) if self._contents else ():
            self._contents.forget(storage_id(tensor))

    def forget(self) -> None:
        """For when calls have run that were not seen."""
        self._contents.clear()

    def flush(self) -> None:
        """Ends the step, and has its flags read when the device gets there."""
        self._contents.clear()
        self._send(ends_step=True)

    def _screen_inputs(self, tensors: list[Tensor]) -> list[Slot | None]:
        present = [tensor for tensor in tensors if tensor.numel() and not tensor._is_zerotensor()]
        values = [each for each in map(self._screening.values_of, present) if each is not None]
        slots: list[Slot | None] = [None] * (len(values) < len(present))
        for group in _groups(values) if len(values) > _FEW_INPUTS else ([each] for each in values):
            slots.append(slot := self._extremes.of_group(group))
            if slot is not None:
                self._contents.note(group, slot)
        return slots

    def _outputs(
        self, profile: Profile, traits: Traits, args: Args, kwargs: Kwargs, result: Any
    ) -> Iterable[tuple[Any, list[Tensor]]]:
        if not profile.returns_nothing:
            labelled: Any = enumerate(result) if type(result) is tuple else ((0, result),)
        else:
            labelled = [(name, value) for name, value in profile.named(args, kwargs).items() if name in profile.written]
        for label, output in labelled:
            tensors = [] if label in (traits.unscreened or ()) else tensors_in(output)
            # A copy to the host may still be on its way, so a device's call has only its own tensors screened.
            own = (tensor for tensor in tensors if tensor.is_cpu == traits.on_host)
            values = [self._screening.values_of(tensor, just_written=True) for tensor in own]
            for group in _groups([each for each in values if each is not None]):
                traits.lone_dtype = result.dtype if group[0] is result else None
                yield label, group

    def _send(self, ends_step: bool) -> None:
        if self._extremes.is_capturing_graph():
            return
        with unobserved():
            batches = self._extremes.copies()
        flags, self._flags = self._flags, []
        if batches or (ends_step and self._overflows):
            places = {batch.kind[0] for batch in batches}
            self._courier.when_copied(places, lambda: self._read(flags, batches, ends_step))

    def _read(self, flags: list[tuple[Any, ...]], batches: list[Batch], ends_step: bool) -> None:
        with unobserved():
            for batch in batches:
                if batch.kind not in self._screening.blind:
                    batch.read()
        if any(batch.non_finite for batch in batches):
            for flag in flags:
                batch, index = flag[0]
                if batch.non_finite and index in batch.non_finite:
                    self._trace(_Flag._make(flag), batch.non_finite[index][1])
        while ends_step and self._overflows:
            flag, value = self._overflows.pop(0)
            if not self.has_loss_scaler:
                self._report(flag, value)

    def _trace(self, flag: _Flag, highest: float) -> None:
        """Finds the call that made an output non-finite.

        A -inf is how masks are written, so the call that made one is named only once it has become a NaN or a +inf.
        """
        name, is_minus = family(flag.traits.signature.op), highest < math.inf
        # The caller has asked for it by passing such a number, or by dividing by a zero, as RAdam does.
        numbers = flag.inputs.numbers
        asked_for = not all(map(cmath.isfinite, numbers)) or (
            name == "div" and 0 in numbers and not math.isnan(highest)
        )
        if asked_for or flag.traits.crosses or name in kinds.LEAVES_GAPS:
            return
        # For each input that may not have been finite, the call that made its -inf, if that is known.
        sources: list[_Flag | None] = []
        for slot in flag.inputs.slots:
            if slot is None or slot[0].non_finite is None:
                sources.append(None)
            elif extremes := slot[0].non_finite.get(slot[1]):
                if not extremes[1] < math.inf:
                    return  # it has only passed a NaN or a +inf on
                sources.append(slot[0].sources.get(slot[1]))
        source = next(filter(None, sources), None) if sources else flag
        if ("nan" if math.isnan(highest) else "inf") in flag.may_mean:
            source = None
        only_moves = name in kinds.EXACT and name not in kinds.CASTS
        if is_minus:
            flag.slot[0].sources[flag.slot[1]] = None if only_moves and source is flag else source
        elif only_moves and highest == math.inf:
            pass
        elif source is None:
            if not (self.has_loss_scaler and flag.sighting[2] == "backward"):
                self._take_next_time(flag)  # only its reference can tell whether it is to blame
        elif source.sighting[2] == "backward" and (source is not flag or highest == math.inf):
            self._overflows.append((source, highest if source is flag else -math.inf))
        else:
            self._report(source, highest if source is flag else -math.inf)

    def _report(self, flag: _Flag, value: float) -> None:
        (_, step, phase, place, taken, shown), signature = flag.sighting, flag.traits.signature
        if step != self._step:
            self._step, self._named = step, set()
        # The judge of a call that was taken reports the same, except for a -inf that looks like a mask.
        if (shown and value != -math.inf) or signature in self._named or len(self._named) >= _MOST_BIRTHS:
            return
        label = f"output {flag.label}" if isinstance(flag.label, int) else flag.label
        spread = ", and a later call turns it into a NaN or +inf" if value == -math.inf else ""
        plan = "" if signature.tripped else ", so it is taken in the next step"
        message = f"{value} first appears in `{label}` of this call{spread}; its inputs were not kept{plan}"
        self._ledger.warn(
            signature.op, origin_at(place, step, phase), devices.describe(flag.traits.device), label, message
        )
        self._named.add(signature)
        self._ledger.counts["not sampled"] -= not taken
        self._take_next_time(flag)

    def _take_next_time(self, flag: _Flag) -> None:
        signature = flag.traits.signature
        signature.urgent = flag.sighting[0]
        if not signature.tripped:
            signature.tripped = True
            self._on_birth()


def _read_by(profile: Profile, args: Args, kwargs: Kwargs) -> tuple[list[Tensor], list[complex]]:
    """Returns the floating tensors that the call reads, and the floating numbers among its arguments."""
    values = [*args[1:]] if profile.ignores_first_argument else [*args]
    if kwargs:
        values += [value for name, value in kwargs.items() if not (profile.is_stock and name in profile.written)]
    tensors, numbers = [], []
    for value in values:
        kind = type(value)
        if kind is int or value is None:
            continue
        if kind is list:
            values += value
        elif kind is float or kind is complex:
            numbers.append(value)
        elif isinstance(value, Tensor) and (value.dtype.is_floating_point or value.dtype.is_complex):
            tensors.append(value)
    return tensors, numbers


def _meant_by_optimizer(profile: Profile, args: Args, output: Tensor) -> tuple[str, ...]:
    """A capturable optimizer keeps its scalars in tensors, computes both sides of each branch, and divides by zeros."""
    if not output.dim() and family(profile.name) in _PARTIAL:
        return "nan", "inf"
    divisors = tensors_in(args[1:2]) if family(profile.name) == "div" else ()
    return ("inf",) if divisors and not divisors[0].dim() else ()


def _unwritten(profile: Profile, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """Returns the inputs that the call has left as they were. NumPy may have written one since it was screened."""
    named = profile.named(args, kwargs)
    written = {*map(storage_id, _with_storage([named.get(name) for name in profile.written]))}
    return [tensor for tensor in _read_by(profile, args, kwargs)[0] if storage_id(tensor) not in written]


def _with_storage(values: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(values) if tensor.layout is torch.strided and not tensor._is_zerotensor()]


def _groups(tensors: list[Tensor]) -> Iterable[list[Tensor]]:
    groups: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype, tensor.dim() == 0), []).append(tensor)
    return groups.values()
