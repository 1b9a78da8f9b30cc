"""Sees every operator call that passes through torch's dispatcher, with a dispatch mode."""

import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import is_inference_mode_enabled
from torch._ops import OpOverload

from msprobe_lite.capture import composites
from msprobe_lite.capture.context.graph import nodes_made_in
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs, kernel_of
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.sampled_call import Capture, OnResult
from msprobe_lite.capture.sampling.signature import bucket_key
from msprobe_lite.capture.sources import wrappers
from msprobe_lite.capture.sources.base import Source
from msprobe_lite.capture.sources.collectives import CollectiveSource
from msprobe_lite.capture.sources.threads import ThreadModes
from msprobe_lite.capture.sources.work_detector import is_arithmetic
from msprobe_lite.capture.torch_compat.capture_mode import is_wrapper_subclass, pop_for_node
from msprobe_lite.capture.torch_compat.redispatching import redispatch
from msprobe_lite.capture.torch_compat.state import next_sequence_nr, storage_id
from msprobe_lite.operators.higher_order import handles_random_state
from msprobe_lite.records.gaps import UnseenWork
from msprobe_lite.records.tree import tensors_in

# By the storage of a tensor that is only a handle to some data: what captures the calls that take it, given the usual
# capture first. The handle's owner keeps the entry alive.
HANDLES: weakref.WeakValueDictionary[int, Callable[..., OnResult | None]] = weakref.WeakValueDictionary()


class DispatcherSource(Source):
    """Keeps a dispatch mode on each thread's stack during checked steps, and shows its calls to the pipeline.

    A mode can be pushed and popped only at safe points. So it may be on the stack while the source is inactive, and
    then only runs the calls; or it may be missing for a while although the source is active.

    Args:
        collectives: Captures the collectives among the calls, and is told of each call that may read their outputs.
    """

    def __init__(self, collectives: CollectiveSource) -> None:
        super().__init__()
        self._collectives = collectives
        # By `id`, because an overload's own hash is slow. The kernel keeps its overload alive.
        self._kernels: dict[int, Kernel] = {}
        self._threads = ThreadModes(self._dispatch, self._dispatch_free)
        # The autograd nodes that would compute other bits under a mode, each as `_node_key` gives it.
        self._nodes_to_avoid: set[tuple[int, str]] = set()

    @property
    def is_mode_on_stack(self) -> bool:
        """Whether the dispatch mode of some thread that has trained is on its stack, active or not."""
        others = self._threads.others().values()
        return self._threads.current.on_stack or any(mode.on_stack and not mode.is_free for mode in others)

    @property
    def sees_calls(self) -> bool:
        """Whether the calling thread's operator calls reach the pipeline now."""
        return self.is_active and self._threads.current.on_stack

    @property
    def has_thread_trained(self) -> bool:
        """Whether the calling thread has attached, or has run a model or an optimizer."""
        return self._threads.current.has_trained

    def install(self, pipeline: CapturePipeline) -> None:
        """Give new threads a mode. That of the calling thread is pushed only when the source becomes active."""
        super().install(pipeline)
        self._threads.start()

    def set_active(self, active: bool) -> None:
        """Push or pop the calling thread's mode, if that is safe here."""
        super().set_active(active)
        if self.is_active:
            self.enter_thread()
        else:
            self.leave_thread()

    def flush(self) -> None:
        """Forget the autograd nodes of the step."""
        self._nodes_to_avoid.clear()

    def uninstall(self) -> None:
        """Leave new threads alone. Each mode is popped at the first safe `set_active` on its thread."""
        super().uninstall()
        self._threads.stop()

    def enter_block(self) -> None:
        """Push the mode at the start of a session, even inside `inference_mode`."""
        if self.is_active:
            self._threads.current.try_push(even_in_inference=True)

    def around_inference_mode(self, switch: Callable[[], Any]) -> Any:
        """Return `switch()`, which starts or ends an `inference_mode` block, and keep the mode working."""
        return self._threads.current.lift_around(switch)

    def close_window(self) -> bool:
        """Pop the mode in the middle of a forward pass, if that is safe. Return whether it is off the stack."""
        mode = self._threads.current
        mode.try_pop()
        return not mode.on_stack

    def watch_nodes(self, nodes: Iterable[Any], on_start: Callable[[], None]) -> list[Any]:
        """Have `on_start` called and the mode pushed whenever one of these autograd nodes runs. Return the handles."""
        mode = self._threads.current

        def enter(_gradients: Any) -> None:
            if self.is_active:
                on_start()
                mode.push_for_node()

        if self._nodes_to_avoid:
            nodes = (node for node in nodes if _node_key(node) not in self._nodes_to_avoid)
        return [node.register_prehook(enter) for node in nodes]

    def avoid_nodes(self, roots: Any) -> None:
        """Keep the mode out of the nodes of a backward pass in which torch would use another formula under it."""
        if keys := self._nodes_to_avoid.copy():
            for node in nodes_made_in(roots, range(min(keys)[0], max(keys)[0] + 1)):
                if _node_key(node) in keys:
                    node.register_prehook(pop_for_node)

    def bind_thread(self) -> None:
        """Check the calling thread by steps and windows from now on."""
        self._threads.bind()

    def other_threads(self, *, only_trained: bool) -> set[threading.Thread]:
        """Return the other living threads that have run a model or an optimizer, or else that have computed at all."""
        others = self._threads.others().items()
        return {thread for thread, mode in others if mode.has_trained or (mode.has_computed and not only_trained)}

    def enter_thread(self) -> None:
        """Push the calling thread's mode, if the step is checked."""
        if self.is_active:
            self._threads.current.try_push()

    def leave_thread(self) -> None:
        """Pop the calling thread's mode, unless the thread is free."""
        mode = self._threads.current
        if not (mode.is_free and self.is_installed):
            mode.try_pop()

    def _dispatch(self, op: Any, types: tuple[type, ...], args: Args, kwargs: Kwargs, is_chosen: bool = False) -> Any:
        """Run one call that has reached the mode. This runs for every call, so it is written for speed."""
        if not isinstance(op, OpOverload):
            return self._run_higher_order(op, args, kwargs)
        if types and any(map(is_wrapper_subclass, types)):
            return NotImplemented
        pipeline, collectives = self.pipeline, self._collectives
        if not (self.is_active or is_chosen) or (pipeline.must_leave_alone and pipeline.must_leave_alone()):
            return redispatch(op, args, kwargs)
        is_inside = pipeline.enclosing.op
        if (is_inside or is_inference_mode_enabled()) and composites.should_decompose(op, args, kwargs):
            return composites.run_inside(self._threads.current, op, args, kwargs)
        try:
            kernel = self._kernels.get(id(op)) or self._kernel_of(op)
            if collectives.pending:
                collectives.before_call(kernel, args, kwargs)
            key = kernel.may_be_entered and wrappers.key_to_enter(kernel, args, kwargs)
        except Exception as error:
            pipeline.drop_call(str(op), error)
            kernel = None
        if kernel is None:  # outside the handler, or the operator's own exception would be chained to ours
            return redispatch(op, args, kwargs)
        if (listener := pipeline.operator_listener) is not None:
            listener.before_operator(kernel, args, kwargs)
        if key:
            run = partial(composites.run_inside, self._threads.current, op, args, kwargs, key)
            return wrappers.run_wrapper(pipeline, kernel, args, kwargs, run, is_chosen)
        capture: Capture | None = collectives.capture if kernel.collective else None
        if not kernel.is_aten and HANDLES and (of_handle := _capture_of_handle(args)):
            capture = partial(of_handle, pipeline.default_capture)
        pending = pipeline.begin(kernel, args, kwargs, capture, is_chosen=is_chosen)
        result = op._op(*args, **kwargs) if pending.can_call_directly else redispatch(op, args, kwargs)
        pending.finish(result)
        if listener is not None:
            listener.after_operator(kernel, args, result)
        if is_inside or pipeline.is_full_step:
            try:
                pipeline.unseen_writes.observe(kernel, args, kwargs, result, bool(is_inside))
            except Exception as error:
                pipeline.internal_error(kernel.name, error)
        if kernel.backward_changes_under_mode and _makes_a_node(args):
            self._nodes_to_avoid.update(_possible_node_keys(op))
        if kernel.is_wait:
            collectives.after_wait(kernel, args)
        return result

    def _dispatch_free(self, op: Any, types: tuple[type, ...], args: Args, kwargs: Kwargs) -> Any:
        """Run a call of a thread that no window reaches. One that only prepares data is left alone."""
        if not isinstance(op, OpOverload) or (types and any(map(is_wrapper_subclass, types))):
            return self._dispatch(op, types, args, kwargs)
        mode, computes = self._threads.current, is_arithmetic(op)
        if computes and not self.is_installed:
            mode.remove_soon()
        mode.has_computed |= computes
        is_full_step = self.is_active and self.pipeline.is_full_step
        if self.pipeline.enclosing.op:
            return self._dispatch(op, types, args, kwargs, is_chosen=not is_full_step)
        if is_full_step:
            if mode.has_computed:
                return self._dispatch(op, types, args, kwargs)
            self.pipeline.unseen_writes.mark_written([args, kwargs])  # a buffer that the thread fills
        if not (computes and self.is_installed) or self._kernel_of(op).communicates:
            return redispatch(op, args, kwargs)
        variant, began = bucket_key("", "", (*args, *kwargs.values())), perf_counter()
        if not self.pipeline.take_turn(op, variant):
            return redispatch(op, args, kwargs)
        result = self._dispatch(op, types, args, kwargs, is_chosen=True)
        self.pipeline.charge_turn(op, variant, perf_counter() - began)
        return result

    def _kernel_of(self, op: OpOverload) -> Kernel:
        return self._kernels.get(id(op)) or self._kernels.setdefault(id(op), kernel_of(op))

    def _run_higher_order(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if self.is_active and (inside := wrappers.inside_of_functional_form(op, args, kwargs)):
            return composites.run_under(self._threads.current, inside)
        if self.is_active:
            if not handles_random_state(op):  # that is checked with its compiled graph
                self.pipeline.report_blind_spot(UnseenWork.COMPILED_CODE, f"the inside of {op} is not checked")
            self.pipeline.unseen_writes.reset()
        return op(*args, **kwargs)


def _capture_of_handle(args: Args) -> Callable[..., OnResult | None] | None:
    plain = (each for each in tensors_in(args) if composites.are_plain([each]))
    return next(filter(None, (HANDLES.get(storage_id(each)) for each in plain)), None)


def _node_key(node: Any) -> tuple[int, str]:
    """Return an autograd node's sequence number, and its name up to `Backward` in lower case."""
    return node._sequence_nr(), node.name().lower().partition("backward")[0]


def _possible_node_keys(op: OpOverload) -> list[tuple[int, str]]:
    """Return the keys that the node of the running call may have.

    An in-place call may have cloned its input after making its node. On a view, a further node will wrap that one.
    """
    number, name = next_sequence_nr(), op.overloadpacket.__name__.replace("_", "")
    return [(number - 2, name), (number - 1, name), (number, "torch::autograd::copyslices")]


def _makes_a_node(args: Args) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args))
