"""Defines `AlteringSource`, the base of the sources that change what a run computes. The user asks for each of them."""

import sys
from typing import Any

from torch._ops import OpOverload

from msprobe_lite.capture import composites
from msprobe_lite.capture.context.location import LocationTracker
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs, kernel_of
from msprobe_lite.capture.monitors.unseen_writes import Place
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.sources import wrappers
from msprobe_lite.capture.sources.base import Source
from msprobe_lite.capture.sources.threads import ThreadModes
from msprobe_lite.capture.torch_compat.capture_mode import is_wrapper_subclass
from msprobe_lite.capture.torch_compat.redispatching import redispatch


class AlteringSource(Source):
    """Passes every operator call to `run_call`, on every thread and in every step.

    Its dispatch mode lies beneath the one that captures, so the capture sees what `run_call` returns.

    Example:
        class Doubling(AlteringSource):
            def run_call(self, kernel, args, kwargs, place):
                return 2 * self.run_kernel(kernel, args, kwargs)
    """

    # Whether `run_call` must get an operator with a Python kernel. The capture then does not look inside it.
    takes_wrappers = False

    def __init__(self) -> None:
        super().__init__()
        self.needs_modules = True
        self._kernels: dict[int, Kernel] = {}
        self._threads = ThreadModes(
            self._dispatch, self._dispatch, is_observer=True, takes_wrappers=self.takes_wrappers
        )

    def install(self, pipeline: CapturePipeline) -> None:
        """Push the mode on the calling thread, and on each thread that starts later."""
        if not self.is_installed:
            self._threads.start()
            self._mode = self._threads.current
            self._mode.try_push(even_in_inference=True)
        super().install(pipeline)
        self._locations = LocationTracker(pipeline.modules)

    def set_active(self, active: bool) -> None:
        """Pop the mode once the source is uninstalled. It is active in between, whatever `active` says."""
        if not self.is_installed:
            self._mode.remove_soon()
            self._mode.remove()

    def uninstall(self) -> None:
        """Run every call as it is from now on."""
        super().uninstall()
        self._threads.stop()

    def run_call(self, kernel: Kernel, args: Args, kwargs: Kwargs, place: Place) -> Any:
        """Return the result of one call, which the user's program has made at `place`."""
        return self.run_kernel(kernel, args, kwargs)

    def run_kernel(self, kernel: Kernel, args: Args, kwargs: Kwargs) -> Any:
        """Run a call as it is. The calls inside a Python kernel reach `run_call` too."""
        if kernel.may_be_entered and (key := wrappers.key_to_enter(kernel, args, kwargs)):
            return composites.run_inside(self._threads.current, kernel.op, args, kwargs, key)
        return redispatch(kernel.op, args, kwargs)

    def place(self, args: Args = (), op: str = "") -> Place:
        """Return the place in the user's program from which the calling thread has come."""
        locations, steps, caller = self._locations, self.pipeline.steps, sys._getframe(1)
        phase = locations.phase(steps.in_optimizer)
        location = locations.record_node(phase, op, caller) if op else None
        return Place(location or locations.locate(phase, args, steps.optimizer_name, caller), phase)

    def _dispatch(self, op: Any, types: tuple[type, ...], args: Args, kwargs: Kwargs) -> Any:
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        if any(map(is_wrapper_subclass, types)):
            return NotImplemented
        must_leave_alone = self.pipeline.must_leave_alone
        if not self.is_installed or (must_leave_alone and must_leave_alone()):
            return redispatch(op, args, kwargs)
        if composites.should_decompose(op, args, kwargs):
            return composites.run_inside(self._threads.current, op, args, kwargs)
        kernel = self._kernels.get(id(op)) or self._kernels.setdefault(id(op), kernel_of(op))
        return self.run_call(kernel, args, kwargs, self.place(args, kernel.name))
