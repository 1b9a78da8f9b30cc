"""Copies a few slices of a large call: some chosen before it runs, and some found by a screen afterwards."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.snapshot import outliers
from msprobe_lite.capture.snapshot.layouts import ArgumentLayouts, layouts_of
from msprobe_lite.capture.snapshot.slice_copy import SliceCopy
from msprobe_lite.capture.snapshot.slice_copy import rotating_indices as rotating_indices
from msprobe_lite.capture.snapshot.whole import CallTooLarge
from msprobe_lite.capture.torch_compat.state import storage_id
from msprobe_lite.operators.matmul_operands import MatmulOperands
from msprobe_lite.operators.schema import Arguments, Overload
from msprobe_lite.operators.slicing.budget import rotating_spans
from msprobe_lite.operators.slicing.plan import Indices, SliceRule
from msprobe_lite.operators.slicing.slicer import Slicer, position_count, slicers_for
from msprobe_lite.records.call import Call
from msprobe_lite.records.tree import leaves, tensors_in

# A slicer, and the target size of its slice in bytes.
SlicerShare = tuple[Slicer, int]

# How many positions of a list are sliced: the first, the last, and random others.
_POSITIONS = 4
# How many of the others are tried, since some may be too large.
_TRIED_POSITIONS = 16
# A slice that would miss faults at its target size may grow to this many times that size, and to this many bytes.
_MAX_GROWTH, _MAX_GROWN_BYTES = 16, 2 << 20


class Screens(NamedTuple):
    """Which screens search the outputs for further slices. A matmul is always screened by its row sums."""

    # Returns the operands of each output that is a matmul, given the arguments.
    matmul_operands: Callable[[Arguments], Sequence[MatmulOperands]]
    # Whether any other output is searched for a NaN or its largest magnitude.
    extremes: bool
    # Receives an exception from a screen, and the slices so far are kept. Without it, the exception is raised.
    on_error: Callable[[Exception], None] | None = None


def choose_slicers(
    rule: SliceRule | None, op: Overload, arguments: Arguments, slice_bytes: int, max_bytes: int, rng: random.Random
) -> list[SlicerShare]:
    """Return the slicers for a call, each with its share of `slice_bytes`.

    If no slice fits in `slice_bytes`, only the smallest is chosen. The list is empty if that one exceeds `max_bytes`,
    or if there is no rule.
    """
    count = position_count(rule, op, arguments)
    inner = rng.sample(range(1, count - 1), min(count - 2, _TRIED_POSITIONS)) if count > 2 else []
    position_bytes = slice_bytes // min(count, _POSITIONS)
    fitting, oversized = [], []
    for position in dict.fromkeys([0, count - 1, *inner]):
        slicers = slicers_for(rule, op, arguments, position)
        smallest = sum([slicer.min_bytes for slicer in slicers])
        shares = [(slicer, position_bytes // len(slicers)) for slicer in slicers]
        if slicers and smallest <= slice_bytes:
            fitting.append(shares)
            if len(fitting) == _POSITIONS:
                break
        elif slicers and smallest <= max_bytes:
            oversized.append((smallest, shares))
    if fitting:
        return [share for shares in fitting for share in shares]
    return min(oversized, key=lambda pair: pair[0])[1] if oversized else []


class SlicedSnapshot:
    """Copies slices of a call, and never waits for the device. The caller must disable dispatch modes.

    Args:
        slicers: What `choose_slicers` returned. Each gives one slice now, so create this before the call.
        arguments: The arguments by name.
        max_bytes: More than this raises `CallTooLarge`.
        rng: Picks the indices of the slices.
        device: The device that runs the call.
    """

    def __init__(
        self,
        slicers: list[SlicerShare],
        arguments: Arguments,
        max_bytes: int,
        rng: random.Random,
        device: torch.device,
    ) -> None:
        self._slicers, self._arguments, self._max_bytes, self._device = slicers, arguments, max_bytes, device
        self._planned: list[SliceCopy] = []
        self._screened: list[SliceCopy] = []
        for slicer, slice_bytes in slicers:
            limit = min(_MAX_GROWTH * slice_bytes, _MAX_GROWN_BYTES, max_bytes // (2 * len(slicers)))
            counts = slicer.counts_near(slice_bytes, limit)
            spans = {
                axis: rotating_spans(length, counts[axis], rng.getrandbits(48))
                for axis, length in slicer.axes.items()
                if counts[axis] < length
            }
            self._planned.append(SliceCopy(slicer, arguments, spans, max_bytes, device))
        self._layouts = ArgumentLayouts(arguments, [slicer for slicer, _ in slicers], max_bytes)
        # Whether a screen has searched the only output, so that a slice holds a NaN if there is one.
        self.shows_any_nan = False

    @property
    def nbytes(self) -> int:
        """The bytes that have been copied so far."""
        return self._layouts.nbytes + sum([each.nbytes for each in self._planned + self._screened])

    @property
    def slice_indices(self) -> list[Indices]:
        """The indices of each slice on the device, derived axes included. After `copy_outputs`, it has every slice."""
        return [each.indices for each in self._planned + self._screened]

    def copy_outputs(self, result: Any, screens: Screens | None = None) -> None:
        """Copy the slices of the result, add those that the screens find, and release the call's tensors.

        Pass `screens` only if the call has left its inputs as they were.
        """
        slicers, arguments, self._slicers, self._arguments = self._slicers, self._arguments, [], {}
        for each in self._planned:
            each.copy_outputs(arguments, result)
        if self.nbytes > self._max_bytes:
            raise CallTooLarge(self._max_bytes)
        self._result = layouts_of(result)
        # An index into an output of the wrong shape may be out of range for the inputs.
        if screens is None or not all(each.has_expected_shapes for each in self._planned):
            return
        try:
            self._run_screens(screens, slicers, arguments, result)
        except CallTooLarge:
            pass
        except Exception as error:
            if screens.on_error is None:
                raise
            screens.on_error(error)

    def to_call(self, call: Call) -> Call:
        """Return the call with its slices, and with the layouts of its full tensors."""
        slices = [each.to_slice() for each in (*self._planned, *self._screened)]
        # After a write that the schema does not declare, a screen has gathered other inputs than the call was given.
        if any(each.mutated.keys() - {"out"} for each in slices):
            slices = slices[: len(self._planned)]
        return replace(call, result=self._result, slices=tuple(slices), full_arguments=self._layouts.to_arguments())

    def _run_screens(self, screens: Screens, slicers: list[SlicerShare], arguments: Arguments, result: Any) -> None:
        matmuls = screens.matmul_operands(arguments)
        if not (matmuls or screens.extremes) or _out_aliases_an_input(arguments):
            return
        outputs = [value for _, value in leaves(result)]
        for slicer, slice_bytes in slicers:
            position = next((n for n, output in enumerate(outputs) if _can_locate_in(slicer, n, output)), None)
            if position is None or not devices.can_screen(outputs[position]):
                continue
            output = outputs[position]
            if position < len(matmuls) and _has_matmul_shape(output, matmuls[position].left, matmuls[position].right):
                found = outliers.find_matmul_outliers(output, matmuls[position])
            elif screens.extremes:
                found = outliers.find_extreme(output)
            else:
                continue
            indices = self._slice_indices(slicer, position, found, slice_bytes)
            copy = SliceCopy(slicer, arguments, indices, self._max_bytes, self._device)
            copy.copy_outputs(arguments, result, gather_again=False)
            self._screened.append(copy)
            self.shows_any_nan = len(outputs) == 1

    def _slice_indices(
        self, slicer: Slicer, position: int, found: outliers.OutlierIndices, slice_bytes: int
    ) -> dict[str, Tensor]:
        """Convert indices into an output to indices on the slicer's axes, as many as fit in twice `slice_bytes`."""
        indices = {}
        for dim, sliced in enumerate(slicer.origin_of(f"output {position}")[1]):
            if sliced and sliced[0] in slicer.axes:
                axis, block = sliced
                indices[axis] = found[dim] if block == 1 else found[dim][:1] // block
        for axis in slicer.axes.keys() - indices:
            indices[axis] = torch.zeros(1, dtype=torch.long, device=self._device)

        def nbytes(count: int) -> int:
            return slicer.nbytes({axis: min(len(index), count) for axis, index in indices.items()})

        count = max(map(len, indices.values()), default=1)
        while count > 1 and nbytes(count) > 2 * slice_bytes:
            count //= 2
        return {axis: index[:count] for axis, index in indices.items()}


def _out_aliases_an_input(arguments: Arguments) -> bool:
    outs = set(map(storage_id, tensors_in(arguments.get("out"))))
    return bool(outs) and not outs.isdisjoint(map(storage_id, tensors_in(arguments | {"out": None})))


def _can_locate_in(slicer: Slicer, position: int, output: Any) -> bool:
    """Return whether the output can be screened, and whether an index into it selects a slice."""
    is_float = isinstance(output, Tensor) and output.is_floating_point() and output.element_size() > 1
    label, axes = slicer.origin_of(f"output {position}")
    return is_float and output.numel() > 1 and label == f"output {position}" and any(axes) and len(axes) <= output.dim()


def _has_matmul_shape(output: Tensor, left: Tensor, right: Tensor) -> bool:
    batch = max(left.shape[:-2], right.shape[:-2], key=len)
    return output.shape == (*batch, left.shape[-2], right.shape[-1])
