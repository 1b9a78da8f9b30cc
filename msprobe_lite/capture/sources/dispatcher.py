"""Sees every operator call that passes through torch's dispatcher, with a dispatch mode."""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import is_inference_mode_enabled
from torch._ops import OpOverload

from msprobe_lite.capture.context.graph import nodes_made_in
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs, kernel_of
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.ranks import is_worker_process
from msprobe_lite.capture.sources import composites
from msprobe_lite.capture.sources.base import Source
from msprobe_lite.capture.sources.blind_spots import BlindSpotDetector
from msprobe_lite.capture.sources.capture_mode import CaptureMode, is_wrapper_subclass, pop_for_node
from msprobe_lite.capture.sources.collectives import CollectiveSource
from msprobe_lite.capture.torch_compat.redispatching import redispatch
from msprobe_lite.capture.torch_compat.state import in_backward, next_sequence_nr
from msprobe_lite.records.gaps import UnseenWork
from msprobe_lite.records.tree import tensors_in


class DispatcherSource(Source):
    """Keeps a dispatch mode on torch's stack during checked steps, and shows its calls to the pipeline.

    The mode can be pushed and popped only at safe points. So it may be on the stack while the source is inactive, and
    then only runs the calls; or it may be missing for a while although the source is active.

    Its blind spots are other threads, compiled code and graph replays.

    Args:
        collectives: Captures the collectives among the calls, and is told of each call that may read their outputs.
    """

    def __init__(self, collectives: CollectiveSource) -> None:
        super().__init__()
        self._collectives = collectives
        self._blind_spots = BlindSpotDetector()
        # By `id`, because an overload's own hash is slow. The kernel keeps its overload alive.
        self._kernels: dict[int, Kernel] = {}
        self._first_mode = CaptureMode(self._dispatch)
        self._follows_threads = False
        # Each thread has its own mode stack. This is empty until `follow_threads`.
        self._thread_modes: weakref.WeakKeyDictionary[threading.Thread, CaptureMode] = weakref.WeakKeyDictionary()
        # The autograd nodes that would compute other bits under a mode, each as `_node_key` gives it.
        self._nodes_to_avoid: set[tuple[int, str]] = set()

    @property
    def is_mode_on_stack(self) -> bool:
        """Whether the dispatch mode is on the stack, active or not."""
        return self._mode.on_stack

    @property
    def sees_calls(self) -> bool:
        """Whether operator calls reach the pipeline now."""
        return self.is_active and self._mode.on_stack

    @property
    def is_own_thread(self) -> bool:
        """Whether the calling thread is one whose calls are checked."""
        return threading.get_ident() == self._mode.thread

    def install(self, pipeline: CapturePipeline) -> None:
        """Start looking for blind spots. The mode is pushed only when the source becomes active."""
        super().install(pipeline)
        self._blind_spots.start(pipeline)

    def set_active(self, active: bool) -> None:
        """Push or pop the mode, if that is safe here."""
        super().set_active(active)
        if self.is_active:
            self._mode.try_push()
        else:
            self._mode.try_pop()

    def flush(self) -> None:
        """Report compiled code that has run, and forget the autograd nodes of the step."""
        self._nodes_to_avoid.clear()
        self._blind_spots.report_compiled_code()

    def uninstall(self) -> None:
        """Stop looking for blind spots. The mode is popped at the first safe `set_active`."""
        super().uninstall()
        self._blind_spots.stop()

    def enter_block(self) -> None:
        """Push the mode at the start of a session, even inside `inference_mode`."""
        if self.is_active:
            self._mode.try_push(even_in_inference=True)

    def around_inference_mode(self, switch: Callable[[], Any]) -> Any:
        """Return `switch()`, which starts or ends an `inference_mode` block, and keep the mode working."""
        return self._mode.lift_around(switch)

    def close_window(self) -> bool:
        """Pop the mode in the middle of a forward pass, if that is safe. Return whether it is off the stack."""
        self._mode.try_pop()
        return not self._mode.on_stack

    def watch_nodes(self, nodes: Iterable[Any], on_start: Callable[[], None]) -> list[Any]:
        """Have `on_start` called and the mode pushed whenever one of these autograd nodes runs. Return the handles."""

        def enter(_gradients: Any) -> None:
            if self.is_active:
                on_start()
                self._first_mode.push_for_node()

        if self._nodes_to_avoid:
            nodes = (node for node in nodes if _node_key(node) not in self._nodes_to_avoid)
        return [node.register_prehook(enter) for node in nodes]

    def avoid_nodes(self, roots: Any) -> None:
        """Keep the mode out of the nodes of a backward pass in which torch would use another formula under it."""
        if keys := self._nodes_to_avoid.copy():
            for node in nodes_made_in(roots, range(min(keys)[0], max(keys)[0] + 1)):
                if _node_key(node) in keys:
                    node.register_prehook(pop_for_node)

    def use_main_thread(self) -> None:
        """Check the calls of the main thread, in place of the thread that made this source."""
        self._first_mode.thread = threading.main_thread().ident

    def follow_threads(self) -> None:
        """Check the calls of every thread, from its next boundary on."""
        self._blind_spots.ignore_threads()
        if not self._follows_threads:
            first = (thread for thread in threading.enumerate() if thread.ident == self._first_mode.thread)
            self._thread_modes[threading.main_thread()] = CaptureMode(self._dispatch)
            self._thread_modes.update(dict.fromkeys(first, self._first_mode))
            self._follows_threads = True

    def followed_threads(self) -> set[threading.Thread]:
        """Return the threads that have got a mode since `follow_threads`."""
        return set(self._thread_modes)

    def enter_thread(self) -> None:
        """Push the calling thread's mode, if the step is checked."""
        if self.is_active:
            self._mode.try_push()

    def leave_thread(self) -> None:
        """Pop the calling thread's mode."""
        self._mode.try_pop()

    def report_if_other_thread(self, work: str, tensors: Callable[[], Iterable[torch.Tensor]]) -> None:
        """Report training work as a blind spot if the calling thread is not checked.

        Torch's hooks run on every thread, so they also reveal one that was started before `attach`.

        Args:
            work: What ran, for the message.
            tensors: Returns tensors of that work. The first tells its device.
        """
        if threading.get_ident() != self._first_mode.thread and not (in_backward() or is_worker_process()):
            tensor = next(iter(tensors()), None)
            if tensor is not None and not tensor.is_meta:
                self._blind_spots.report_thread(work, tensor.device, is_training=True)

    @property
    def _mode(self) -> CaptureMode:
        """The mode of the calling thread. A backward pass on any thread belongs to the first mode."""
        if not self._follows_threads or in_backward():
            return self._first_mode
        thread = threading.current_thread()
        return self._thread_modes.get(thread) or self._thread_modes.setdefault(thread, CaptureMode(self._dispatch))

    def _dispatch(self, op: Any, types: tuple[type, ...], args: Args, kwargs: Kwargs) -> Any:
        """Run one call that has reached the mode. This runs for every call, so it is written for speed."""
        if not isinstance(op, OpOverload):  # a higher-order operator
            if self.is_active:
                self.pipeline.report_blind_spot(UnseenWork.COMPILED_CODE, f"the inside of {op} is not checked")
            return op(*args, **kwargs)
        if types and any(map(is_wrapper_subclass, types)):
            return NotImplemented
        if not self.is_active:
            return redispatch(op, args, kwargs)
        if is_inference_mode_enabled() and composites.should_decompose(op, args, kwargs):
            return composites.run_decomposed(self._mode, op, args, kwargs)
        collectives = self._collectives
        try:
            kernel = self._kernels.get(id(op)) or self._kernels.setdefault(id(op), kernel_of(op))
            if collectives.pending:
                collectives.before_call(kernel, args, kwargs)
        except Exception as error:
            self.pipeline.drop_call(str(op), error)
            kernel = None
        if kernel is None:  # outside the handler, or the operator's own exception would be chained to ours
            return redispatch(op, args, kwargs)
        pending = self.pipeline.begin(kernel, args, kwargs, collectives.capture if kernel.collective else None)
        result = op._op(*args, **kwargs) if pending.can_call_directly else redispatch(op, args, kwargs)
        pending.finish(result)
        if kernel.backward_changes_under_mode and _makes_a_node(args):
            self._nodes_to_avoid.update(_possible_node_keys(op))
        if kernel.is_wait:
            collectives.after_wait(kernel, args)
        return result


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
