"""Copies every operator call that a case makes: whole where there is room, and otherwise in pieces."""

import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.capture import devices
from msprobe_lite.capture.cutting import Cutter, choose_cuts
from msprobe_lite.capture.forwarding import forward
from msprobe_lite.capture.outlines import with_layout
from msprobe_lite.capture.profiles import Profile
from msprobe_lite.capture.snapshots import MAX_CALL_BYTES, Copier, TooLarge, stored_bytes, unobserved
from msprobe_lite.capture.staging import Unrecordable
from msprobe_lite.capture.taking import defaults_left_out
from msprobe_lite.operators.slicing import Misfit
from msprobe_lite.records.call import Call, tensors_in
from msprobe_lite.records.origin import Origin
from msprobe_lite.records.result import Result

# Judging a call takes up to this many times its bytes, and the judge may be on this machine.
JUDGING_COPIES = 16
_WHOLE_BYTES = 128 << 20


class Taker(TorchDispatchMode):
    """`largest` is the footprint of the case, which bounds the result of any of its calls.

    Given `judge_here`, it also takes a whole call that is too large for the link, and sends only its verdict.
    """

    def __init__(
        self,
        send: Callable[[Call], None],
        origin: Origin,
        device: torch.device,
        memory: int,
        largest: int,
        judge_here: Callable[[Call], Result] | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._send, self._origin, self._device, self._largest = send, origin, device, largest
        self._cap = min(MAX_CALL_BYTES, memory // JUDGING_COPIES)
        self._judge_here, self._uncut_cap = judge_here, memory // JUDGING_COPIES if judge_here else self._cap
        self._whole = min(_WHOLE_BYTES, self._cap)
        self.notes: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.take(func, args, kwargs or {})

    def take(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        profile = Profile(func)
        if profile.nothing_to_check:
            return forward(func, args, kwargs)
        call = Call(profile.name, self._origin, devices.describe(self._device))
        call = replace(call, signature=hash((call.op, self._origin.step)))
        source, arguments = None, profile.named(args, kwargs)
        if not profile.is_stock:
            call = replace(call, defaults=defaults_left_out(func, arguments))
        try:
            with unobserved():
                source = self._source(profile, arguments)
        except (Unrecordable, Misfit) as error:
            call = self._unrecorded(call, error)
        result = forward(func, args, kwargs)
        with unobserved():
            try:
                call = self._finished(call, source, result, profile) if source else call
            except (Unrecordable, Misfit) as error:
                call = self._unrecorded(call, error)
            self._send(with_layout(call, arguments, result) if call.unrecorded else call)
        return result

    def _source(self, profile: Profile, arguments: dict[str, Any]) -> Copier | Cutter:
        tensors, turn = tensors_in(arguments), random.Random(self._origin.step)
        inputs = sum(map(stored_bytes, tensors))
        is_large = max(inputs, self._largest) > self._whole
        # Beneath a dispatch mode, a gather would not see these bits.
        if is_large and not any(tensor.is_conj() or tensor.is_neg() for tensor in tensors):
            cuts = choose_cuts(profile.op, arguments, self._whole // 8, self._cap, turn)
            if cuts and max(inputs, sum(cut.nbytes({}) for cut, _ in cuts)) > self._whole:
                return Cutter(cuts, arguments, self._cap, turn, self._device)
        return Copier(arguments, profile.written, limit=self._uncut_cap)

    def _finished(self, call: Call, source: Copier | Cutter, result: Any, profile: Profile) -> Call:
        if isinstance(source, Copier):
            devices.wait_for(self._device)
            copied, changed = source.after(result)
            whole = replace(
                call, arguments=source.arguments, result=copied, changed=changed, trampled=source.trampled()
            )
            if self._judge_here and source.nbytes > self._cap:
                self.notes.append("judged on this machine")
                return replace(call, verdict=self._judge_here(whole))
            return whole
        screens = profile.written <= profile.only_written
        source.queue_after(call.op, result, screens_products=screens, screens_extremes=screens)
        devices.wait_for(self._device)
        self.notes.append("judged in pieces")
        return source.finished(call)

    def _unrecorded(self, call: Call, error: Exception) -> Call:
        self.notes.append(f"{error}, and it cannot be cut" if isinstance(error, TooLarge) else str(error))
        return replace(call, unrecorded=self.notes[-1])
