"""Gives the calls that `replace` names the results of their references."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import PartialOutput
from msprobe_lite.capture import devices
from msprobe_lite.capture.call_filter import CallFilter
from msprobe_lite.capture.context.location import origin_at
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.monitors.unseen_writes import Place
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.sources import wrappers
from msprobe_lite.capture.sources.altering import AlteringSource
from msprobe_lite.capture.sources.live_reference import run_reference
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.operators import schema
from msprobe_lite.records.call import Call
from msprobe_lite.records.metadata import DeviceInfo
from msprobe_lite.records.result import OutputResult, Result, Status
from msprobe_lite.records.tree import leaves, tensors_in
from msprobe_lite.util.text import first_line

_REPLACED = "it is replaced by its reference, so this run does not show whether its kernel is right"


class ReplacementSource(AlteringSource):
    """Runs the reference of each call that matches a pattern, and writes its results over the kernel's.

    The kernel still runs, because only it knows the layouts of its outputs, and the state that its backward needs.

    Args:
        patterns: They match as those of `include` do.
    """

    # Watched functions look for it at each call.
    current: ClassVar["ReplacementSource | None"] = None

    def __init__(self, patterns: tuple[str, ...]) -> None:
        super().__init__()
        self._patterns, self._filter = patterns, CallFilter(CaptureOptions(include=patterns))
        self._reported: set[tuple[str, str]] = set()

    def install(self, pipeline: CapturePipeline) -> None:
        """Start replacing."""
        super().install(pipeline)
        ReplacementSource.current = self

    def uninstall(self) -> None:
        """Stop replacing."""
        super().uninstall()
        if ReplacementSource.current is self:
            ReplacementSource.current = None

    def patterns(self) -> dict[str, str | None]:
        """Return the patterns, as `Tally.replaced` has them."""
        return {**dict.fromkeys(self._patterns), **self._filter.unmatched_includes()}

    def replaces(self, op: str) -> bool:
        """Return whether a function that is no operator is to be replaced here and now, and report it if so."""
        place = self.place()
        if is_replaced := self._filter.admits(op, place.location[0]):
            self._report(op, place, _REPLACED)
        return is_replaced

    def run_call(self, kernel: Kernel, args: Args, kwargs: Kwargs, place: Place) -> Any:
        """Return the call's result, with the reference's values if the call matches a pattern."""
        module, _, _, forward_op = place.location
        forward_op = forward_op if place.phase == "backward" else ""
        if kernel.skip_category or not self._filter.admits(kernel.name, module, forward_op, self.pipeline.enclosing.op):
            return self.run_kernel(kernel, args, kwargs)
        if kernel.may_be_entered and wrappers.key_to_enter(kernel, args, kwargs):
            return self._run_wrapper(kernel, args, kwargs)
        arguments = schema.with_defaults(kernel.op, kernel.named_arguments(args, kwargs))
        tensors = tensors_in(arguments)
        if not tensors or any(each.is_meta for each in tensors):
            return self.run_kernel(kernel, args, kwargs)
        try:
            with no_modes(), torch.no_grad():
                widened, expected = run_reference(kernel, arguments)
        except Exception as error:
            if devices.must_reach_user(error):
                raise
            self._report(kernel.name, place, f"it is not replaced: {first_line(error)}")
            return self.run_kernel(kernel, args, kwargs)
        result = self.run_kernel(kernel, args, kwargs)
        with no_modes(), torch.no_grad():
            written = [{name: each.get(name) for name in kernel.written} for each in (arguments, widened)]
            for outputs, values in (written, (result, expected)):
                for (_, output), (_, value) in zip(leaves(outputs), leaves(values), strict=False):
                    _overwrite(output, value)
        self._report(kernel.name, place, _REPLACED)
        return result

    def _run_wrapper(self, kernel: Kernel, args: Args, kwargs: Kwargs) -> Any:
        """Run a Python kernel that has no reference. The patterns that match it match the calls inside it too."""
        enclosing = self.pipeline.enclosing
        outer, enclosing.op = enclosing.op, kernel.name
        try:
            return self.run_kernel(kernel, args, kwargs)
        finally:
            enclosing.op = outer

    def _report(self, op: str, place: Place, message: str) -> None:
        if (op, message) not in self._reported:
            self._reported.add((op, message))
            origin = origin_at(place.location, self.pipeline.steps.number, place.phase)
            verdict = Result(
                op, origin, Status.WARNING, message, (OutputResult("", Status.WARNING, "replace", message),)
            )
            self.pipeline.send(Call(op, origin, DeviceInfo(), verdict=verdict))


def _overwrite(output: Any, value: Any) -> None:
    if isinstance(value, PartialOutput) and isinstance(output, Tensor):
        output, value = value.select(output), value.value
    if isinstance(output, Tensor) and isinstance(value, Tensor) and output.numel() == value.numel():
        # Through `data`, because autograd must not count this as a further write.
        output.data.copy_(value.reshape(output.shape).to(output.dtype))
