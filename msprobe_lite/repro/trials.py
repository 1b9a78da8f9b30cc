"""Shrinks a reproducer on the device: runs each set of arguments that the search proposes, and checks the result."""

import contextlib
import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture.capture_all import CaptureAllMode
from msprobe_lite.capture.devices import CPU, device_works, open_device
from msprobe_lite.compare.replay.operator import Replay
from msprobe_lite.config.command_options import ReproOptions
from msprobe_lite.errors import MsprobeError
from msprobe_lite.operators.resolve import resolve_library, resolve_recorded_operator
from msprobe_lite.operators.schema import Arguments, to_args_kwargs
from msprobe_lite.records.call import Call, DeviceName, TensorLayout, TensorSnapshot, stored_shape
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.tree import map_labeled_leaves
from msprobe_lite.repro import script_runtime
from msprobe_lite.repro.build import Reproducer, build_reproducer
from msprobe_lite.repro.expectations import CheckedCall
from msprobe_lite.repro.reproduction import Reproduction, argument_name, tensor_arguments
from msprobe_lite.repro.script_data import build_script_data
from msprobe_lite.repro.shrink import Shrinker, count_elements
from msprobe_lite.testing.injection import simulated_device
from msprobe_lite.util.memory import available_memory
from msprobe_lite.util.text import escape_controls, first_line

log = logging.getLogger(__name__)

# The error must stay this many times its bound. A call that is barely wrong convinces nobody, and half a fix passes it.
_MIN_ERROR_TO_BOUND = 3
_MAX_ITEMSIZE = 8


class CannotShrink(Exception):
    """The fault does not show on the device, or the device has stopped working. The message says which."""


def shrink_reproducer(
    reproducer: Reproducer, policy: Policy, options: ReproOptions, progress: Callable[[str], None]
) -> Reproducer:
    """Return the smallest reproducer that was found of the same kind of fault.

    Ctrl-C, or a device that stops working, ends the search with the smallest reproducer so far.

    Raises:
        CannotShrink: The original call is not wrong on the device.
        MsprobeError: The device, the library or the operator is not available.
    """
    try:
        trials = _TrialRunner(reproducer, policy, options, progress)
    except (RuntimeError, ValueError) as error:
        raise MsprobeError(str(error)) from None
    arguments = _full_arguments(reproducer)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # torch warns about unusual inputs
        if not trials.still_wrong(arguments):
            reason = trials.last_exception or f"{trials.device} gave no such wrong result; the script tries many times"
            raise CannotShrink(reason)
        try:
            Shrinker(trials.op, arguments, trials.still_wrong).shrink()
        except KeyboardInterrupt:
            log.warning("stopped; the smallest case so far is written")
        except CannotShrink as error:
            log.warning("%s; the smallest case so far is written", escape_controls(str(error)))
    before, after = (count_elements(each.call.arguments) for each in (reproducer, trials.best))
    return trials.best._replace(notes=(*trials.best.notes, f"Shrunk from {before:,} input elements to {after:,}."))


class _TrialRunner:
    """Makes the call with other arguments, in the way that the script will. The first trial is the original call.

    Attributes:
        best: The reproducer of the last trial that was still wrong.
        last_exception: Describes the exception of the last trial that raised one.
    """

    def __init__(
        self, original: Reproducer, policy: Policy, options: ReproOptions, progress: Callable[[str], None]
    ) -> None:
        self._original, self._policy, self._progress = original, policy, progress
        self._faulty_kernels = simulated_device(options.simulate, options.fault)
        advice = "shrink where the device is, or name one with --device"
        self.device = open_device(options.device or original.call.device.type, advice)
        self._library = resolve_library(options.library) if options.library else contextlib.nullcontext
        self.op = resolve_recorded_operator(original.call.op)
        self.best, self.last_exception = original, ""
        self._memory, self._count = available_memory() // 2, 0
        script_runtime.set_reduced_precision(self.device, *original.data["reduced"])

    def still_wrong(self, arguments: Arguments) -> bool:
        """Return whether the call clearly has the same kind of fault with these arguments, and if so update `best`."""
        self._count += 1
        is_first, elements = self._count == 1, count_elements(self.best.call.arguments)
        self._progress(f"trial {self._count}: {elements:,} input elements; Ctrl-C keeps these")
        call = replace(self._original.call, arguments=arguments, result=None, mutated={})
        try:
            if not is_first and _has_indices(call):
                # An index out of range can leave a device unusable, so let the CPU refuse it first.
                Replay(call, CPU).fp64  # noqa: B018
            captured = self._run_on_device(call)
        except Exception as error:
            self.last_exception = f"the call raised {type(error).__name__}: {first_line(error)}"
            if not device_works(self.device):  # every later trial would look wrong
                raise CannotShrink(f"{self.device} stopped working when {self.last_exception}") from None
            return False
        try:
            reproducer = build_reproducer(captured, self._policy)
        except MsprobeError:
            return False
        # A smaller call that is wrong in another way may be one that no kernel has to get right.
        if _failure_kinds(reproducer.checked).isdisjoint(_failure_kinds(self._original.checked)):
            return False
        least_ratio = min(_error_to_bound(self._original.checked) / 2, _MIN_ERROR_TO_BOUND)
        if not is_first and _error_to_bound(reproducer.checked) < least_ratio:
            return False
        self.best = reproducer
        return True

    def _run_on_device(self, call: Call) -> Call:
        """Make the call with the script's own functions, and return it as it was captured."""
        captured: list[Call] = []
        largest = max(count_elements(call.arguments), 1) * _MAX_ITEMSIZE
        mode = CaptureAllMode(captured.append, call.origin, self.device, self._memory, largest)

        def make_call(tensors: dict[str, Tensor], device: torch.device) -> Any:
            def on_device(label: str, value: Any) -> Any:
                if isinstance(value, TensorSnapshot):
                    tensor = tensors[label].conj() if value.conj else tensors[label]
                    return tensor._neg_view() if value.neg else tensor
                if isinstance(value, DeviceName):
                    return device if value.type == call.device.type else CPU
                return value

            with self._library():
                return mode.capture(self.op, *to_args_kwargs(self.op, map_labeled_leaves(on_device, call.arguments)))

        data = build_script_data(Reproduction(call))
        storages = script_runtime.host_storages(data)
        run = script_runtime.in_backward(make_call) if call.origin.phase == "backward" else make_call
        with self._faulty_kernels:
            script_runtime.run_once(run, data, storages, self.device)
        return captured[0]


def _failure_kinds(checked: CheckedCall) -> set[tuple[Any, ...]]:
    return {(fault.status, fault.rule, argument_name(fault.label)) for fault in checked.faults}


def _error_to_bound(checked: CheckedCall) -> float:
    """Return the largest ratio of an error to its bound. It is infinite for a rule that has no bound."""
    return max(fault.bound_used or math.inf for fault in checked.faults)


def _full_arguments(reproducer: Reproducer) -> Arguments:
    """Return the arguments, with the values that the script gives to each tensor that was recorded in slices."""
    storages = script_runtime.host_storages(reproducer.data)

    def with_values(label: str, value: Any) -> Any:
        if not isinstance(value, TensorLayout):
            return value
        storage, (shape, strides, offset) = reproducer.data["tensors"][label]
        values = storages[storage].as_strided(stored_shape(shape, strides), strides, offset).contiguous()
        return TensorSnapshot(values, value.shape, value.strides, value.offset, value.storage, value.device)

    arguments: Arguments = map_labeled_leaves(with_values, reproducer.call.arguments)
    return arguments


def _has_indices(call: Call) -> bool:
    return any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensor_arguments(call.arguments).values())
