"""Tries ever smaller forms of a reproducer's call on the device, and judges each."""

import contextlib
import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.cli.devices import open_device
from msprobe_lite.cli.repro_draft import Draft, draft_of
from msprobe_lite.cli.running import show_progress
from msprobe_lite.compare.expectations import Judged
from msprobe_lite.compare.replay import CPU, Replay, first_line
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.operators.schemas import by_position
from msprobe_lite.records.call import Blank, Call, DeviceName, Snapshot, leaves, stored_shape
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.reproduction import Reproduction
from msprobe_lite.report import script_parts
from msprobe_lite.report.script_data import data_of
from msprobe_lite.sweep import names, room
from msprobe_lite.sweep.cases import SweepError
from msprobe_lite.sweep.shrinking import Arguments, Shrinker
from msprobe_lite.sweep.sides import still_computes
from msprobe_lite.sweep.taking import Taker
from msprobe_lite.testing.device import pretend
from msprobe_lite.util.text import printable

log = logging.getLogger(__name__)

# In bounds. A case that is barely wrong convinces nobody, and half a fix would pass it.
_CLEAR_MARGIN = 3


class NotShrunk(Exception):
    """The message says why."""


def shrunk(
    draft: Draft, policy: Policy, device: str | None, simulate: bool, fault: str | None, library: str | None = None
) -> Draft:
    try:
        pretence = pretend(simulate, fault)
        opened = open_device(device or draft.call.device.type, "shrink where the device is, or name one with --device")
        overriding = names.library_named(library) if library else contextlib.nullcontext
        trials = _Trials(draft, policy, opened, pretence, overriding)
    except (RuntimeError, ValueError, SweepError) as error:
        raise MsprobeError(str(error)) from None
    arguments = _filled(draft)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # torch has much to say about odd inputs
        if not trials.still_wrong(arguments):
            raise NotShrunk(trials.failure or f"{opened} gave no such wrong result; the script tries many times")
        try:
            Shrinker(trials.op, arguments, trials.still_wrong).shrink()
        except KeyboardInterrupt:
            log.warning("stopped; the smallest case so far is written")
        except NotShrunk as reason:
            log.warning("%s; the smallest case so far is written", printable(str(reason)))
        finally:
            show_progress("")
    note = f"Shrunk from {_elements(draft.call):,} input elements to {_elements(trials.best.call):,}."
    return trials.best._replace(notes=(*trials.best.notes, note))


class _Trials:
    def __init__(
        self,
        draft: Draft,
        policy: Policy,
        device: torch.device,
        pretence: contextlib.AbstractContextManager[Any],
        overriding: Callable[[], Any],
    ) -> None:
        self.op, self.best, self.failure = names.computing_operator(draft.call.op), draft, ""
        self._first, self._policy, self._device, self._pretence = draft, policy, device, pretence
        self._overriding, self._memory, self._count = overriding, room.default_memory(), 0
        script_parts.set_switches(device, *draft.data["reduced"])

    def still_wrong(self, arguments: Arguments) -> bool:
        call = replace(self._first.call, arguments=arguments, result=None, changed={})
        self._count += 1
        show_progress(f"trial {self._count}: {_elements(self.best.call):,} input elements; Ctrl-C keeps these")
        try:
            if self._count > 1 and _has_indices(call):
                Replay(call, CPU).wide  # noqa: B018 (an index out of range would leave a device unusable)
            taken = self._taken(call)
        except Exception as error:
            self.failure = f"the call raised {type(error).__name__}: {first_line(error)}"
            if not still_computes(self._device):  # every later trial would look wrong
                raise NotShrunk(f"{self._device} stopped working when {self.failure}") from None
            return False
        try:
            draft = draft_of(taken, self._policy)
        except MsprobeError:
            return False
        if _kinds(draft.judged).isdisjoint(_kinds(self._first.judged)):
            return False
        if self._count > 1 and _margin(draft.judged) < min(_margin(self._first.judged) / 2, _CLEAR_MARGIN):
            return False
        self.best = draft
        return True

    def _taken(self, call: Call) -> Call:
        sent: list[Call] = []
        largest = max(_elements(call), 1) * 8
        taker = Taker(sent.append, call.origin, self._device, self._memory, largest)

        def make(tensors: dict[str, Tensor], device: torch.device) -> Any:
            def live(label: str, value: Any) -> Any:
                if isinstance(value, Snapshot):
                    tensor = tensors[label].conj() if value.conj else tensors[label]
                    return tensor._neg_view() if value.neg else tensor
                if isinstance(value, DeviceName):
                    return device if value.type == call.device.type else CPU
                return value

            with self._overriding():
                return taker.take(self.op, *by_position(self.op, _by_label(live, call.arguments)))

        data = data_of(Reproduction(call))
        hosted = script_parts.host_memories(data)
        with self._pretence:
            placed = script_parts.in_backward(make) if call.origin.phase == "backward" else make
            script_parts.run_once(placed, data, hosted, self._device)
        return sent[0]


def _kinds(judged: Judged) -> set[tuple[Any, ...]]:
    """A smaller case that is wrong in another way may be one that no kernel has to get right."""
    return {(fault.status, fault.rule, fault.label.partition("[")[0]) for fault in judged.faults}


def _margin(judged: Judged) -> float:
    return max(fault.bound_used or math.inf for fault in judged.faults)


def _filled(draft: Draft) -> Arguments:
    """The arguments, with the values that the script gives each blank."""
    memories = script_parts.host_memories(draft.data)

    def filled(label: str, value: Any) -> Any:
        if not isinstance(value, Blank):
            return value
        memory, (shape, strides, offset) = draft.data["tensors"][label]
        values = memories[memory].as_strided(stored_shape(shape, strides), strides, offset).contiguous()
        return Snapshot(values, value.shape, value.strides, value.offset, value.storage, value.device)

    return _by_label(filled, draft.call.arguments)


def _by_label(function: Callable[[str, Any], Any], arguments: Arguments) -> Arguments:
    def visit(label: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [visit(f"{label}[{position}]", item) for position, item in enumerate(value)]
        return function(label, value)

    return {name: visit(name, value) for name, value in arguments.items()}


def _has_indices(call: Call) -> bool:
    tensors = (value for _, value in leaves(call.arguments) if isinstance(value, Snapshot))
    return any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors)


def _elements(call: Call) -> int:
    return sum(math.prod(value.shape) for _, value in leaves(call.arguments) if isinstance(value, Snapshot | Blank))
