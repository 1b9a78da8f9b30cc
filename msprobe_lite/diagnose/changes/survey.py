"""Finds out which experiments apply to a program. It changes nothing."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from msprobe_lite.capture import devices
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.monitors.unseen_writes import Place
from msprobe_lite.capture.sources.extensions import may_have_extensions
from msprobe_lite.capture.sources.function import FunctionSource
from msprobe_lite.capture.torch_compat.compiler import has_compiled_code
from msprobe_lite.capture.torch_compat.patching import Patch
from msprobe_lite.diagnose.changes.base import around_custom_functions, is_users_frame
from msprobe_lite.diagnose.changes.readings import Readings
from msprobe_lite.diagnose.events import Feature, Found
from msprobe_lite.operators import schema
from msprobe_lite.records.result import api_name
from msprobe_lite.records.tree import tensors_in


class Survey(Readings):
    """Reports each `Feature` when it first shows."""

    def patch(self) -> None:
        """Look at the kernels outside the dispatcher too."""
        self._found: set[Found] = set()
        around_custom_functions(self._on_function)
        Patch(torch.Tensor, "data_ptr", self._on_pointer)
        self.around_launches(self._on_launch)

    def flush(self) -> None:
        """Look for the features that no single call shows."""
        if has_compiled_code():
            self._note(Feature.COMPILER)
        if self.pipeline.steps.completed == 1 and may_have_extensions():
            self._note(Feature.CUSTOM_KERNELS)
        for op in FunctionSource.current.watched_ops() if FunctionSource.current else ():
            self._note(Feature.REFERENCES, api_name(op))

    def run_call(self, kernel: Kernel, args: Args, kwargs: Kwargs, place: Place) -> Any:
        """Run the call, and note the features that it shows."""
        result = super().run_call(kernel, args, kwargs, place)
        spec, outputs, in_module = kernel.spec, tensors_in(result), not self.is_outside_modules
        device = devices.device_of(outputs, None)
        arguments = schema.with_defaults(kernel.op, kernel.named_arguments(args, kwargs))
        is_custom = spec.is_third_party and spec.computes and not kernel.communicates
        features = {
            Feature.FRESH_MEMORY: kernel.allocates,
            Feature.ASYNCHRONY: kernel.communicates or devices.has_events(device),
            Feature.GRAPHS: in_module and devices.is_capturing_graph(device),
            Feature.CUSTOM_KERNELS: is_custom or bool(self.pipeline.enclosing.op),
            Feature.LOW_PRECISION: any(each.dtype in (torch.float16, torch.bfloat16) for each in outputs),
            Feature.RANDOMNESS: in_module and spec.computes and spec.may_draw(arguments),
        }
        for feature in filter(features.get, features):
            self._note(feature)
        if spec.reference and not (spec.is_aten or kernel.communicates):
            self._note(Feature.REFERENCES, api_name(kernel.name), place.location[0])
        return result

    def _on_function(self, apply: Callable[..., Any], _function: type, /, *args: Any, **kwargs: Any) -> Any:
        result = apply(*args, **kwargs)
        self._note(Feature.CUSTOM_KERNELS)
        if any(each.requires_grad for each in tensors_in(result)):
            self._note(Feature.CUSTOM_BACKWARD)
        return result

    def _on_pointer(self, data_ptr: Callable[..., int], tensor: torch.Tensor) -> int:
        if not self.is_outside_modules and is_users_frame(sys._getframe(2)):
            self._note(Feature.CUSTOM_KERNELS)
        return data_ptr(tensor)

    def _on_launch(self, launch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._note(Feature.CUSTOM_KERNELS)
        return launch(*args, **kwargs)

    def _note(self, feature: Feature, name: str = "", module: str = "") -> None:
        if (found := Found(feature, name, module)) not in self._found:
            self._found.add(found)
            self.send(found)
