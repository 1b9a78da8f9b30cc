"""Defines `Change`, the base of the changes that see every operator call, and helpers that several of them use."""

import functools
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from msprobe_lite.capture.composites import are_plain
from msprobe_lite.capture.context.location import is_user_file, origin_at
from msprobe_lite.capture.context.module_hooks import ModuleHooks
from msprobe_lite.capture.context.modules import is_capture_disabled
from msprobe_lite.capture.kernel import Kernel, Kwargs
from msprobe_lite.capture.monitors.unseen_writes import Place
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.ranks import is_worker_process
from msprobe_lite.capture.sources.altering import AlteringSource
from msprobe_lite.capture.torch_compat.compiler import is_compiling, never_compiled
from msprobe_lite.capture.torch_compat.imports import ImportHook
from msprobe_lite.capture.torch_compat.patching import Patch
from msprobe_lite.capture.torch_compat.state import in_fake_mode, in_func_transform
from msprobe_lite.diagnose.events import AnyEvent, Observation, Request, append_event
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.tree import tensors_in

# How torch names the `autograd.Function` that it makes for `register_autograd`.
_GENERATED_PREFIX = "GeneratedBackwardFor_"
# By module of Triton: the class and the method that launch a kernel.
_LAUNCHES = {"triton.runtime.jit": ("JITFunction", "run"), "triton.runtime.interpreter": ("GridExecutor", "__call__")}


class Change(AlteringSource):
    """Changes one thing in a run of `diagnose`, and reports what it sees. Its patches last as long as the process."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._request, self._sent = request, set[Hashable]()

    def install(self, pipeline: CapturePipeline) -> None:
        """Take the pipeline of a new attachment. The first one has the patches put in place."""
        is_first = not self.is_installed
        super().install(pipeline)
        if is_first:
            ModuleHooks(never_compiled(lambda *_: None), self._on_module_end).add()
            self.patch()

    def uninstall(self) -> None:
        """Stay in place, for the next attachment."""

    def patch(self) -> None:
        """Patch what the change needs beside the operator calls."""

    def on_model_end(self, output: Any) -> None:
        """Look at the output of an outermost module."""

    @property
    def is_outside_modules(self) -> bool:
        """Whether the calling thread runs the script's own code."""
        return self.pipeline.modules.current is None

    def around_launches(self, around: Callable[..., Any]) -> None:
        """Route each launch of a Triton kernel through `around(launch, kernel, *args, **kwargs)`."""

        def patch(owner: str, method: str, module: Any) -> None:
            Patch(getattr(module, owner), method, around)

        for name, target in _LAUNCHES.items():
            ImportHook(name, functools.partial(patch, *target), self.pipeline.internal_error)

    def origin(self, place: Place) -> Origin:
        """Return the origin of something that happens at `place` in this step."""
        return origin_at(place.location, self.pipeline.steps.number, place.phase)

    def send(self, event: AnyEvent) -> None:
        """Pass an event to `diagnose`."""
        if not is_worker_process():
            append_event(self._request.folder, event)

    def observe(self, origin: Origin, message: str, *, is_proof: bool = False) -> None:
        """Report something, once for each place. What is no proof is reported once in each step."""
        key = (origin.module, origin.source, is_proof or origin.step)
        if key not in self._sent:
            self._sent.add(key)
            self.send(Observation(origin, self.pipeline.modules.class_name(origin.module), message, is_proof))

    @never_compiled
    def _on_module_end(self, module: nn.Module, output: Any, _frame: FrameType) -> None:
        if self.is_installed and not (is_capture_disabled() or self.pipeline.modules.is_inner(module)):
            self.on_model_end(output)


def outputs_of(kernel: Kernel, arguments: Kwargs, result: Any) -> list[Tensor]:
    """Return the dense tensors that a call has returned or written."""
    return dense(tensors_in([result, [arguments.get(name) for name in kernel.written]]))


def dense(tensors: list[Tensor]) -> list[Tensor]:
    """Return those of the tensors that have elements in memory of their own device."""
    return [each for each in tensors if are_plain([each]) and each.numel() and not each.is_meta]


def describe_line(place: Place) -> str:
    """Return a place as a message names it, as in `model.py:12 in layers.0`."""
    module, filename, line, _ = place.location
    return f"{filename.rpartition('/')[2]}:{line}" + (f" in {module}" if module else "")


def is_users_frame(frame: FrameType) -> bool:
    """Return whether a frame runs the user's code, and not torch's, Triton's or ours."""
    return is_user_file(frame.f_code.co_filename)


def function_name(function: type) -> str:
    """Return the name by which a user knows an `autograd.Function`."""
    return function.__name__.removeprefix(_GENERATED_PREFIX)


def around_custom_functions(around: Callable[..., Any]) -> None:
    """Route each call of a user's `autograd.Function` through `around(apply, function, *args, **kwargs)`."""
    original = vars(torch.autograd.Function)["apply"].__func__

    @functools.wraps(original)
    def apply(function: type, *args: Any, **kwargs: Any) -> Any:
        is_torchs = function.__module__.startswith("torch.") and not function.__name__.startswith(_GENERATED_PREFIX)
        if is_torchs or is_compiling() or is_capture_disabled() or in_func_transform() or in_fake_mode():
            return original(function, *args, **kwargs)
        return around(functools.partial(original, function), function, *args, **kwargs)

    setattr(torch.autograd.Function, "apply", classmethod(never_compiled(apply)))  # noqa: B010 (for mypy)
