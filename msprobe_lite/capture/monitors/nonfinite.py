"""Screens every output of a checked step, and reports the calls in which a NaN or an infinity first appears.

A call is reported only if its inputs are known to have been finite. Most inputs are earlier outputs of the same step.
The others, such as weights, optimizer state and the batch, are screened once, just before their first use.
"""

import cmath
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.context.location import Location, origin_at
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.monitors.min_max import MinMaxBuffers, Slot, SlotBatch, SlotIndex
from msprobe_lite.capture.monitors.screen_support import ScreenSupport
from msprobe_lite.capture.sampling.sampler import SignatureStats
from msprobe_lite.capture.snapshot.copy_queue import CopyQueue
from msprobe_lite.capture.snapshot.swapped_memory import SwappedMemory
from msprobe_lite.capture.stats import CaptureStats
from msprobe_lite.capture.torch_compat import compiler
from msprobe_lite.capture.torch_compat.state import no_modes, storage_id
from msprobe_lite.operators.schema import Arguments, with_defaults
from msprobe_lite.operators.spec import OpFlag, OpKind
from msprobe_lite.records.metadata import Phase
from msprobe_lite.records.tree import tensors_in

# More would only repeat the same fault.
_MAX_SOURCES_PER_STEP = 8
# Up to this many inputs of one call are screened one by one, and more as a group.
_MAX_SEPARATE_INPUTS = 4

# The call's site, step, phase and location; whether it was captured; and whether that snapshot shows any NaN that the
# call made. A plain tuple, since one is made for every call.
CallContext = tuple[int, int, Phase, Location, bool, bool]


class ScreenPlan:
    """How the calls of one signature are screened. Only `NonFiniteMonitor` reads or changes it.

    Args:
        kernel: What is called.
        signature: Passed to `on_suspect`.
        arguments: Those of the first call, by name. They are not kept.
        device: The device that runs the calls.
        has_data: False for meta and fake tensors.
        is_transfer: The call copies between the host and the device, so it may be unfinished when it returns.
    """

    __slots__ = ("device", "is_on", "is_transfer", "kernel", "on_host", "output_dtype", "signature", "unscreened")

    def __init__(
        self,
        kernel: Kernel,
        signature: SignatureStats,
        arguments: Arguments,
        device: torch.device,
        *,
        has_data: bool,
        is_transfer: bool,
    ) -> None:
        self.kernel, self.signature, self.device, self.is_transfer = kernel, signature, device, is_transfer
        self.on_host = device.type == "cpu"
        is_dense = all(tensor.layout == torch.strided and not tensor.is_nested for tensor in tensors_in(arguments))
        self.is_on = has_data and is_dense and not kernel.communicates
        # The positions of the outputs that are left out, since the kernel may not write all of their elements.
        self.unscreened: set[int] = set()
        if self.is_on:
            complete = arguments if kernel.op is None else with_defaults(kernel.op, arguments)
            self.unscreened = kernel.spec.unscreened_outputs(complete)
        # The dtype of the last result, if that was a single tensor that could be reduced directly.
        self.output_dtype: torch.dtype | None = None


class ScreenedInputs(NamedTuple):
    """What is known of a call's floating-point inputs before it runs."""

    # None for an input that could not be screened.
    slots: list[Slot | None]
    # The storages that the call reads or writes.
    storages: set[int]
    # The arguments that are Python floats or complex numbers.
    scalars: list[complex]


class _Output(NamedTuple):
    """One screened output. It is kept as a plain tuple unless it turns out to be non-finite."""

    slot: Slot
    label: int | str
    inputs: ScreenedInputs
    plan: ScreenPlan
    context: CallContext
    # Which of "nan" and "inf" the call may make on purpose.
    intended: tuple[str, ...]

    @property
    def in_backward(self) -> bool:
        return self.context[2] == "backward"


class NonFiniteMonitor:
    """Finds the call in which a NaN or an infinity first appears, and sends a Warning for it.

    The minimum and maximum of each output are written to a buffer on the device, which is read later without blocking.
    If screening a call raises, that is counted as an internal error, and its signature is not screened again.

    Args:
        stats: Receives the Warnings and the internal errors.
        copy_queue: Has the buffers read once they have reached the host.
        support: Tells which devices and tensors can be screened.
        swapped_memory: Recognises the tensors on which nothing may be launched.
        on_suspect: Called with a signature and a call site that the next checked step should capture. It returns True
            the first time for each signature.

    Example:
        inputs = monitor.before(plan, args, kwargs)
        result = op(*args, **kwargs)
        if inputs is not None:
            monitor.after(plan, inputs, args, kwargs, result, context)
    """

    def __init__(
        self,
        stats: CaptureStats,
        copy_queue: CopyQueue,
        support: ScreenSupport,
        swapped_memory: SwappedMemory,
        on_suspect: Callable[[SignatureStats, int], bool],
    ) -> None:
        self._stats, self._copy_queue, self._support = stats, copy_queue, support
        self._swapped_memory, self._on_suspect = swapped_memory, on_suspect
        self._buffers, self._known = MinMaxBuffers(support), SlotIndex()
        # The fields of an `_Output`, for each one whose buffer has not been copied yet.
        self._outputs: list[tuple[Any, ...]] = []
        self._reported_step = -1
        self._reported: set[SignatureStats] = set()
        # The infinities of a backward pass. They are routine under a loss scaler, which shows only after that pass.
        self._overflows: list[tuple[_Output, float]] = []
        self._has_loss_scaler = False

    def before(self, plan: ScreenPlan, args: Args, kwargs: Kwargs) -> ScreenedInputs | None:
        """Screen the inputs that are not known yet, and return what `after` needs, or None if the call is left out.

        This runs for every call, so it is written for speed.
        """
        kernel = plan.kernel
        try:
            if plan.is_on and not (kernel.accepts_swapped_memory and self._swapped_memory.holds_any([args, kwargs])):
                return self._before(plan, args, kwargs)
        except Exception as error:
            self._turn_off(plan, error)
        self.skip(kernel, args, kwargs)
        return None

    def after(
        self, plan: ScreenPlan, inputs: ScreenedInputs, args: Args, kwargs: Kwargs, result: Any, context: CallContext
    ) -> None:
        """Screen the outputs of a call.

        This runs for every call, so it is written for speed.
        """
        try:
            with no_modes():
                if not plan.kernel.is_aten:  # its schema may not declare that it writes an argument and returns that
                    self._forget(result)
                # Most calls return one tensor, of the same dtype as the last time.
                is_usual = type(result) is Tensor and result.dtype is plan.output_dtype and result.numel()
                for label, group in ((0, [result]),) if is_usual else self._output_groups(plan, args, kwargs, result):
                    if (slot := self._buffers.reduce(group)) is None:
                        continue
                    # NumPy may have written to an input on the host since it was screened.
                    if plan.on_host and not self._buffers.is_finite_on_host(slot):
                        inputs.slots.extend(self._screen_inputs(_unwritten_inputs(plan.kernel, args, kwargs)))
                    intended = _intended_by_optimizer(plan.kernel, args, group[0]) if context[2] == "optimizer" else ()
                    self._outputs.append((slot, label, inputs, plan, context, intended))
                    # An output made from no input is not remembered: a Triton kernel often fills what `zeros` made.
                    if inputs.slots or plan.is_transfer:
                        self._known.add(group, slot, inputs.storages)
            if self._buffers.has_copies:
                self._queue_read(ends_step=False)
        except Exception as error:
            self._turn_off(plan, error)

    def skip(self, kernel: Kernel, args: Args, kwargs: Kwargs) -> None:
        """Forget the tensors that a call may write which is not screened, such as a collective."""
        if (kernel.written or not kernel.is_aten) and self._known:
            self._forget([args, kwargs])

    def invalidate(self) -> None:
        """Forget all tensors, because calls have run that the monitor did not see."""
        self._known.clear()

    def note_loss_scaler(self) -> None:
        """Treat the infinities of a backward pass as routine from now on."""
        self._has_loss_scaler = True

    def flush(self) -> None:
        """End the step, and have its buffers read once the device has copied them."""
        self._known.clear()
        self._queue_read(ends_step=True)

    def _before(self, plan: ScreenPlan, args: Args, kwargs: Kwargs) -> ScreenedInputs:
        kernel, known = plan.kernel, self._known
        if compiler.has_compiled_code():  # its kernels write in place, and we do not see them
            known.clear()
        tensors, scalars = _floating_inputs(kernel, args, kwargs)
        slots: list[Slot | None] = []
        storages, unknown = set(), []
        for tensor in tensors:
            storages.add(storage := storage_id(tensor))
            if (slot := known.find(tensor, storage)) is None:
                unknown.append(tensor)
            else:
                slots.append(slot)
        if unknown and not plan.is_transfer:
            with no_modes():
                slots += self._screen_inputs(unknown)
        if kernel.written or (kernel.returns_nothing and not kernel.is_aten):
            named = kernel.named_arguments(args, kwargs)
            written = [named.get(name) for name in kernel.written] if kernel.is_aten else named
            for storage in map(storage_id, tensors_in(written)):
                storages.add(storage)
                known.forget(storage)
        return ScreenedInputs(slots, storages, scalars)

    def _turn_off(self, plan: ScreenPlan, error: Exception) -> None:
        self._stats.internal_error(plan.kernel.name, error)
        plan.is_on = False

    def _forget(self, values: Any) -> None:
        for storage in _storages_in(values):
            self._known.forget(storage)

    def _screen_inputs(self, tensors: list[Tensor]) -> list[Slot | None]:
        """Launch the reductions, and return their slots, with a None if any tensor cannot be screened."""
        present = [tensor for tensor in tensors if tensor.numel() and not tensor._is_zerotensor()]
        values = [each for each in map(self._support.reducible, present) if each is not None]
        slots: list[Slot | None] = [None] * (len(values) < len(present))
        for group in _group_alike(values) if len(values) > _MAX_SEPARATE_INPUTS else ([each] for each in values):
            slots.append(slot := self._buffers.reduce(group))
            if slot is not None:
                self._known.add(group, slot)
        return slots

    def _output_groups(
        self, plan: ScreenPlan, args: Args, kwargs: Kwargs, result: Any
    ) -> Iterable[tuple[Any, list[Tensor]]]:
        """Yield the tensors to screen, grouped, each group with its position or the name of its written argument."""
        kernel = plan.kernel
        if kernel.returns_nothing:
            labelled: Any = [item for item in kernel.named_arguments(args, kwargs).items() if item[0] in kernel.written]
        else:
            labelled = enumerate(result) if type(result) is tuple else ((0, result),)
        for label, output in labelled:
            tensors = [] if label in plan.unscreened else tensors_in(output)
            # A copy to the host may be unfinished, so only the tensors on the call's own device are screened.
            local = (tensor for tensor in tensors if tensor.is_cpu == plan.on_host)
            values = [self._support.reducible(tensor, just_written=True) for tensor in local]
            for group in _group_alike([each for each in values if each is not None]):
                plan.output_dtype = result.dtype if group[0] is result else None
                yield label, group

    def _queue_read(self, ends_step: bool) -> None:
        if self._buffers.is_capturing_graph():
            return
        with no_modes():
            batches = self._buffers.copy_to_host()
        outputs, self._outputs = self._outputs, []
        if batches or (ends_step and self._overflows):
            sources = {batch.device for batch in batches}
            self._copy_queue.on_complete(sources, lambda: self._read(outputs, batches, ends_step))

    def _read(self, outputs: list[tuple[Any, ...]], batches: list[SlotBatch], ends_step: bool) -> None:
        with no_modes():
            for batch in batches:
                if not self._support.loses_nans(batch.device, batch.dtype):
                    batch.read()
        if any(batch.non_finite for batch in batches):
            for fields in outputs:
                if (maximum := _non_finite_maximum(fields[0])) is not None:
                    self._trace(_Output._make(fields), maximum)
        while ends_step and self._overflows:
            output, value = self._overflows.pop(0)
            if not self._has_loss_scaler:
                self._report(output, value)

    def _trace(self, output: _Output, maximum: float) -> None:
        """Find and report the call that is the source of a non-finite output.

        Masks are written with -inf, so the call that made a -inf is reported only once that has become a NaN or +inf.
        """
        maxima = [_non_finite_maximum(slot) for slot in output.inputs.slots if slot is not None]
        has_passed_it_on = any(each is not None and not each < math.inf for each in maxima)
        if has_passed_it_on or _is_expected(output, maximum):
            return
        source = _source_of(output, maximum)
        only_moves_data = output.plan.kernel.spec.kind is OpKind.EXACT
        if maximum < math.inf:  # it has a -inf, and nothing worse
            batch, index = output.slot
            batch.sources[index] = None if only_moves_data and source is output else source
        elif only_moves_data and maximum == math.inf:
            pass
        elif source is None:
            if not (self._has_loss_scaler and output.in_backward):
                self._request_capture(output)  # only a check against its reference can tell whether it is wrong
        else:
            value = maximum if source is output else -math.inf
            if source.in_backward and math.isinf(value):
                self._overflows.append((source, value))
            else:
                self._report(source, value)

    def _report(self, output: _Output, value: float) -> None:
        (_, step, phase, location, was_captured, is_in_snapshot), plan = output.context, output.plan
        if step != self._reported_step:
            self._reported_step, self._reported = step, set()
        # The check of a snapshot reports the same, except for a -inf, which looks like a mask there.
        if is_in_snapshot and value != -math.inf:
            return
        if plan.signature in self._reported or len(self._reported) >= _MAX_SOURCES_PER_STEP:
            return
        label = f"output {output.label}" if isinstance(output.label, int) else output.label
        later = ", and a later call turns it into a NaN or +inf" if value == -math.inf else ""
        next_step = ", so it is captured in the next step" if self._request_capture(output) else ""
        message = f"{value} first appears in `{label}` of this call{later}; its inputs were not kept{next_step}"
        origin, device = origin_at(location, step, phase), devices.describe(plan.device)
        self._stats.send_warning(plan.kernel.name, origin, device, label, message, was_unsampled=not was_captured)
        self._reported.add(plan.signature)

    def _request_capture(self, output: _Output) -> bool:
        return self._on_suspect(output.plan.signature, output.context[0])


def _non_finite_maximum(slot: Slot) -> float | None:
    """Return the maximum of a slot that is known to be non-finite, and otherwise None."""
    batch, index = slot
    return batch.non_finite.get(index) if batch.non_finite else None


def _is_expected(output: _Output, maximum: float) -> bool:
    """Return whether the output may be non-finite although the kernel is correct and its input tensors are finite."""
    spec, scalars = output.plan.kernel.spec, output.inputs.scalars
    divides_by_zero = spec.has(OpFlag.DIVISION) and 0 in scalars and not math.isnan(maximum)  # as RAdam does
    is_requested = divides_by_zero or not all(map(cmath.isfinite, scalars))
    return is_requested or output.plan.is_transfer or spec.has(OpFlag.UNWRITTEN_GAPS)


def _source_of(output: _Output, maximum: float) -> _Output | None:
    """Return the output itself if its inputs were finite, or else the output that made an input's -inf.

    Return None if the source is not known, or if the value is intended.
    """
    if ("nan" if math.isnan(maximum) else "inf") in output.intended:
        return None
    # One for each input that may have been non-finite.
    sources: list[_Output | None] = []
    for slot in output.inputs.slots:
        if slot is None or slot[0].non_finite is None:
            sources.append(None)
        elif slot[1] in slot[0].non_finite:
            sources.append(slot[0].sources.get(slot[1]))
    return next(filter(None, sources), None) if sources else output


def _floating_inputs(kernel: Kernel, args: Args, kwargs: Kwargs) -> tuple[list[Tensor], list[complex]]:
    """Return the floating-point tensors that the call reads, and the floating-point scalars among its arguments."""
    values = [*args[1:]] if kernel.ignores_first_argument else [*args]
    if kwargs:
        values += [value for name, value in kwargs.items() if not (kernel.is_aten and name in kernel.written)]
    tensors, scalars = [], []
    for value in values:
        kind = type(value)
        if kind is int or value is None:
            continue
        if kind is list:
            values += value
        elif kind is float or kind is complex:
            scalars.append(value)
        elif isinstance(value, Tensor) and (value.dtype.is_floating_point or value.dtype.is_complex):
            tensors.append(value)
    return tensors, scalars


def _intended_by_optimizer(kernel: Kernel, args: Args, output: Tensor) -> tuple[str, ...]:
    """Return which of "nan" and "inf" an optimizer may make on purpose with this call.

    A capturable optimizer keeps its scalars in tensors, computes both sides of each branch, and divides by zero.
    """
    if not output.dim() and kernel.spec.has(OpFlag.PARTIAL_DOMAIN):
        return "nan", "inf"
    divisors = tensors_in(args[1:2]) if kernel.spec.has(OpFlag.DIVISION) else ()
    return ("inf",) if divisors and not divisors[0].dim() else ()


def _unwritten_inputs(kernel: Kernel, args: Args, kwargs: Kwargs) -> list[Tensor]:
    named = kernel.named_arguments(args, kwargs)
    written = set(_storages_in([named.get(name) for name in kernel.written]))
    return [tensor for tensor in _floating_inputs(kernel, args, kwargs)[0] if storage_id(tensor) not in written]


def _storages_in(values: Any) -> list[int]:
    tensors = tensors_in(values)
    return [storage_id(tensor) for tensor in tensors if tensor.layout is torch.strided and not tensor._is_zerotensor()]


def _group_alike(tensors: list[Tensor]) -> Iterable[list[Tensor]]:
    """Group the tensors that one reduction can take together."""
    groups: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype, tensor.dim() == 0), []).append(tensor)
    return groups.values()
