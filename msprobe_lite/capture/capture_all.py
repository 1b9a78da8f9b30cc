"""Captures every operator call in a block, with no sampling, for sweeps and reproducers."""

import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.capture import devices
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs, kernel_of
from msprobe_lite.capture.snapshot.call import CallSnapshot, SliceBudget, attach_defaults, attach_layouts
from msprobe_lite.capture.snapshot.whole import MAX_CALL_BYTES, CallTooLarge
from msprobe_lite.capture.torch_compat.redispatching import redispatch
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.errors import NotCapturable
from msprobe_lite.operators.schema import Overload
from msprobe_lite.operators.slicing.plan import NotSliceable
from msprobe_lite.records.call import Call
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import Result

# Checking a call takes up to this many times its bytes, and the checker may be on this machine.
CHECK_MEMORY_FACTOR = 16
_SLICING_THRESHOLD = 128 << 20


class CaptureAllMode(TorchDispatchMode):
    """Captures each call that computes, whole if there is room and otherwise in slices, and waits for the device.

    Args:
        send: Receives each call.
        origin: The origin of all the calls. Its step also seeds the choice of slices.
        device: The device under test.
        memory: The bytes that checking one call may use.
        largest: An upper bound on the bytes of any call's result.
        check_locally: If given, it checks a whole call that is too large to send, and only the result is sent.

    Attributes:
        notes: A message for each call that was not sent whole.
    """

    def __init__(
        self,
        send: Callable[[Call], None],
        origin: Origin,
        device: torch.device,
        memory: int,
        largest: int,
        check_locally: Callable[[Call], Result] | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._send, self._origin, self._device, self._largest = send, origin, device, largest
        self._check_locally = check_locally
        self._max_sent_bytes = min(MAX_CALL_BYTES, memory // CHECK_MEMORY_FACTOR)
        self._max_whole_bytes = memory // CHECK_MEMORY_FACTOR if check_locally else self._max_sent_bytes
        self.notes: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.capture(func, args, kwargs or {})

    def capture(self, op: Overload, args: Args, kwargs: Kwargs) -> Any:
        """Run one operator, send its call, and return its result. The mode need not be active."""
        kernel = kernel_of(op)
        if kernel.skip_category:
            return redispatch(op, args, kwargs)
        snapshot, arguments = None, kernel.named_arguments(args, kwargs)
        signature = hash((kernel.name, self._origin.step))
        call = Call(kernel.name, self._origin, devices.describe(self._device), signature=signature)
        try:
            snapshot = self._copy_inputs(call, kernel, arguments)
        except (NotCapturable, NotSliceable) as error:
            call = self._skip(call, error)
        result = redispatch(op, args, kwargs)
        with no_modes():
            try:
                call = self._finish(call, snapshot, result) if snapshot else call
            except (NotCapturable, NotSliceable) as error:
                call = self._skip(call, error)
            if call.skip_reason:
                call = attach_layouts(attach_defaults(call, kernel, arguments), arguments, result)
            self._send(call)
        return result

    def _copy_inputs(self, call: Call, kernel: Kernel, arguments: Kwargs) -> CallSnapshot:
        threshold = min(_SLICING_THRESHOLD, self._max_sent_bytes)
        budget = SliceBudget(
            threshold=threshold,
            slice_bytes=threshold // 8,
            max_bytes=self._max_sent_bytes,
            rng=random.Random(self._origin.step),
            expect_small=self._largest <= threshold,
            per_slicer=False,
        )
        return CallSnapshot(
            call, arguments, kernel=kernel, device=self._device, max_bytes=self._max_whole_bytes, slicing=budget
        )

    def _finish(self, header: Call, snapshot: CallSnapshot, result: Any) -> Call:
        call = snapshot.finish(result)
        if snapshot.is_sliced:
            self.notes.append("checked in slices")
        elif self._check_locally and snapshot.nbytes > self._max_sent_bytes:
            self.notes.append("checked on this machine")
            return replace(header, defaults=call.defaults, verdict=self._check_locally(call))
        return call

    def _skip(self, call: Call, error: Exception) -> Call:
        self.notes.append(f"{error}, and it cannot be sliced" if isinstance(error, CallTooLarge) else str(error))
        return replace(call, skip_reason=self.notes[-1])
