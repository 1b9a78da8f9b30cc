"""Copies one call to the host: decides between a whole copy and slices, and fills in the tensors of its `Call`."""

import contextlib
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.devices import CPU
from msprobe_lite.capture.kernel import Kernel
from msprobe_lite.capture.snapshot.attention import AttentionCall
from msprobe_lite.capture.snapshot.host_copy import HostCopy, resolve_copies, stored_bytes
from msprobe_lite.capture.snapshot.late import LateSnapshot
from msprobe_lite.capture.snapshot.layouts import layouts_of
from msprobe_lite.capture.snapshot.rng import MAX_DRAW_BYTES, RngHistory, generator_state
from msprobe_lite.capture.snapshot.sliced import Screens, SlicedSnapshot, SlicerShare, choose_slicers
from msprobe_lite.capture.snapshot.whole import MAX_CALL_BYTES, WholeSnapshot
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.errors import NotCapturable
from msprobe_lite.operators.schema import Arguments, Overload, with_defaults
from msprobe_lite.records.call import Call
from msprobe_lite.records.codec.call import is_plain_value
from msprobe_lite.records.tree import leaves, tensors_in

# The first draw of a signature is kept at length. The start of a later draw is enough to search for it in there.
_DRAW_START_BYTES = 1 << 16
# Attention with more weights than this is sliced even without a budget, because no worker could check it whole.
_MAX_WHOLE_WEIGHTS = 1 << 27
# So is a call with larger caches than this, because it uses only a few of their blocks.
_MAX_WHOLE_CACHE_BYTES = 8 << 20
_UNBUDGETED_SLICE_BYTES = 8 << 20
_ENUM_TYPE = re.compile("ScalarType|Layout|MemoryFormat")


@dataclass(frozen=True, kw_only=True)
class SliceBudget:
    """When a call is sliced, and how large its slices may be.

    Attributes:
        threshold: A call of more bytes is sliced, if its operator has a slicing rule. So is attention of more weights.
        slice_bytes: The target size of all slices together.
        max_bytes: Slices that are larger than this together raise `CallTooLarge`.
        rng: Picks the slices.
        expect_small: The outputs are known to be small, so no slices are planned if the inputs are small too.
        per_slicer: The threshold applies to each slicer, such as one position of a foreach call, and not to their sum.
    """

    threshold: int
    slice_bytes: int
    max_bytes: int
    rng: random.Random
    expect_small: bool = False
    per_slicer: bool = True


class CallSnapshot:
    """Copies the inputs of a call before it runs, and its outputs afterwards.

    It never runs the call, so anything that has a before and an after can be captured with it.

    Args:
        call: The record to fill in, with its name, origin and device.
        arguments: The arguments by name. They are copied now.
        kernel: What is called, or None for a Python function. Only a kernel with a schema is sliced.
        device: The device that runs the call.
        max_bytes: The limit for a whole copy. The default is `MAX_CALL_BYTES`.
        blocking: If False, a whole copy is only queued on the device. Slices for a budget are always only queued.
        slicing: When to slice. With None, only very long attention and calls with large caches are sliced.
        rng_history: If given, a random call is sent with the previous draw of its generator.
        first_capture: No call of this signature was captured before. Then more of a draw is kept, and a sliced
            output is screened for extreme values.

    Raises:
        NotCapturable: The call is too large, or has an argument that cannot be stored. `copy_outputs` may raise it too.
        NotSliceable: The slicing rule does not fit the arguments.

    Example:
        snapshot = CallSnapshot(Call("aten.mm.default"), {"self": a, "mat2": b})
        call = snapshot.finish(torch.mm(a, b))
    """

    def __init__(
        self,
        call: Call,
        arguments: Arguments,
        *,
        kernel: Kernel | None = None,
        device: torch.device = CPU,
        max_bytes: int | None = None,
        blocking: bool = True,
        slicing: SliceBudget | None = None,
        rng_history: RngHistory | None = None,
        first_capture: bool = True,
    ) -> None:
        self._call = attach_defaults(call, kernel, arguments) if kernel else call
        self._arguments, self._kernel, self._device = arguments, kernel, device
        self._rng_history, self._first_capture = rng_history, first_capture
        # The generator's state before and after the call, if its draws are tracked.
        self._rng_states: list[bytes] = []
        self._draw_start: HostCopy | None = None
        self._draw_bytes = 0
        # The devices that must have made the copies before `to_call`. Set by `copy_outputs`.
        self.devices: set[torch.device] = set()
        # What to pass as `SliceBudget.expect_small` for the next call of the same signature.
        self.is_small = slicing is not None and slicing.expect_small
        self._copy: WholeSnapshot | SlicedSnapshot | LateSnapshot
        self._attention: AttentionCall | None = None
        self._blocking = blocking
        with no_modes():
            if kernel and kernel.op is not None and kernel.spec.attention:
                self._attention = AttentionCall(kernel.spec.attention, kernel.op, arguments)
            slicing = slicing or self._budget_if_too_large(max_bytes)
            if slicing and (late := LateSnapshot.if_needed(kernel, arguments, slicing.max_bytes, slicing.rng)):
                self._copy = late
            elif slicing and (slicers := self._choose_slicers(slicing)):
                self._copy = SlicedSnapshot(slicers, arguments, slicing.max_bytes, slicing.rng, device)
                self._draw_bytes = min(MAX_DRAW_BYTES, slicing.max_bytes // 4) if first_capture else _DRAW_START_BYTES
            else:
                written = kernel.written if kernel else ()
                self._copy = WholeSnapshot(arguments, written, max_bytes=max_bytes, blocking=blocking)
            self._read_rng_state()

    @property
    def nbytes(self) -> int:
        """The bytes that have been copied so far."""
        extras = self._draw_start or self._attention
        return self._copy.nbytes + (extras.nbytes if extras else 0)

    @property
    def is_sliced(self) -> bool:
        """Whether only slices of the call are copied."""
        return isinstance(self._copy, SlicedSnapshot)

    @property
    def shows_any_nan(self) -> bool:
        """Whether the copy is certain to hold a NaN if the result has one."""
        return isinstance(self._copy, WholeSnapshot) or self._copy.shows_any_nan

    @property
    def wants_next_draw(self) -> bool:
        """Whether the next call of this signature should be captured too.

        Only two draws in a row can show that a generator advances too little.
        """
        return bool(self._rng_states) and self._draw_position is not None and self._first_capture

    def copy_outputs(
        self,
        result: Any,
        *,
        suspect: bool = False,
        screens: bool = True,
        on_error: Callable[[Exception], None] | None = None,
    ) -> None:
        """Copy the result and the arguments that may have changed, and release the call's tensors.

        Args:
            result: What the call returned.
            suspect: This signature has had a wrong or non-finite result, so a sliced output is screened for extremes.
            screens: If False, no screen searches a sliced output.
            on_error: Receives an exception from a screen, and the other slices are kept. Without it, this raises.
        """
        with no_modes():
            self.devices = {tensor.device for tensor in tensors_in([self._arguments, result])}
            if isinstance(self._copy, SlicedSnapshot):
                self._copy.copy_outputs(result, self._screens(suspect, on_error) if screens else None)
                draw = self._draw_in(result)
                if isinstance(draw, Tensor) and draw.is_contiguous():
                    start = draw.view(-1)[: self._draw_bytes // draw.element_size()]
                    self._draw_start = HostCopy(start, blocking=False)
            else:
                self._copy.copy_outputs(result)
            if self._attention:
                self._copy_masks(self._attention, result)
            self._read_rng_state()
        self._arguments = {}

    def to_call(self) -> Call:
        """Return the call with its tensors. Any thread may call this, once the devices have made the copies."""
        with no_modes():
            call = self._copy.to_call(self._call)
            call = self._attention.with_masks(call) if self._attention else call
            if self._rng_history is None or self._kernel is None or len(self._rng_states) < 2:
                return call
            call = replace(call, generator_states=tuple(self._rng_states))
            draw = resolve_copies(self._draw_start) if self.is_sliced else self._draw_in(call.result)
            if draw is None:
                return call
            previous = self._rng_history.record(self._kernel.spec.name, draw, *self._rng_states)
        return replace(call, previous_draw=previous, draw_start=draw if previous and self.is_sliced else None)

    def finish(self, result: Any) -> Call:
        """Copy the outputs, wait for the device, and return the call with its tensors."""
        devices.synchronize_stream(self._device)  # a transfer to the host may still be filling the result
        self.copy_outputs(result)
        devices.synchronize_stream(self._device)
        return self.to_call()

    def _budget_if_too_large(self, max_bytes: int | None) -> SliceBudget | None:
        """Return a budget for a call that is sliced even without one: very long attention, or one with large caches."""
        paging = self._kernel.spec.paging if self._kernel else None
        caches = tensors_in([self._arguments.get(name) for name in paging.caches]) if paging else []
        if paging and sum(map(stored_bytes, caches)) > _MAX_WHOLE_CACHE_BYTES and paging.applies(self._arguments):
            threshold = _MAX_WHOLE_CACHE_BYTES
        elif self._attention and self._attention.weights > _MAX_WHOLE_WEIGHTS:
            threshold = _MAX_WHOLE_WEIGHTS
        else:
            return None
        return SliceBudget(
            threshold=threshold,
            slice_bytes=_UNBUDGETED_SLICE_BYTES,
            max_bytes=MAX_CALL_BYTES if max_bytes is None else max_bytes,
            rng=random.Random(f"{self._call.signature} {self._call.origin}"),
        )

    def _choose_slicers(self, budget: SliceBudget) -> list[SlicerShare]:
        """Return the slicers to use, or an empty list to copy the call whole."""
        if self._kernel is None or self._kernel.op is None:
            return []
        tensors = tensors_in(self._arguments)
        if any(map(Tensor.is_conj, tensors)) or any(map(Tensor.is_neg, tensors)):
            return []  # inside a dispatch mode, a gather would ignore these bits
        inputs_fit = all(total <= budget.threshold for total in accumulate(map(stored_bytes, tensors)))
        inputs_fit &= self._attention is None or self._attention.weights <= budget.threshold
        if inputs_fit and budget.expect_small:
            return []
        limits = (budget.slice_bytes, budget.max_bytes, budget.rng)
        if self._attention:
            slicers = self._attention.choose_slicers(self._arguments, *limits, first_capture=self._first_capture)
        else:
            slicers = choose_slicers(self._kernel.spec.slicing, self._kernel.op, self._arguments, *limits)
        full_sizes = [slicer.nbytes({}) for slicer, _ in slicers] if inputs_fit else []
        full_size = max(full_sizes, default=0) if budget.per_slicer else sum(full_sizes)
        self.is_small = inputs_fit and full_size <= budget.threshold
        return [] if self.is_small else slicers

    def _screens(self, suspect: bool, on_error: Callable[[Exception], None] | None) -> Screens | None:
        """Return the screens to run. They gather inputs after the call, so there are none if it overwrites an input."""
        kernel = self._kernel
        if kernel is None or not kernel.written <= kernel.write_only:
            return None
        if self._attention and not self._attention.may_screen(self._copy.nbytes):
            return None
        return Screens(kernel.spec.matmul_operands, suspect or self._first_capture, on_error)

    def _copy_masks(self, attention: AttentionCall, result: Any) -> None:
        slices = self._copy.slice_indices if isinstance(self._copy, SlicedSnapshot) else [{}]
        attention.copy_masks(self._arguments, result, slices, blocking=self._blocking)
        if self._blocking and self.is_sliced:  # the caller may have expected a whole copy, which is complete now
            devices.synchronize_stream(self._device)

    def _read_rng_state(self) -> None:
        is_tracked = self._rng_history is not None and self._kernel is not None and self._kernel.spec.draw is not None
        if is_tracked and (state := generator_state(self._device, self._arguments)) is not None:
            self._rng_states.append(state)

    @property
    def _draw_position(self) -> int | None:
        return self._kernel.spec.tracked_draw if self._kernel else None

    def _draw_in(self, result: Any) -> Any:
        """Return the output that holds the random numbers, or None if they are not tracked."""
        if not self._rng_states or self._draw_position is None:
            return None
        return [value for _, value in leaves(result)][self._draw_position]


def attach_copies(call: Call, arguments: Arguments, result: Any) -> Call:
    """Return the call with tensors that its source has gathered itself, such as the samples of a collective.

    Each `HostCopy` among them becomes a snapshot, so the device must have made it. Other values stay as they are.
    """
    with no_modes():
        return replace(call, arguments=resolve_copies(arguments), result=resolve_copies(result))


def attach_layouts(call: Call, arguments: Arguments, result: Any) -> Call:
    """Return a call whose values are not sent with the layouts of its tensors, if they can be stored."""
    with contextlib.suppress(NotCapturable), no_modes():
        # A subclass may run another operator than the one that was called.
        if all(type(each).__torch_dispatch__ is Tensor.__torch_dispatch__ for each in tensors_in([arguments, result])):
            return replace(call, full_arguments=layouts_of(arguments), result=layouts_of(result))
    return call


def attach_defaults(call: Call, kernel: Kernel, arguments: Arguments) -> Call:
    """Return the call with the schema's defaults for the arguments that were left out, unless it is an aten call.

    The defaults differ between releases, and the checking host may have another release or none.
    """
    if kernel.is_aten or kernel.op is None:
        return call
    defaults = {name: value for name, value in _storable_defaults(kernel.op).items() if name not in arguments}
    return replace(call, defaults=defaults)


@cache
def _storable_defaults(op: Overload) -> dict[str, Any]:
    # A schema gives an enum's default as a bare int, and None or [] where the kernel chooses.
    enums = {each.name for each in op._schema.arguments if _ENUM_TYPE.search(str(each.real_type))}
    return {
        name: value
        for name, value in with_defaults(op, {}).items()
        if name not in enums and value not in (None, []) and all(is_plain_value(item) for _, item in leaves(value))
    }
