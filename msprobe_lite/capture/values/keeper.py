"""Chooses the steps whose values are kept, feeds their timelines, and sends them."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from msprobe_lite.capture import devices
from msprobe_lite.capture.compiler import is_compiling
from msprobe_lite.capture.courier import Courier
from msprobe_lite.capture.filtering import STEP_VALUES
from msprobe_lite.capture.ledger import Ledger
from msprobe_lite.capture.mode import in_backward
from msprobe_lite.capture.modules import Modules
from msprobe_lite.capture.selection import Selection
from msprobe_lite.capture.snapshots import unobserved
from msprobe_lite.capture.steps import Steps
from msprobe_lite.capture.values.describing import bare_path, unwrapped
from msprobe_lite.capture.values.packing import Parcel
from msprobe_lite.capture.values.timeline import Timeline
from msprobe_lite.operators.schemas import Overload
from msprobe_lite.records.values import MOST_STEPS, Values

SendValues = Callable[[Values, bytes], None]

_FAKE = getattr(getattr(torch._C, "_TorchDispatchModeKey", None), "FAKE", None)


def _is_traced() -> bool:
    """Our calls would become a part of the user's graph, or meet tensors that hold nothing."""
    transformed = torch._C._functorch.peek_interpreter_stack() is not None or torch._C._get_tracing_state()
    return bool(transformed or (_FAKE is not None and torch._C._get_dispatch_mode(_FAKE) is not None))


class Keeper:
    """Nothing raises from here but an earlier failure of the user's own kernels."""

    def __init__(
        self,
        selection: Selection,
        modules: Modules,
        steps: Steps,
        ledger: Ledger,
        courier: Courier,
        send: SendValues | None,
    ) -> None:
        self._selection, self._modules, self._steps = selection, modules, steps
        self._ledger, self._courier, self._send = ledger, courier, send
        self._kept: set[int] = set()
        self._ended: list[Timeline] = []
        self._has_trained = False
        self.timeline: Timeline | None = None

    def module_starts(self, module: nn.Module, args: Any, frame: FrameType, is_watched: bool) -> None:
        if self.timeline is None and is_watched and self._is_wanted() and not (in_backward() or _is_traced()):
            self._kept.add(self._steps.number)
            self.timeline = Timeline(self._steps.number, self._has_trained, self._shield)
        if self.timeline is not None:
            self._shield(self._enter, self.timeline, module, args, frame, is_watched)

    def module_ends(self, module: nn.Module, output: Any) -> None:
        if self.timeline is not None:
            self._shield(self.timeline.leave, unwrapped(module), output)

    def see(self, op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            if self.timeline is not None:
                self.timeline.see(op, args, kwargs)
        except Exception as error:
            self._give_up(error)

    def optimizer_steps(self, optimizer: Any) -> None:
        self._has_trained = True
        if self.timeline is not None:
            # Inside backward, the other gradients are not complete yet.
            own: list[Tensor] = [each for group in optimizer.param_groups for each in group["params"]]
            self._shield(self.timeline.take_gradients, own if in_backward() else None)

    def flush(self) -> None:
        """Ends the step. Its values wait for the next flush if a graph is being captured."""
        if (timeline := self.timeline) is not None:
            self._shield(timeline.take_gradients)
        if self.timeline is not None:
            self._ended, self.timeline = [*self._ended, self.timeline], None
        for timeline in list(self._ended):
            self._shield(self._dispatch, timeline)

    def _is_wanted(self) -> bool:
        """Which later steps `auto` checks depends on timing, so two runs would not have them in common."""
        selection, number = self._selection, self._steps.number
        is_named = selection.everything if selection.steps is None else number in selection.steps
        is_common = not self._kept or (is_named and number not in self._kept and len(self._kept) < MOST_STEPS)
        return is_common and self._send is not None and selection.admits(STEP_VALUES)

    def _enter(self, timeline: Timeline, module: nn.Module, args: Any, frame: FrameType, is_watched: bool) -> None:
        module = unwrapped(module)
        path = self._modules.path_in_model(module)
        # Torch shows a global hook no keywords, but its caller has them.
        call = (args, frame.f_locals.get("kwargs") or {})
        timeline.enter(module, None if path is None else bare_path(path), frame, call, is_watched)

    def _dispatch(self, timeline: Timeline) -> None:
        probes = (probe for taken in timeline.taken.values() for probe in taken.probes)
        places = {probe.elements.device for probe in probes if probe.elements is not None}
        if any(map(devices.is_capturing_graph, places)):
            return
        self._ended.remove(timeline)
        try:
            if places:
                parcel = Parcel(timeline)
                self._courier.when_copied(places, lambda: self._deliver(parcel))
        finally:
            timeline.close()

    def _deliver(self, parcel: Parcel) -> None:
        with unobserved():
            opened = parcel.opened()
        assert self._send is not None
        self._send(*opened)
        self._ledger.counts["steps with values"] += 1

    def _shield(self, action: Callable[..., None], *arguments: Any) -> None:
        try:
            if not (is_compiling() or _is_traced()):
                with unobserved():
                    action(*arguments)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """A timeline with a hole would blame the wrong module."""
        timeline, self.timeline = self.timeline, None
        if timeline is not None:
            timeline.close()
        self._ledger.fault("keeping a step's values", error)
