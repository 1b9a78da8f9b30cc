"""Notes the calls that a graph captures, so that they can be run eagerly later."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_flatten, tree_map_only

from msprobe_lite.capture import composites, devices
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs, kernel_of
from msprobe_lite.capture.monitors.unseen_writes import Place, UnseenWrites
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.sources import wrappers
from msprobe_lite.capture.sources.graphs.memory import Memory, View
from msprobe_lite.capture.torch_compat.capture_mode import CaptureMode, is_wrapper_subclass
from msprobe_lite.capture.torch_compat.redispatching import redispatch
from msprobe_lite.capture.torch_compat.state import no_modes, storage_id
from msprobe_lite.operators.libraries import acts_only_on_arguments
from msprobe_lite.operators.schema import with_defaults
from msprobe_lite.records.tree import tensors_in


@dataclass(frozen=True, eq=False)
class NotedCall:
    """A call of a graph. Each device tensor in it is a `View`, and each tensor on the host is a copy."""

    run: Callable[..., Any]
    # None for a Triton kernel or a compiled graph.
    kernel: Kernel | None
    args: Args
    kwargs: Kwargs
    # One for each tensor that it returns. None for one on the host.
    results: list[View | None]
    written: list[View]
    place: Place

    def views(self) -> list[View]:
        """Return the views among its arguments."""
        return [each for each in tree_flatten((self.args, self.kwargs))[0] if isinstance(each, View)]


class NotedWrapper(NamedTuple):
    """A wrapper that may depend on more than its arguments. Its tensors are `View`s, and `span` has its calls."""

    op: OpOverload
    args: Args
    kwargs: Kwargs
    result: Any
    span: range


class Tape:
    """The calls of one captured graph, and the memory that they use.

    Args:
        pipeline: Locates the calls, and counts internal errors.
    """

    def __init__(self, pipeline: CapturePipeline) -> None:
        self._pipeline, self.place = pipeline, pipeline.place()
        self.calls: list[NotedCall] = []
        # The outermost ones, in order.
        self.wrappers: list[NotedWrapper] = []
        self.device = devices.CPU
        self._memories: dict[int, Memory] = {}
        self.externals: list[Memory] = []
        # The inputs that the capture has freed, so that a replay may overwrite them.
        self.reused: set[Memory] = set()
        # What a replay leaves behind, for the comparison. It is known after `finish`.
        self.outputs: list[View] = []
        # Why an eager run of the calls cannot equal a replay, or empty.
        self.gap = ""
        self._defined: dict[View, None] = {}
        self._mode, self._kernels = CaptureMode(self._dispatch), dict[int, Kernel]()
        self._unseen_writes = UnseenWrites(lambda _tensor, _is_known: self._pipeline.place())
        # How many calls, one inside the other, are running whose insides are not noted.
        self.depth = 0
        self._is_open = False

    def start(self) -> None:
        """Note the calls of the calling thread and of its backward passes."""
        self._is_open = True
        self._unseen_writes.reset()
        self._mode.push_above_all()
        if not self._mode.on_stack:
            self.gap = "this release of torch shows no calls under inference_mode"

    def finish(self, is_in_graph_pool: Callable[[Memory], bool]) -> None:
        """Stop noting calls. A backward graph frees tensors of the forward graph's pool, which stay its inputs."""
        self._is_open = False
        self._mode.pop_if_topmost()
        if self._mode.on_stack:
            self._mode.remove_soon()
        if found := self._unseen_writes.take_all():
            self.gap = self.gap or f"something at {_line(found[0].place)} computes outside the dispatcher"
        for memory in [each for each in self.externals if not (each.is_alive or is_in_graph_pool(each))]:
            self.gap = self.gap or f"{_line(memory.place)} reads memory that no call made, and that the capture freed"
            self.externals.remove(memory)
        self.reused = {each for each in self.externals if not each.is_alive}
        self.outputs = [view for view in self._defined if view.memory.is_alive and all(view.shape)]
        self._memories, self._defined = dict(enumerate(self._memories.values())), {}

    def has_allocated(self, memory: Memory) -> bool:
        """Return whether the memory lies in what this capture has allocated, which stays reserved for its graph."""
        own = (each for each in self._memories.values() if not each.is_external)
        return any(each.address <= memory.address < each.address + each.nbytes for each in own)

    def note_opaque(self, run: Callable[..., Any], args: Args, kwargs: Kwargs, original: Callable[[], Any]) -> Any:
        """Return `original()`, and note `run(*args, **kwargs)` as one call that may write any tensor but a weight."""
        self.depth += 1
        try:
            result = original()
        finally:
            self.depth -= 1
        if not self.depth:
            self._unseen_writes.mark_written([args, kwargs, result])
            self._add_guarded(run, None, args, kwargs, result)
        return result

    def update(self, position: int, kernel: Kernel, args: Args, kwargs: Kwargs) -> None:
        """Give a noted call the lengths and other values on the host that a task update has passed."""
        try:
            self._update(position, kernel, args, kwargs)
        except Exception as error:
            self.gap = "reading a task update has failed"
            self._pipeline.internal_error("a task update", error)

    def _update(self, position: int, kernel: Kernel, args: Args, kwargs: Kwargs) -> None:
        call = self.calls[position]
        assert call.kernel is not None
        old = call.kernel.named_arguments(call.args, call.kwargs)
        moved: list[str] = []
        known = {argument.name for argument in call.kernel.op._schema.arguments} if call.kernel.op else set()
        for name, value in kernel.named_arguments(args, kwargs).items():
            on_device = [each for each in tensors_in(value) if not each.is_cpu]
            if name in known and not on_device:
                with no_modes():
                    old[name] = tree_map_only(Tensor, Tensor.clone, list(value) if isinstance(value, list) else value)
            elif isinstance(view := old.get(name), View) and on_device and name not in call.kernel.written:
                address = view.memory.address + view.offset * view.dtype.itemsize
                moved += [name] if on_device[0].data_ptr() != address else []
        if moved:
            self.gap = f"a task update gives `{moved[0]}` another tensor than the capture had"
        names = call.kernel.argument_names[: len(call.args)]
        self.calls[position] = replace(call, args=tuple(map(old.pop, names)), kwargs=old)

    def _dispatch(self, op: Any, types: tuple[type, ...], args: Args, kwargs: Kwargs) -> Any:
        if not isinstance(op, OpOverload):
            if self._is_open and not self.depth and (inside := wrappers.inside_of_functional_form(op, args, kwargs)):
                return composites.run_under(self._mode, inside)
            if self._is_open and not self.depth:
                self.gap = f"the inside of {op} is not seen"
            return op(*args, **kwargs)
        if any(map(is_wrapper_subclass, types)):
            return NotImplemented
        if not self._is_open or self.depth:
            return redispatch(op, args, kwargs)
        if composites.should_decompose(op, args, kwargs):
            return composites.run_inside(self._mode, op, args, kwargs)
        kernel = self._kernels.get(id(op)) or self._kernels.setdefault(id(op), kernel_of(op))
        if kernel.may_be_entered and (key := wrappers.key_to_enter(kernel, args, kwargs)):
            start, run = len(self.calls), partial(composites.run_inside, self._mode, op, args, kwargs, key)
            result = wrappers.run_enclosed(self._pipeline, kernel, args, kwargs, run)
            if not acts_only_on_arguments(op):
                self._add_wrapper(op, (args, kwargs, result), range(start, len(self.calls)))
            return result
        self.depth += 1
        try:
            result = redispatch(op, args, kwargs)
        finally:
            self.depth -= 1
        if kernel.spec.computes or kernel.allocates:
            self._add_guarded(op, kernel, args, kwargs, result)
        return result

    def _add_wrapper(self, op: OpOverload, values: tuple[Args, Kwargs, Any], span: range) -> None:
        if span and composites.are_plain(tensors_in(values)):
            with no_modes():
                args, kwargs, result = tree_map_only(Tensor, lambda each: self._note(each, self.place, True), values)
            self.wrappers = [each for each in self.wrappers if each.span.start < span.start]
            self.wrappers.append(NotedWrapper(op, args, kwargs, result, span))

    def _add_guarded(self, run: Any, kernel: Kernel | None, args: Args, kwargs: Kwargs, result: Any) -> None:
        try:
            with no_modes():
                self._add(run, kernel, args, kwargs, result)
        except Exception as error:
            self.gap, self._is_open = "noting its calls has failed", False
            self._pipeline.internal_error("a graph capture", error)

    def _add(self, run: Any, kernel: Kernel | None, args: Args, kwargs: Kwargs, result: Any) -> None:
        tensors = tensors_in([args, kwargs, result])
        if (device := devices.device_of(tensors, None)).type == "cpu":  # work on the host is not replayed
            return
        if not composites.are_plain(tensors):
            self.gap, self._is_open = "one of its calls takes a sparse tensor or a tensor subclass", False
            return
        self.device, place = device, self._pipeline.place(args)
        if kernel is None:
            written = [each for each in tensors_in([args, kwargs]) if not isinstance(each, torch.nn.Parameter)]
            unspecified: set[int] = set()
        else:
            self._unseen_writes.observe(kernel, args, kwargs, result)
            named = kernel.named_arguments(args, kwargs)
            written = tensors_in([named.get(name) for name in kernel.written])
            unspecified = kernel.spec.unscreened_outputs(with_defaults(kernel.op, named))
            if kernel.communicates or not (kernel.is_aten or kernel.spec.reference):  # its schema may hide writes
                written = [each for each in tensors_in(named) if not isinstance(each, torch.nn.Parameter)]
        noted_args, noted_kwargs = tree_map_only(Tensor, lambda each: self._note(each, place, True), (args, kwargs))
        results = [self._note(each, place, False) for each in tensors_in(result)]
        views = [view for each in written if isinstance(view := self._note(each, place, True), View)]
        returned = [view if isinstance(view, View) else None for view in results]
        self.calls.append(NotedCall(run, kernel, noted_args, noted_kwargs, returned, views, place))
        if kernel is None or not kernel.allocates:
            specified = (view for n, view in enumerate(returned) if view is not None and n not in unspecified)
            self._defined |= dict.fromkeys([*specified, *views])

    def _note(self, tensor: Tensor, place: Place, is_argument: bool) -> View | Tensor:
        """Return what stands for a tensor. A graph keeps the value of one on the host, unless that is pinned."""
        if tensor.is_cpu and not (tensor.dim() and tensor.is_pinned()):
            return tensor.detach().clone()
        if (memory := self._memories.get(storage_id(tensor))) is None:
            memory = self._memories[storage_id(tensor)] = Memory(tensor, is_argument, place)
            if is_argument and memory.nbytes:
                memory.find_name(tensor, self._pipeline.path_of)
                self.externals.append(memory)
        memory.note_resize(tensor)
        return View.of(tensor, memory)


def _line(place: Place) -> str:
    return f"{place.location[1].rpartition('/')[2]}:{place.location[2]}"
