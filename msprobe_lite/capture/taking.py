"""Takes one sampled call, whole or in pieces."""

import random
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture.cutting import Cutter, choose_cuts
from msprobe_lite.capture.draws import KEPT_BYTES, Draws, drawn_in, generator_state
from msprobe_lite.capture.profiles import Profile, Traits
from msprobe_lite.capture.selection import Selection
from msprobe_lite.capture.snapshots import Copier, stored_bytes, unobserved
from msprobe_lite.capture.staging import Staged
from msprobe_lite.operators.schemas import Overload, with_defaults
from msprobe_lite.operators.slicing import Cut
from msprobe_lite.records.call import Call, leaves, tensors_in
from msprobe_lite.records.call_codec import is_plain_value

# In bytes. The first draw of a signature is kept at length, and the next is sought in it by its start.
_START_OF_A_DRAW = 1 << 16
_ENUM = re.compile("ScalarType|Layout|MemoryFormat")


def defaults_left_out(op: Overload, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the schema's defaults for the arguments that the caller left out. They differ between releases."""
    return {name: value for name, value in _plain_defaults(op).items() if name not in arguments}


@cache
def _plain_defaults(op: Overload) -> dict[str, Any]:
    # A schema gives an enum's default as a bare int, and None or [] where the kernel chooses.
    enums = {each.name for each in op._schema.arguments if _ENUM.search(str(each.real_type))}
    return {
        name: value
        for name, value in with_defaults(op, {}).items()
        if name not in enums and value not in (None, []) and all(is_plain_value(item) for _, item in leaves(value))
    }


class Take:
    """Made before the call. Only `finished` reads what was copied, and it may run on another thread."""

    def __init__(
        self, call: Call, profile: Profile, traits: Traits, arguments: dict[str, Any], selection: Selection, room: int
    ) -> None:
        if not profile.is_stock:
            call = replace(call, defaults=defaults_left_out(profile.op, arguments))
        self._call, self._profile, self._signature, self._device = call, profile, traits.signature, traits.device
        self._arguments = arguments
        self._states: list[bytes] = []
        self._drawn: Staged | None = None
        self.devices: set[torch.device] = set()
        self._source: Copier | Cutter
        if selection.everything:
            self._source = Copier(arguments, profile.written)
        else:
            cap = min(selection.call_bytes, room)
            turn = random.Random(hash((call.signature, call.origin.rank, self._signature.visits)))
            with unobserved():
                if cuts := self._cuts(selection.piece_bytes, cap, turn):
                    self._source = Cutter(cuts, arguments, cap, turn, traits.device)
                else:
                    self._source = Copier(arguments, profile.written, limit=cap, waits=False)
            self._draw_bytes = min(KEPT_BYTES, cap // 4) if not self._signature.visits else _START_OF_A_DRAW
        self._note_generator()

    def _cuts(self, limit: int, cap: int, turn: random.Random) -> list[tuple[Cut, int]]:
        tensors = tensors_in(self._arguments)
        if any(map(Tensor.is_conj, tensors)) or any(map(Tensor.is_neg, tensors)):
            return []  # beneath a dispatch mode, a gather would not see these bits
        inputs_fit = all(total <= limit for total in accumulate(map(stored_bytes, tensors)))
        if inputs_fit and self._signature.small:
            return []
        cuts = choose_cuts(self._profile.op, self._arguments, limit, cap, turn)
        self._signature.small = inputs_fit and all(cut.nbytes({}) <= limit for cut, _ in cuts)
        return [] if self._signature.small else cuts

    @property
    def nbytes(self) -> int:
        return self._source.nbytes + (self._drawn.nbytes if self._drawn else 0)

    @property
    def wants_next_draw(self) -> bool:
        """Only two draws in a row show a generator that advances too little."""
        return bool(self._states) and not self._signature.visits

    @property
    def shows_any_nan(self) -> bool:
        return not isinstance(self._source, Cutter) or self._source.looked_for_nan

    def queue_after(
        self, result: Any, *, is_doubted: bool, on_fault: Callable[[Exception], None] | None = None
    ) -> None:
        self.devices = {tensor.device for tensor in tensors_in([self._arguments, result])}
        if isinstance(self._source, Copier):
            self._source.queue_after(result)
        else:
            screens = self._profile.written <= self._profile.only_written
            extremes = screens and (is_doubted or not self._signature.visits)
            with unobserved():
                self._source.queue_after(
                    self._call.op, result, screens_products=screens, screens_extremes=extremes, on_fault=on_fault
                )
                drawn = drawn_in(self._call.op, result) if self._states else None
                if isinstance(drawn, Tensor) and drawn.is_contiguous():
                    self._drawn = Staged(drawn.view(-1)[: self._draw_bytes // drawn.element_size()], waits=False)
        self._note_generator()
        self._arguments = {}

    def _note_generator(self) -> None:
        with unobserved():
            if (state := generator_state(self._call.op, self._device, self._arguments)) is not None:
                self._states.append(state)

    def finished(self, draws: Draws) -> Call:
        with unobserved():
            if isinstance(source := self._source, Cutter):
                call = source.finished(self._call)
                drawn = self._drawn.snapshot if self._drawn else None
            else:
                result, changed = source.outcome()
                copied = {"arguments": source.arguments, "result": result, "changed": changed}
                call = replace(self._call, **copied, trampled=source.trampled())
                drawn = drawn_in(call.op, result) if self._states else None
            if drawn is None or len(self._states) < 2:
                return call
            earlier = draws.follow(call.op, drawn, *self._states)
        return replace(call, earlier_draw=earlier, start_of_draw=drawn if earlier and call.pieces else None)
