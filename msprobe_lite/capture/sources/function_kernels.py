"""Shows the pipeline the kernels of a compiled function that has a built-in reference.

They are sliced, sent and checked as operators are, so their size does not matter and training does not wait.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from msprobe_lite.capture.context.modules import is_capture_disabled
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs, kernel_of
from msprobe_lite.capture.pipeline import PendingCall
from msprobe_lite.capture.sources.base import Source
from msprobe_lite.capture.torch_compat.capture_mode import CaptureMode
from msprobe_lite.capture.torch_compat.compiler import is_compiling
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.operators.definitions.extensions.calls import Describe, KernelCall
from msprobe_lite.operators.schema import to_args_kwargs
from msprobe_lite.util import interrupts


class DescribedFunctions:
    """Wraps compiled functions for a source, and checks their kernels wherever operator calls are seen."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._kernels: dict[str, Kernel] = {}

    def wrap(self, original: Callable[..., Any], describe: Describe) -> Callable[..., Any]:
        """Return a function that calls `original`. A call that `describe` does not cover is an unknown kernel."""

        @wraps(original, updated=())
        def checked(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not self._source.is_installed:
                return original(*args, **kwargs)
            calls = _described(describe, args, kwargs) if self._sees_calls() else None
            returned = self._run(calls, partial(original, *args, **kwargs)) if calls else original(*args, **kwargs)
            # Its backward pass may be checked although it was not.
            if isinstance(returned, Tensor) and returned.grad_fn is not None:
                for call in calls or _described(describe, args, kwargs):
                    if call.backward is not None:
                        returned.grad_fn.register_hook(partial(self._after_node, call.backward))
            return returned

        return checked

    def _sees_calls(self) -> bool:
        """Return whether the dispatch mode is on. In a window's backward pass, it is so only in some nodes."""
        if not self._source.is_active or is_capture_disabled():
            return False
        return any(isinstance(mode, CaptureMode) for mode in _get_current_dispatch_mode_stack())

    def _run(self, calls: list[KernelCall], run: Callable[[], Any]) -> Any:
        pipeline = self._source.pipeline
        with _out_of_sight():
            pending = [
                pipeline.begin(self._kernel_of(call), *to_args_kwargs(call.op, call.arguments)) for call in calls
            ]
        mark = pipeline.unseen_writes.mark()
        returned = run()
        with _out_of_sight():
            pipeline.unseen_writes.take_since(mark)
            for call, each in zip(calls, pending, strict=True):
                self._finish(call, each, returned)
        return returned

    def _finish(self, call: KernelCall, pending: PendingCall, returned: Any) -> None:
        pipeline, kernel = self._source.pipeline, self._kernel_of(call)
        try:
            result = call.result_of(returned)
            pipeline.unseen_writes.mark_written([result, *map(call.arguments.get, kernel.written)])
        except Exception as error:
            pipeline.drop_call(kernel.name, error)
        else:
            pending.finish(result)

    def _after_node(
        self, describe: Callable[[Sequence[Tensor]], KernelCall], results: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> None:
        """Check a node's kernel once it has run. It writes none of its inputs."""
        if self._sees_calls() and gradients[0] is not None:
            self._run([describe(gradients)], lambda: results)

    def _kernel_of(self, call: KernelCall) -> Kernel:
        return self._kernels.get(call.name) or self._kernels.setdefault(call.name, kernel_of(call.op))


def _described(describe: Describe, args: Args, kwargs: Kwargs) -> list[KernelCall]:
    with interrupts.suppress(AttributeError, RuntimeError, TypeError, ValueError), _out_of_sight():
        return describe(*args, **kwargs)
    return []


@contextlib.contextmanager
def _out_of_sight() -> Iterator[None]:
    """Work as inside a dispatch mode's handler: with no mode, no autograd and no autocast."""
    with no_modes(), torch._C._AutoDispatchBelowAutograd(), torch._C._DisableAutocast():
        yield
