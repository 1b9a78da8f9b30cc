"""Fills fresh memory with NaN, and follows each such NaN until it is overwritten or reaches a result."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.monitors.unseen_writes import Place
from msprobe_lite.capture.torch_compat.state import no_modes, storage_id
from msprobe_lite.diagnose.changes.base import Change, dense, describe_line, outputs_of
from msprobe_lite.diagnose.events import Request
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.records.result import api_name
from msprobe_lite.records.tree import tensors_in

# Integers have no NaN. This is seldom what fresh memory holds, and is a valid index in nearly every table.
_INTEGER_FILL = 1
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int32, torch.int64)


class _Unwritten(NamedTuple):
    """Where a NaN has come from."""

    allocated_at: Place
    # The first call that read it. Empty if there has been none.
    reader: str = ""
    read_at: Place | None = None


class FreshMemory(Change):
    """Reports an allocation whose NaN reaches the optimizer, the script's own code, or the model's output.

    A NaN that is masked out, or that stays in rows which the script drops, is harmless.
    """

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        # By the id of each storage that may hold one of our NaNs.
        self._unwritten: dict[int, _Unwritten] = {}
        # Those of them that have left the model, and that no call has used since.
        self._results: dict[int, _Unwritten] = {}

    def run_call(self, kernel: Kernel, args: Args, kwargs: Kwargs, place: Place) -> Any:
        """Run the call, fill what it allocates, and pass on the origin of any NaN that it reads."""
        arguments = kernel.named_arguments(args, kwargs)
        inputs = dense(tensors_in(arguments))
        is_capturing = devices.is_capturing_graph(devices.device_of(inputs, kwargs.get("device")))
        with no_modes():
            source = None if is_capturing else self._source_of_nan(kernel, arguments, place)
        result = self.run_kernel(kernel, args, kwargs)
        outputs, known = outputs_of(kernel, arguments, result), {*map(storage_id, inputs)}
        with no_modes():
            if kernel.allocates:
                self._fill([each for each in outputs if storage_id(each) not in known], place)
            elif not is_capturing:
                self._follow(kernel, source, known, outputs, place)
        return result

    def on_model_end(self, output: Any) -> None:
        """Remember the outputs that have one of our NaNs, until it is known what the script does with them."""
        with no_modes():
            for tensor in dense(tensors_in(output)):
                source = self._unwritten.get(storage_id(tensor))
                if source and not devices.is_capturing_graph(tensor.device) and _has_nan(tensor):
                    self._results[storage_id(tensor)] = source
                break  # further outputs, such as caches, may have spare rows

    def flush(self) -> None:
        """Report the NaNs that are still in the step's results."""
        while self._results:
            self._report(self._results.popitem()[1], "the model's output")

    def _source_of_nan(self, kernel: Kernel, arguments: Kwargs, place: Place) -> _Unwritten | None:
        """Return where a NaN that the call reads has come from, or None if it reads none of ours."""
        ignored = {*kernel.write_only, *kernel.argument_names[: kernel.ignores_first_argument]}
        for tensor in dense(tensors_in([value for name, value in arguments.items() if name not in ignored])):
            source = self._unwritten.get(storage_id(tensor))
            if not source or (kernel.ignores_values and storage_id(tensor) not in self._results):
                continue
            if _has_nan(tensor):
                is_first = not (source.reader or kernel.ignores_values)
                return source._replace(reader=api_name(kernel.name), read_at=place) if is_first else source
            if _fills_storage(tensor):  # a NaN that it holds later is not ours
                del self._unwritten[storage_id(tensor)]
        return None

    def _fill(self, tensors: list[Tensor], place: Place) -> None:
        for tensor in tensors:
            self._unwritten.pop(storage_id(tensor), None)
            if tensor.dtype in _FLOATS:
                tensor.data.fill_(math.nan)
                self._unwritten[storage_id(tensor)] = _Unwritten(place)
            elif tensor.dtype in _INTEGERS:
                tensor.data.fill_(_INTEGER_FILL)

    def _follow(
        self, kernel: Kernel, source: _Unwritten | None, inputs: set[int], outputs: list[Tensor], place: Place
    ) -> None:
        is_scripts = place.phase == "forward" and self.is_outside_modules
        was_result = is_scripts and not inputs.isdisjoint(self._results)
        for storage in inputs if was_result else ():
            self._results.pop(storage, None)
        for tensor in outputs:
            if source and _has_nan(tensor):
                self._unwritten[storage_id(tensor)] = source
                self._results |= {storage_id(tensor): source} if was_result else {}
            elif storage_id(tensor) not in inputs or self._is_overwritten(kernel, tensor):
                self._unwritten.pop(storage_id(tensor), None)
        if source is None or kernel.ignores_values:
            return
        if place.phase == "optimizer" or kernel.is_loss_scaler_op:
            self._report(source, "the gradients or the weights")
        elif is_scripts and kernel.spec.has(OpFlag.READS_ON_HOST):
            self._report(source, f"a number that {describe_line(place)} reads")

    def _is_overwritten(self, kernel: Kernel, written: Tensor) -> bool:
        """Return whether a call that passed on no NaN of ours has replaced them all, or put the program's own there."""
        is_followed = storage_id(written) in self._unwritten and not kernel.ignores_values
        return is_followed and (_fills_storage(written) or _has_nan(written))

    def _report(self, source: _Unwritten, result: str) -> None:
        reader = f"{source.reader} at {describe_line(source.read_at)} reads" if source.read_at else "nothing writes"
        message = (
            f"the memory that {describe_line(source.allocated_at)} allocates is used before it is written: "
            f"{reader} a part of it, and a NaN that was put there reached {result}"
        )
        self.observe(self.origin(source.allocated_at), message, is_proof=True)


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()


def _has_nan(tensor: Tensor) -> bool:
    return tensor.dtype in _FLOATS and bool(tensor.detach().isnan().any())
