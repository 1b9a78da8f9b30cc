"""Gives custom kernels contiguous tensors, with guard bands before and after each."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from msprobe_lite.capture import devices
from msprobe_lite.capture.context.location import user_frame
from msprobe_lite.capture.context.modules import is_capture_disabled
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.monitors.unseen_writes import Place
from msprobe_lite.capture.sources.extensions import is_extension, takes_tensors
from msprobe_lite.capture.torch_compat.compiler import is_compiling, never_compiled
from msprobe_lite.capture.torch_compat.patching import Patch
from msprobe_lite.capture.torch_compat.state import in_backward, no_modes
from msprobe_lite.diagnose.changes.base import Change, around_custom_functions, dense, function_name, is_users_frame
from msprobe_lite.diagnose.events import Request
from msprobe_lite.operators.slicing.memory import overlaps
from msprobe_lite.records.result import api_name
from msprobe_lite.records.tree import tensors_in

_GUARD_BYTES, _GUARD_VALUE = 4096, 0x5A
# A larger tensor that is contiguous already, such as a cache, is not copied.
_MAX_GUARDED_BYTES = 256 << 20


class _Moved:
    """A tensor whose elements lie in a contiguous copy between two guard bands, until `restore`."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._original = tensor, tensor.data
        self.shape, self.strides, self.was_contiguous = tuple(tensor.shape), tensor.stride(), tensor.is_contiguous()
        nbytes = tensor.numel() * tensor.element_size()
        self._memory = torch.full((nbytes + 2 * _GUARD_BYTES,), _GUARD_VALUE, dtype=torch.uint8, device=tensor.device)
        self._copy = self._memory[_GUARD_BYTES:-_GUARD_BYTES].view(tensor.dtype).view(tensor.shape)
        self._before = self._copy.copy_(self._original).view(-1).view(torch.uint8).clone()
        tensor.data = self._copy

    def restore(self) -> str:
        """Give the tensor its own memory back, with the new values. Return where a guard band was written, or ""."""
        if not torch.equal(self._before, self._memory[_GUARD_BYTES:-_GUARD_BYTES]) and 0 not in self.strides:
            self._original.copy_(self._copy)
        self.tensor.data = self._original
        bands = {"before the start": self._memory[:_GUARD_BYTES], "past the end": self._memory[-_GUARD_BYTES:]}
        return next((where for where, band in bands.items() if bool((band != _GUARD_VALUE).any())), "")


class _Thread(threading.local):
    def __init__(self) -> None:
        # By the tensor's id: those that have been moved for the next kernel.
        self.moved: dict[int, _Moved] = {}
        self.is_in_kernel = False


class ContiguousInputs(Change):
    """Moves the tensors of operators of other libraries, Triton launches, extensions and `autograd.Function`.

    A launcher passes strides and addresses as plain numbers, so a tensor is moved as soon as they are asked for.
    """

    takes_wrappers = True

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._thread = _Thread()
        # The functions that have launched a Triton kernel, each with the step in which it first did.
        self._launchers: dict[CodeType, int] = {}

    def patch(self) -> None:
        """Patch every way in which a custom kernel gets a tensor."""
        around_custom_functions(self._apply)
        Patch(Tensor, "stride", self._stride)
        Patch(Tensor, "data_ptr", self._data_ptr)
        Patch(ExtensionFileLoader, "exec_module", self._load)
        self.around_launches(self._launch)

    def run_call(self, kernel: Kernel, args: Args, kwargs: Kwargs, place: Place) -> Any:
        """Run the call. A kernel that was given an address has run by now, so its tensors are moved back first."""
        if not self._thread.is_in_kernel:
            if not kernel.allocates:
                self._restore("the kernel that is given its address", place)
            if kernel.spec.is_third_party and kernel.spec.computes and not kernel.communicates:
                return self._run_moved(
                    api_name(kernel.name), lambda: self.run_kernel(kernel, args, kwargs), args, kwargs
                )
        return self.run_kernel(kernel, args, kwargs)

    def on_model_end(self, output: Any) -> None:
        """Move back what the model's last kernel was given."""
        self._restore("the kernel that is given its address", self.place())

    def _run_moved(self, name: str, run: Callable[[], Any], args: Args, kwargs: Kwargs) -> Any:
        if self._thread.is_in_kernel or is_capture_disabled():
            return run()
        tensors, place = dense(tensors_in([args, kwargs])), self.place()
        for tensor in tensors:
            # Two views of one storage may overlap on purpose.
            if not any(other is not tensor and overlaps(other, tensor) for other in tensors):
                self._move(tensor)
        self._thread.is_in_kernel = True
        try:
            return run()
        finally:
            self._thread.is_in_kernel = False
            self._restore(name, place)

    def _move(self, tensor: Tensor) -> None:
        if id(tensor) in self._thread.moved or not dense([tensor]) or devices.is_capturing_graph(tensor.device):
            return
        is_too_large = tensor.is_contiguous() and tensor.numel() * tensor.element_size() > _MAX_GUARDED_BYTES
        if not (is_too_large or devices.has_private_format(tensor) or tensor.is_conj()):
            with no_modes(), torch.no_grad(), torch.inference_mode(tensor.is_inference()):
                self._thread.moved[id(tensor)] = _Moved(tensor)

    def _restore(self, name: str, place: Place) -> None:
        while self._thread.moved:
            moved = self._thread.moved.popitem()[1]
            with no_modes(), torch.no_grad(), torch.inference_mode(moved.tensor.is_inference()):
                where = moved.restore()
            if where:
                message = f"{name} writes {where} of a tensor of shape {moved.shape}"
                self.observe(self.origin(place), message, is_proof=True)
            if not moved.was_contiguous:
                self._note_strides(name, place, moved.shape, moved.strides)

    def _note_strides(self, name: str, place: Place, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        message = f"{name} is given a tensor of shape {shape} with the strides {strides}, and does not follow them"
        self.observe(self.origin(place), message)

    @never_compiled
    def _launch(self, launch: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        frame, step = user_frame(sys._getframe(1)), self.pipeline.steps.completed
        # A new launcher has read its strides already, so its tensors are moved only from the next step on.
        if frame is None or self._launchers.setdefault(frame.f_code, step) == step:
            return launch(kernel, *args, **kwargs)
        return self._run_moved(kernel.fn.__name__, lambda: launch(kernel, *args, **kwargs), args, kwargs)

    def _stride(self, stride: Callable[..., Any], tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if not (is_compiling() or self._thread.is_in_kernel):
            step = self.pipeline.steps.completed
            if self._launchers.get(sys._getframe(2).f_code, step) < step:
                self._move(tensor)
        return stride(tensor, *args, **kwargs)

    def _data_ptr(self, data_ptr: Callable[..., int], tensor: Tensor) -> int:
        if not (is_compiling() or self._thread.is_in_kernel) and is_users_frame(frame := sys._getframe(2)):
            # A launcher that reads strides may have done so already.
            is_safe = tensor.is_contiguous() or "stride" not in frame.f_code.co_names
            if is_safe and (in_backward() or not self.is_outside_modules):
                self._move(tensor)
        return data_ptr(tensor)

    def _load(self, execute: Callable[..., None], loader: Any, module: ModuleType) -> None:
        execute(loader, module)
        for name, function in [*vars(module).items()] if is_extension(module) else ():
            if isinstance(function, BuiltinFunctionType) and takes_tensors(function):

                def call(original: Callable[..., Any], /, *args: Any, _name: str = name, **kwargs: Any) -> Any:
                    return self._run_moved(_name, lambda: original(*args, **kwargs), args, kwargs)

                Patch(module, name, call)

    def _apply(self, apply: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make the inputs of an `autograd.Function` contiguous, and later the gradients that its backward is given."""
        name, place = function_name(function), self.place()

        def contiguous(tensor: Tensor, method: str = "forward") -> Tensor:
            if not dense([tensor]) or tensor.is_contiguous():
                return tensor
            self._note_strides(f"{name}.{method}", place, tuple(tensor.shape), tensor.stride())
            return tensor.contiguous()

        given = tree_map_only(Tensor, contiguous, args)
        before = [each.detach().clone() if each is not own else None for each, own in _pairs(given, args)]
        result = apply(*given, **kwargs)
        for (copy, own), values in zip(_pairs(given, args), before, strict=True):
            if values is not None and not torch.equal(values.nan_to_num(), copy.detach().nan_to_num()):
                own.data.copy_(copy.detach())
        for node in {each.grad_fn for each in tensors_in(result) if isinstance(each.grad_fn, function._backward_cls)}:
            node.register_prehook(partial(tree_map_only, Tensor, partial(contiguous, method="backward")))
        return result


def _pairs(first: Any, second: Any) -> list[tuple[Tensor, Tensor]]:
    return [*zip(tensors_in(first), tensors_in(second), strict=True)]
