"""Chooses the slices of an attention call, and copies its dropout mask."""

import logging
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from msprobe_lite.bench_functions.attention import KEPT_WEIGHTS
from msprobe_lite.bench_functions.results import NotModelled
from msprobe_lite.capture import devices
from msprobe_lite.capture.snapshot.dropout_mask import MaskRecovery
from msprobe_lite.capture.snapshot.host_copy import HostCopy
from msprobe_lite.capture.snapshot.sliced import SlicerShare
from msprobe_lite.operators.attention.traits import Attention
from msprobe_lite.operators.schema import Arguments, Overload
from msprobe_lite.operators.slicing.arguments import BoundArguments, schema_info
from msprobe_lite.operators.slicing.plan import Indices, NotSliceable
from msprobe_lite.operators.slicing.slicer import Slicer, position_count, slicers_for
from msprobe_lite.records.call import Call
from msprobe_lite.util.text import first_line

log = logging.getLogger(__name__)

# How many elements of the queries' tensors a slice of key columns may hold. Under a causal mask, an earlier column
# needs more. The first capture of a signature takes the first limit, and a later one draws its limit.
_COLUMN_LIMITS = (3 << 21, 1 << 20, *[1 << 17] * 6)
_MAX_SCREENED_BYTES = 8 << 20
# The operator has not validated its arguments, or the device has no backward kernel for them, or no memory.
_DECLINED = (
    NotSliceable,
    NotModelled,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    ArithmeticError,
)


class AttentionCall:
    """One call of an attention operator, from before it runs until its copies are complete."""

    def __init__(self, traits: Attention, op: Overload, arguments: Arguments) -> None:
        self._traits, self._op = traits, op
        self._masks: list[HostCopy] = []
        self._has_dropout = bool(arguments.get("dropout_p")) or arguments.get("keep_prob", 1) < 1
        # How many attention weights the call computes, or 0 if its arguments are invalid.
        self.weights: int = _unless_declined(lambda: traits.weight_count(self._bound(arguments))) or 0

    @property
    def nbytes(self) -> int:
        """The size of the masks that have been copied."""
        return sum(mask.nbytes for mask in self._masks)

    def choose_slicers(
        self, arguments: Arguments, slice_bytes: int, max_bytes: int, rng: random.Random, *, first_capture: bool
    ) -> list[SlicerShare]:
        """Return the slicers, each with its share of `slice_bytes`. The list is empty if none fits in `max_bytes`.

        The keys of one head may exceed `slice_bytes`. So that long sequences are checked as often as short ones, the
        first sequence is drawn whatever its size. Others are added while there is room.
        """
        rule = self._traits.slicing_by_token(_COLUMN_LIMITS[0] if first_capture else rng.choice(_COLUMN_LIMITS))
        count, spent = position_count(rule, self._op, arguments), 0
        chosen: list[Slicer] = []
        for position in dict.fromkeys([rng.randrange(count), count - 1, 0, rng.randrange(count)]):
            slicers = slicers_for(rule, self._op, arguments, position)
            smallest = sum(slicer.min_bytes for slicer in slicers)
            if spent + smallest <= (slice_bytes if chosen else max_bytes):
                chosen, spent = chosen + slicers, spent + smallest
            if spent >= slice_bytes:
                break
        spare = max(0, slice_bytes - spent) // max(1, len(chosen))
        return [(slicer, slicer.min_bytes + spare) for slicer in chosen]

    def may_screen(self, slice_bytes: int) -> bool:
        """Return whether a screen may add slices. Each costs as much again, and with dropout a run of the kernel."""
        return slice_bytes <= _MAX_SCREENED_BYTES and not self._has_dropout

    def copy_masks(self, arguments: Arguments, result: Any, slices: list[Indices], *, blocking: bool) -> None:
        """Recover and copy the dropout mask of each slice. If that is impossible, the call is sent without a mask."""
        hidden_mask = self._traits.hidden_mask

        def copy() -> list[HostCopy]:
            assert hidden_mask is not None
            with torch.no_grad():
                recovery = MaskRecovery(hidden_mask.probe(self._bound(arguments), result))
                return [HostCopy(recovery.kept_weights(indices), -1, blocking=blocking) for indices in slices]

        if hidden_mask and self._has_dropout:
            self._masks = _unless_declined(copy) or []

    def with_masks(self, call: Call) -> Call:
        """Return the call with each mask as a further argument. The device must have made the copies."""
        if not self._masks:
            return call
        masks = [{KEPT_WEIGHTS: mask.snapshot} for mask in self._masks]
        if not call.slices:
            return replace(call, arguments=call.arguments | masks[0])
        pairs = zip(call.slices, masks, strict=False)
        return replace(call, slices=tuple(replace(each, arguments=each.arguments | mask) for each, mask in pairs))

    def _bound(self, arguments: Arguments) -> BoundArguments:
        return BoundArguments(schema_info(self._op), arguments)


def _unless_declined(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except _DECLINED as error:
        if devices.must_reach_user(error):
            raise
        log.debug("attention is captured without its weight count or its dropout mask: %s", first_line(error))
        return None
