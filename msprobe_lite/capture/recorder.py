"""What the dispatch mode does with each call of a watched step: count it, and perhaps copy and send it."""

import logging
import multiprocessing
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils.data import get_worker_info

from msprobe_lite.capture import devices
from msprobe_lite.capture.draws import Draws, generator_state
from msprobe_lite.capture.forwarding import forward
from msprobe_lite.capture.modules import Modules
from msprobe_lite.capture.places import Places
from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.reruns import may_rerun, rerun
from msprobe_lite.capture.sampling import REPEAT_BYTES, Sampler, Selection, signature
from msprobe_lite.capture.snapshots import MAX_CALL_BYTES, Copier, Unrecordable, stored_bytes, unobserved
from msprobe_lite.capture.steps import Steps
from msprobe_lite.operators.schemas import Overload, communicates, why_nothing_to_check, written_arguments
from msprobe_lite.records.call import Call, leaves
from msprobe_lite.records.origin import Origin, Phase
from msprobe_lite.records.summary import Tally

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")


class Sink(Protocol):
    @property
    def suspects(self) -> Mapping[int, str]:
        """The signatures of calls that were wrong, each with the label of a wrong output."""

    def has_room(self, nbytes: int) -> bool:
        """May wait. If it says no, the call is dropped."""

    def send(self, call: Call) -> None: ...


class _Profile(NamedTuple):
    name: str
    argument_names: tuple[str, ...]
    nothing_to_check: str
    communicates: bool
    written: set[str]


@cache
def _profile(op: Overload) -> _Profile:
    names = tuple(argument.name for argument in op._schema.arguments)
    return _Profile(str(op), names, why_nothing_to_check(op), communicates(op), written_arguments(op))


@dataclass
class _Pending:
    call: Call
    arguments: dict[str, Any]
    device: torch.device
    copier: Copier | None = None
    generator_state: bytes | None = None


class Recorder:
    def __init__(self, selection: Selection, modules: Modules, steps: Steps, sink: Sink) -> None:
        self._selection, self._modules, self._steps, self._sink = selection, modules, steps, sink
        self.sampler, self.places = Sampler(selection), Places(modules)
        self.uses_accelerator = False
        self._trains_on_cpu = False
        self._lock = threading.RLock()  # backward has threads of its own, and a signal handler may interrupt us
        self._counts: Counter[str] = Counter()
        self._passed_over: Counter[str] = Counter()
        self._unseen: set[str] = set()
        self._last_watched: int | None = None
        self._draws = Draws()
        self._rerun: set[int] = set()

    @property
    def has_seen_calls(self) -> bool:
        return self._last_watched is not None

    def tally(self) -> Tally:
        with self._lock:
            counts = self._counts
            return Tally(
                sent=counts["sent"],
                not_sampled=counts["not sampled"],
                dropped=counts["dropped"],
                passed_over=dict(self._passed_over),
                capture_faults=counts["faults"],
                steps=max(self._steps.completed, counts["steps reached"]),
                watched_steps=counts["watched steps"],
                unseen=tuple(sorted(self._unseen)),
            )

    def note_unseen(self, what: str) -> None:
        with self._lock:
            self._unseen.add(what)

    def note_fault(self, where: str, error: Exception) -> None:
        if self._count("faults") == 1:
            log.warning(
                "a fault in msprobe_lite (%s); training goes on, and further ones are only counted",
                where,
                exc_info=error,
            )

    def handle(self, op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Only the operator and the waits for its device can raise from here: those errors are the user's."""
        pending = None
        try:
            pending = self._choose(op, args, kwargs)
        except Exception as error:
            self.note_fault(str(op), error)
            self._count("dropped")
        if pending is None:
            return forward(op, args, kwargs)
        if not pending.call.unrecorded:
            devices.wait_for(pending.device)
            self._prepare(pending, op, args, kwargs)
        result = forward(op, args, kwargs)
        if not pending.call.unrecorded:
            devices.wait_for(pending.device)
        self._send(pending, result)
        return result

    def admit_port(self, name: str, tensors: dict[str, torch.Tensor], settings: list[Any]) -> Call | None:
        """Whether to check this call of a user's function, which is counted like an operator's."""
        phase, device = self.places.phase(self._steps.is_updating), _device_of(list(tensors.values()), None)
        if _is_helping_process() or self._why_not_watched(list(tensors.values()), device, phase):
            return None
        self._count_step()
        place = self.places.locate(phase, tensors, self._steps.optimizer_name)
        key = signature(name, phase, {**tensors, "": [*settings, torch.is_grad_enabled()]})
        with self._lock:
            taken = self._selection.admits(name, place.module) and self.sampler.takes(key, REPEAT_BYTES)
        if not taken or not self._sink.has_room(0):
            self._count("dropped" if taken else "not sampled")
            return None
        return Call(
            name, Origin(current_rank(), self._steps.number, phase, *place), devices.describe(device), signature=key
        )

    def send_unrecorded(self, call: Call | None, error: Exception) -> None:
        if call is None:
            self.note_fault("a watched function", error)
        else:
            self.send(self._without_tensors(replace(call, arguments={}), error))

    def _choose(self, op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Pending | None:
        rank = current_rank()
        if (self._selection.ranks is not None and rank not in self._selection.ranks) or _is_helping_process():
            return None
        profile, phase = _profile(op), self.places.phase(self._steps.is_updating)
        self.sampler.saw_backward |= phase == "backward"
        self.places.note(phase)
        arguments = dict(zip(profile.argument_names, args, strict=False)) | kwargs
        tensors = [value for _, value in leaves(arguments) if isinstance(value, torch.Tensor)]
        device = _device_of(tensors, arguments.get("device"))
        if reason := profile.nothing_to_check or self._why_not_watched(tensors, device, phase):
            with self._lock:
                self._passed_over[reason] += 1
            return None
        self._count_step()
        place = self.places.locate(phase, arguments, self._steps.optimizer_name)
        nbytes = sum(map(stored_bytes, tensors))
        key = signature(profile.name, phase, arguments)
        with self._lock:
            admitted = self._selection.admits(profile.name, place.module)
            taken = admitted and (self.sampler.takes(key, nbytes) or self._is_suspect(key))
        if not taken or not self._sink.has_room(nbytes if nbytes <= MAX_CALL_BYTES else 0):
            self._count("dropped" if taken else "not sampled")
            return None
        origin = Origin(rank, self._steps.number, phase, *place)
        call = Call(profile.name, origin, devices.describe(device), signature=key)
        if profile.communicates:
            call = replace(call, unrecorded="it communicates with other ranks, so one rank's record cannot replay it")
        return _Pending(call, arguments, device)

    def _why_not_watched(self, tensors: list[torch.Tensor], device: torch.device, phase: Phase) -> str:
        if device.type == "meta" or _is_faking() or any(isinstance(tensor, FakeTensor) for tensor in tensors):
            return "no data"
        if device.type != "cpu":
            self.uses_accelerator = True
            if devices.is_capturing_graph(device):
                self.note_unseen("graph replays")
                return "graph capture"
            return ""
        self._trains_on_cpu |= phase != "forward" or self._modules.current is not None
        # Where there is an accelerator, a process builds its model on the CPU first. That is not the run to check.
        watched = not self.uses_accelerator and (self._trains_on_cpu or not devices.accelerator_may_be_present())
        return "" if watched else "on the host"

    def _is_suspect(self, key: int) -> bool:
        return key in self._sink.suspects and key not in self._rerun

    def _prepare(self, pending: _Pending, op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call, arguments = pending.call, pending.arguments
        try:
            pending.copier = Copier(arguments, _profile(op).written)
            if self._is_suspect(call.signature):
                self._rerun.add(call.signature)
                if may_rerun(op, arguments):
                    pending.call = replace(call, rerun=rerun(op, args, kwargs, self._sink.suspects[call.signature]))
            with unobserved():
                pending.generator_state = generator_state(call.op, pending.device, arguments)
        except Exception as error:
            pending.call, pending.copier = self._without_tensors(call, error), None

    def _completed(self, pending: _Pending, copier: Copier, result: Any) -> Call:
        copied, changed = copier.after(result)
        call = replace(
            pending.call, arguments=copier.arguments, result=copied, changed=changed, trampled=copier.trampled()
        )
        if pending.generator_state is None:
            return call
        with unobserved():
            state_after = generator_state(call.op, pending.device, pending.arguments) or b""
            return replace(call, earlier_draw=self._draws.follow(call, pending.generator_state, state_after))

    def _send(self, pending: _Pending, result: Any) -> None:
        try:
            call = self._completed(pending, pending.copier, result) if pending.copier else pending.call
        except Exception as error:
            call = self._without_tensors(pending.call, error)
        self.send(call)

    def send(self, call: Call) -> None:
        try:
            self._sink.send(call)
        except Exception as error:
            self.note_fault(call.op, error)
            self._count("dropped")
        else:
            self._count("sent")

    def _without_tensors(self, call: Call, error: Exception) -> Call:
        if isinstance(error, Unrecordable):
            return replace(call, unrecorded=str(error))
        self.note_fault(call.op, error)
        return replace(call, unrecorded=f"its tensors could not be copied: {error!r}"[:300])

    def _count(self, what: str) -> int:
        with self._lock:
            self._counts[what] += 1
            return self._counts[what]

    def _count_step(self) -> None:
        with self._lock:
            step = self._steps.completed
            if self._last_watched is None or step > self._last_watched:
                self._last_watched = step
                self._counts["watched steps"] += 1
                self._counts["steps reached"] = step + 1


def _device_of(tensors: list[torch.Tensor], named: Any) -> torch.device:
    """The accelerator, if the call touches one."""
    found = (device for device in (*(tensor.device for tensor in tensors), named) if isinstance(device, torch.device))
    return next((device for device in found if device.type != "cpu"), _CPU)


def _is_helping_process() -> bool:
    """A spawned DataLoader worker, or a spawned process that is still importing its parent's script."""
    return get_worker_info() is not None or getattr(multiprocessing.current_process(), "_inheriting", False)


def _is_faking() -> bool:
    keys = getattr(torch._C, "_TorchDispatchModeKey", None)
    return keys is not None and torch._C._get_dispatch_mode(keys.FAKE) is not None
