"""Captures the calls of the functions and modules that the user has passed to `watch`.

Their reference is Python code, which is never sent to a server. So they are checked in the training process, and only
the verdict is sent.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial, wraps
from typing import Any, ClassVar, Protocol

import msgspec
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from msprobe_lite.capture.context.modules import is_capture_disabled
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.sampled_call import OnResult, SampledCall
from msprobe_lite.capture.shadow.reference_thread import run_on_reference_thread
from msprobe_lite.capture.snapshot.call import CallSnapshot, attach_copies
from msprobe_lite.capture.snapshot.host_copy import snapshot_of, stored_bytes
from msprobe_lite.capture.sources.base import Source
from msprobe_lite.capture.sources.function_gradients import GradientRecorder, InputGradients, OutputGradients
from msprobe_lite.capture.sources.function_reference import ReferenceCall, WatchedFunction
from msprobe_lite.capture.sources.replacement import ReplacementSource
from msprobe_lite.capture.torch_compat.compiler import is_compiling
from msprobe_lite.capture.torch_compat.state import in_func_transform, next_sequence_nr
from msprobe_lite.capture.torch_compat.versions import autocast_dtype
from msprobe_lite.errors import NotCapturable
from msprobe_lite.records.call import Call, TensorSnapshot
from msprobe_lite.records.result import OutputResult, Result, RuleName, Status

# The reference runs several times in fp64 on this host, while training waits.
_MAX_FUNCTION_BYTES = 256 << 20

# Takes a call's tensors by name, and the context in which to run the forward pass. Returns what the call should have.
Recompute = Callable[[dict[str, Tensor], AbstractContextManager[Any]], Any]


class FunctionChecker(Protocol):
    """Compares a call with a Python reference. It is passed in, because capture does not import the comparison."""

    def check(self, call: Call, recompute: Recompute, autocast: torch.dtype | None, labels: list[str]) -> Result:
        """Return the verdict on a call, with `labels` for its results."""

    def run_in_fp64(self, call: Call, recompute: Recompute) -> Mapping[str, Any]:
        """Run `recompute` on fp64 copies of the call's tensors, and return its results by label."""


class FunctionSource(Source):
    """Shows the calls of watched functions to the pipeline, and checks those that are sampled.

    `watch` may be called before `attach`, so its wrappers look for `FunctionSource.current` at each call.
    """

    current: ClassVar["FunctionSource | None"] = None

    def __init__(self, checker: FunctionChecker) -> None:
        super().__init__()
        self._checker = checker
        self._kernels: dict[str, Kernel] = {}

    def install(self, pipeline: CapturePipeline) -> None:
        """Become the source that all watched functions use."""
        super().install(pipeline)
        FunctionSource.current = self

    def uninstall(self) -> None:
        """Let the watched functions run unchecked."""
        super().uninstall()
        if FunctionSource.current is self:
            FunctionSource.current = None

    def begin(self, function: WatchedFunction, module: nn.Module | None, args: Args, kwargs: Kwargs) -> OnResult | None:
        """Show the pipeline a call that is about to run. Return None if calls are not being checked here and now.

        Otherwise, the returned function takes the call's result.

        Args:
            function: The name and the reference.
            module: The watched module, whose parameters and buffers count as inputs. None for a function.
            args: The call's positional arguments.
            kwargs: Its keyword arguments.
        """
        if not self.is_active or is_capture_disabled() or in_func_transform():
            return None
        try:
            kernel = self._kernel_of(function)
            reference = ReferenceCall(function, module, args, kwargs)
        except Exception as error:
            self.pipeline.internal_error("a watched function", error)
            return None
        # Whether gradients are recorded is part of the signature, so that the backward pass is checked too.
        settings = (*reference.plain_values, torch.is_grad_enabled())
        pending = self.pipeline.begin(kernel, settings, reference.tensors, partial(self._capture, reference))
        writes = self.pipeline.unseen_writes
        mark, first_node = writes.mark(), next_sequence_nr()

        def finish(result: Any) -> None:
            # Whatever has computed inside it is checked by its reference.
            writes.take_since(mark)
            writes.cover_nodes(range(first_node, next_sequence_nr()))
            writes.mark_written([args, kwargs, tree_flatten(result)[0]])
            pending.finish(result)

        return finish

    def watched_ops(self) -> list[str]:
        """Return the `op` of each function that has been called in a checked step."""
        return [*self._kernels]

    def _kernel_of(self, function: WatchedFunction) -> Kernel:
        op = function.kind.op(function.name)
        return self._kernels.get(op) or self._kernels.setdefault(op, Kernel(op, is_wrapper=True))

    def _capture(self, reference: ReferenceCall, sampled: SampledCall, _settings: Args, tensors: Kwargs) -> OnResult:
        sampled.charge()
        reference.require_immutable_arguments()
        if sum(map(stored_bytes, tensors.values())) > _MAX_FUNCTION_BYTES:
            raise NotCapturable(f"its tensors exceed {_MAX_FUNCTION_BYTES >> 20} MiB; watch it on a smaller batch")
        # The gradient hooks keep `reference` until the backward pass, and must not keep the user's tensors.
        reference.tensors = {}
        call = _WatchedCall(sampled, reference, self._checker, tensors)
        return partial(call.finish, CallSnapshot(sampled.header, tensors))


def begin_watched(function: WatchedFunction, module: nn.Module | None, args: Args, kwargs: Kwargs) -> OnResult | None:
    """Pass a call to `FunctionSource.begin`, if a session is attached."""
    source = FunctionSource.current
    return source.begin(function, module, args, kwargs) if source else None


def is_replaced(function: WatchedFunction) -> bool:
    """Return whether `replace` has the function's reference run in its place, here and now."""
    source = ReplacementSource.current
    if source is None or is_compiling() or is_capture_disabled():
        return False
    return source.replaces(function.kind.op(function.name))


def with_watch(original: Callable[..., Any], function: WatchedFunction) -> Callable[..., Any]:
    """Return a wrapper that has the calls of `original` checked while a session is attached."""

    @wraps(original, updated=())
    def watched(*args: Any, **kwargs: Any) -> Any:
        if is_replaced(function):
            return function.reference(*args, **kwargs)
        finish = None if is_compiling() else begin_watched(function, None, args, kwargs)
        result = original(*args, **kwargs)
        if finish is not None:
            finish(result)
        return result

    return watched


class _WatchedCall:
    """Checks one sampled call: its outputs when it returns, and its gradients after the backward pass."""

    def __init__(
        self, sampled: SampledCall, reference: ReferenceCall, checker: FunctionChecker, tensors: dict[str, Tensor]
    ) -> None:
        self._sampled, self._reference, self._checker = sampled, reference, checker
        self._autocast = autocast_dtype(sampled.header.device.type)
        self._gradients = GradientRecorder(tensors if torch.is_grad_enabled() else {})
        self._inputs: dict[str, TensorSnapshot] = {}

    def finish(self, snapshot: CallSnapshot, result: Any) -> None:
        try:
            outputs = tree_flatten(result)[0]
            call = snapshot.finish(outputs)
            self._inputs = call.arguments
            self._check_and_send(call, partial(self._check_forward, call))
        except Exception as error:
            self._sampled.send(self._sampled.skipped(error))
            return
        if self._gradients.input_names:
            try:
                self._gradients.register_hooks(outputs, self._check_gradients, self._skip_gradients)
            except Exception as error:
                self._skip_gradients(error)

    def _check_forward(self, call: Call) -> Result:
        labels = [f"output {position}" for position in range(len(call.result))]
        result = self._checker.check(call, torch.no_grad()(self._reference.run), self._autocast, labels)
        if result.status in (Status.SKIP, Status.ERROR) or not self._has_lost_gradient(call):
            return result
        message = "no gradient flows through it, as one does through its reference: it needs a backward"
        lost = OutputResult("the gradients", Status.ERROR, RuleName.LAYOUT, message)
        return Result(call.op, call.origin, Status.ERROR, message, (*result.outputs, lost))

    def _has_lost_gradient(self, call: Call) -> bool:
        """Return whether an output of the reference requires a gradient, although none of the call's does."""
        floats = [each for each in call.result if isinstance(each, TensorSnapshot) and each.dtype.is_floating_point]
        if not (self._gradients.input_names and floats) or any(each.requires_grad for each in floats):
            return False

        def has_gradient(tensors: dict[str, Tensor], context: AbstractContextManager[Any]) -> bool:
            _, outputs = self._run_with_autograd(tensors, context)
            return any(getattr(output, "requires_grad", False) for output in outputs)

        return bool(self._checker.run_in_fp64(call, has_gradient)["output 0"])

    def _run_with_autograd(
        self, tensors: dict[str, Tensor], context: AbstractContextManager[Any]
    ) -> tuple[dict[str, Tensor], list[Any]]:
        """Return the leaves that stand for the inputs which require gradients, and the reference's outputs."""
        leaves = {name: tensors[name].detach().requires_grad_() for name in self._gradients.input_names}
        # Clones, since the reference may write its inputs.
        inputs = {name: leaves.get(name, tensor).clone() for name, tensor in tensors.items()}
        return leaves, self._reference.run(inputs, context)

    def _check_gradients(self, of_outputs: OutputGradients, of_inputs: InputGradients) -> None:
        if not (of_outputs and of_inputs):
            return
        names = {position: f"the gradient of output {position}" for position in of_outputs}

        def recompute(tensors: dict[str, Tensor], context: AbstractContextManager[Any]) -> list[Tensor]:
            leaves, outputs = self._run_with_autograd(tensors, context)
            terms = [(outputs[position] * tensors[name].conj()).real.sum().double() for position, name in names.items()]
            wanted = [leaves[name] for name in of_inputs]
            grads = torch.autograd.grad(torch.stack(terms).sum(), wanted, allow_unused=True)
            return [
                torch.zeros_like(leaf) if grad is None else grad.to_dense()
                for leaf, grad in zip(wanted, grads, strict=True)
            ]

        arguments = self._inputs | {name: of_outputs[position] for position, name in names.items()}
        totals = [_accumulate(grads, self._inputs[name]) for name, grads in of_inputs.items()]
        call = attach_copies(self._backward_header(), arguments, totals)
        labels = [f"the gradient of `{name}`" for name in of_inputs]
        self._check_and_send(call, partial(self._checker.check, call, recompute, self._autocast, labels))

    def _skip_gradients(self, error: Exception) -> None:
        self._sampled.send(self._sampled.skipped(error, self._backward_header()))

    def _backward_header(self) -> Call:
        header = self._sampled.header
        return replace(header, origin=msgspec.structs.replace(header.origin, phase="backward"))

    def _check_and_send(self, call: Call, check: Callable[[], Result]) -> None:
        began = time.perf_counter()
        verdict = run_on_reference_thread(check)
        self._sampled.charge_later(time.perf_counter() - began)
        if verdict.status is Status.ERROR and self._reference.dropped_hooks:
            reason = "it differs from its reference, which runs without the hooks on its submodules"
            verdict = Result.skipped(call.op, call.origin, f"{reason}: {verdict.message}")
        self._sampled.send(Call(call.op, call.origin, call.device, signature=call.signature, verdict=verdict))


def _accumulate(grads: list[TensorSnapshot], like: TensorSnapshot) -> TensorSnapshot:
    """Add up the gradients that were sent to one input, and undo any broadcast, as autograd does."""
    total = torch.zeros(like.shape, dtype=like.dtype, device="cpu")
    for grad in grads:
        total += grad.tensor().sum_to_size(like.shape)
    return replace(snapshot_of(total), device=like.device)
