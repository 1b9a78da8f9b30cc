"""Notices tensors that were computed outside the dispatcher, as by a pybind or ctypes kernel.

Such a kernel fills a tensor that `empty` has made, or returns memory of its own. So a call reads a tensor that no call
has written. A kernel that updates a written tensor in place is noticed only as an optimizer's, or in Megatron's
`main_grad`.
"""

import itertools
import threading
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.multiprocessing.reductions import StorageWeakRef

from msprobe_lite.capture.context.callee import is_inside_torch_function
from msprobe_lite.capture.context.framework_models import gradient_of, is_placeholder
from msprobe_lite.capture.context.location import Location
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.torch_compat.state import current_autograd_node, next_sequence_nr, owns_memory, storage_id
from msprobe_lite.operators.schema import SCRATCH_ARGUMENTS
from msprobe_lite.operators.spec import OpFlag, OpKind
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.metadata import Phase
from msprobe_lite.records.tree import tensors_in

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_MAX_STORAGES, _KEPT_WRITES, _MAX_FOUND = 50_000, 1000, 10_000
# Compiled graphs have a source of their own.
_COMPILED_NODE = "CompiledFunctionBackward"
_FUSED_ACCUMULATION = CallKind.EXTENSION.op("gradient_accumulation")
_FUSED_ACCUMULATION_REASON = (
    "a kernel outside the dispatcher adds this weight's gradient to `main_grad`. To check it, pass "
    '--no-gradient-accumulation-fusion, or give it a reference with @msprobe_lite.bench("extension::NAME", writes=...)'
)
_FUSED_OPTIMIZER_REASON = (
    "no operator uses the gradients in this optimizer's step, so its kernel runs outside the dispatcher. To check it, "
    "use torch's own optimizer, or pass the function that it calls to msprobe_lite.watch"
)

# A tensor's storage, its offset there, and its number of elements.
_View = tuple[int, int, int]


class Place(NamedTuple):
    """The place in the user's program where something happened."""

    location: Location
    phase: Phase
    # The user's function that was running, and the offset of its instruction.
    code: CodeType | None = None
    instruction: int = 0


class UnseenWrite(NamedTuple):
    """Memory that no call has written, or a kernel that is known to have run without a check."""

    place: Place
    # Rises with time. With the thread, it tells inside which calls this happened.
    number: int
    thread: int
    # The sequence number of the autograd node that was running or that made the tensor, or -1.
    node: int = -1
    # For a known kernel: its `op`, and why it has no verdict. For an `autograd.Function`: only its name, in `function`.
    op: str = ""
    reason: str = ""
    function: str = ""


class UnseenWrites:
    """Follows which storages the calls have written, and collects the reads of any others in `found`.

    It must be shown every call since the last `reset`.

    Args:
        place_of: Returns where a call on this tensor is made now, or None if its device is not checked. It is
            also told whether a kernel is known to run there.
    """

    def __init__(self, place_of: Callable[[Tensor, bool], Place | None]) -> None:
        self._place_of = place_of
        self._numbers = itertools.count()
        self.found: list[UnseenWrite] = []
        # By storage. The weak reference keeps another storage from getting the same id.
        self._unwritten: dict[int, tuple[StorageWeakRef, UnseenWrite]] = {}
        # By storage and oldest first: the number of the last call that wrote it, and a weak reference.
        self._written: dict[int, tuple[int, StorageWeakRef]] = {}
        # By thread, the first autograd node that was made in sight.
        self._first_nodes: dict[int, int] = {}
        self._covered_nodes: list[range] = []
        # The known kernels that have run inside something which is checked as a whole, or reported as a whole.
        self._covered_ops: set[str] = set()
        # The views that were written, and those that stand behind an uninitialised gradient, with its allocation.
        self._written_views: set[_View] = set()
        self._promised_views: dict[_View, UnseenWrite] = {}
        # By thread, while its optimizer steps and has used none of its gradients in sight: their storages, and the gap.
        self._unused_gradients: dict[int, tuple[set[int], UnseenWrite]] = {}

    def reset(self) -> None:
        """Forget what is unwritten, because calls have run that were not shown."""
        # The latest writes stay, since another thread may be inside a wrapper.
        self._unwritten, self._written = {}, dict([*self._written.items()][-_KEPT_WRITES:])
        # A kernel that is seen for some weights may have run for the others later, as Megatron can defer it.
        if not self._written_views.isdisjoint(self._promised_views):
            self._promised_views = {}
        self._check_promised_views()
        self._unused_gradients = {}
        self._first_nodes = {threading.get_ident(): next_sequence_nr()}

    def mark(self) -> int:
        """Return a number that is larger than that of everything so far."""
        return next(self._numbers)

    def observe(self, kernel: Kernel, args: Args, kwargs: Kwargs, result: Any, in_wrapper: bool = False) -> None:
        """Note what a call that has just run has read and written.

        Inside a wrapper, floating-point values from NumPy count as computed out of sight. Elsewhere they are inputs.
        """
        if kernel.allocates or (in_wrapper and _is_from_numpy(kernel, result)):
            # Some of torch's own functions fill a small tensor directly, such as one of lengths.
            for tensor in _plain_tensors(result) if in_wrapper or not is_inside_torch_function() else ():
                if (write := self._here(tensor)) is not None:
                    self._unwritten[storage_id(tensor)] = StorageWeakRef(tensor.untyped_storage()), write
            return
        if self._unwritten and args and (node := current_autograd_node()) is not None:
            self._note_dummy_gradient(node, args)
        if kernel.spec.kind is not OpKind.VIEW:
            self._observe_work(kernel, args, kwargs, result)

    def mark_written(self, values: Any) -> None:
        """Treat these tensors as written in sight."""
        number = self.mark()
        self._note_use(values)
        if len(self._written) >= _MAX_STORAGES:
            self.reset()
        for tensor in _plain_tensors(values):
            known = self._written.pop(storage := storage_id(tensor), None)
            self._written[storage] = number, known[1] if known else StorageWeakRef(tensor.untyped_storage())
            self._unwritten.pop(storage, None)
            if tensor._is_view():
                self._written_views.add(_view_of(tensor))

    def is_written_since(self, mark: int, tensor: Tensor) -> bool:
        """Return whether a call has written the tensor since `mark`, from values that were computed in sight."""
        return all(self._written.get(storage_id(each), (-1,))[0] > mark for each in _plain_tensors(tensor))

    def add_kernel(self, op: str, reason: str, tensor: Tensor) -> None:
        """Record that a known kernel runs on this tensor without a check."""
        if len(self.found) < _MAX_FOUND and (write := self._here(tensor, is_known=True)) is not None:
            self.found.append(write._replace(op=op, reason=reason))

    def on_optimizer_start(self, optimizer: Any) -> None:
        """Expect some call to use the optimizer's gradients."""
        parameters = [each for group in optimizer.param_groups for each in group["params"] if each.is_leaf]
        gradients = _plain_tensors([[each.grad, gradient_of(each)] for each in parameters])
        if gradients and (write := self._here(gradients[0], is_known=True)) is not None:
            gap = write._replace(op=CallKind.EXTENSION.op(type(optimizer).__name__), reason=_FUSED_OPTIMIZER_REASON)
            self._unused_gradients[threading.get_ident()] = {*map(storage_id, gradients)}, gap

    def on_optimizer_end(self, *, was_in_sight: bool) -> None:
        """Record a kernel without a check if all calls were shown, and none has used the gradients."""
        if (unused := self._unused_gradients.pop(threading.get_ident(), None)) and was_in_sight:
            self.found.append(unused[1])

    def take_since(self, mark: int) -> list[UnseenWrite]:
        """Remove and return what this thread has found since `mark`, and forget what it has allocated since."""
        thread = threading.get_ident()
        for storage, (_, write) in reversed([*self._unwritten.items()]):
            if write.number < mark:
                break
            if write.thread == thread:
                self._unwritten.pop(storage, None)
        taken = [each for each in self.found if each.number > mark and each.thread == thread]
        if taken:
            self._covered_ops.update(each.op for each in taken if each.op)
            self.found = [each for each in self.found if each not in taken]
        return taken

    def cover_nodes(self, nodes: range) -> None:
        """Leave out what these autograd nodes compute, because their gradients are checked as a whole."""
        if nodes:
            self._covered_nodes.append(nodes)

    def take_all(self) -> list[UnseenWrite]:
        """Remove and return all that was found and is not covered."""
        self._check_promised_views()
        found, covered, self.found, self._covered_nodes = self.found, self._covered_nodes, [], []
        inside = {each for each in found if any(each.node in nodes for nodes in covered)}
        self._covered_ops.update(each.op for each in inside if each.op)
        # A window can open in the middle of a watched function, which then does not know of it.
        return [each for each in found if each not in inside and each.op not in self._covered_ops]

    def _note_use(self, values: Any) -> None:
        for thread, (storages, _) in self._unused_gradients.copy().items():
            if not storages.isdisjoint(map(storage_id, _plain_tensors(values))):
                self._unused_gradients.pop(thread, None)

    def _note_dummy_gradient(self, node: Any, args: Args) -> None:
        """Note a gradient that reaches a weight unwritten. Some kernel has to add the real one to `main_grad`."""
        if isinstance(main_grad := getattr(getattr(node, "variable", None), "main_grad", None), Tensor):
            for tensor in _plain_tensors(args):
                if (entry := self._unwritten.get(storage_id(tensor))) and entry[1].node != node._sequence_nr():
                    self._promised_views.setdefault(_view_of(main_grad), entry[1])

    def _check_promised_views(self) -> None:
        promised, written = self._promised_views, self._written_views
        self._promised_views, self._written_views = {}, set()
        unseen = (write for view, write in promised.items() if view not in written)
        self.found += [write._replace(op=_FUSED_ACCUMULATION, reason=_FUSED_ACCUMULATION_REASON) for write in unseen]

    def _observe_work(self, kernel: Kernel, args: Args, kwargs: Kwargs, result: Any) -> None:
        spec = kernel.spec
        if not (spec.is_aten or (spec.reference and not kernel.returns_nothing)):  # its schema may hide writes
            self.mark_written([args, kwargs, result])
            return
        if kernel.ignores_values:
            self.mark_written([] if kernel.written else result)
            return
        named = kernel.named_arguments(args, kwargs)
        outputs = [result, *map(named.get, kernel.written)]
        inputs = _plain_tensors(_arguments_read(kernel, named))
        self._note_use(inputs)
        unseen = [self._unseen_source(tensor) for tensor in inputs]
        if any(unseen) and (spec.prepares_data or spec.kind is OpKind.SCATTER):
            # Moving unwritten memory is harmless, and some of it is usual, as in padding.
            has_floats = any(tensor.is_floating_point() for tensor in inputs)
            values = [each for each, t in zip(unseen, inputs, strict=True) if t.is_floating_point() or not has_floats]
            if all(values) and (source := values[0]):
                for tensor in _plain_tensors(outputs):
                    self._written.pop(storage_id(tensor), None)
                    self._unwritten[storage_id(tensor)] = StorageWeakRef(tensor.untyped_storage()), source
                return
        elif any(unseen):
            self.found += filter(None, unseen)
            self.mark_written([tensor for tensor, each in zip(inputs, unseen, strict=True) if each])
        self.mark_written(outputs)

    def _unseen_source(self, tensor: Tensor) -> UnseenWrite | None:
        storage = storage_id(tensor)
        if (entry := self._unwritten.get(storage)) is not None:
            return None if is_placeholder(tensor) else entry[1]
        # Asking a view for its node may make a new one, or raise.
        if storage in self._written or tensor._is_view() or not isinstance(node := tensor.grad_fn, BackwardCFunction):
            return None
        number, name = node._sequence_nr(), type(node).__name__
        is_new = number >= self._first_nodes.get(threading.get_ident(), number + 1)
        if not is_new or name == _COMPILED_NODE or (write := self._here(tensor)) is None:
            return None
        return write._replace(node=number, function=name.removesuffix("Backward"))

    def _here(self, tensor: Tensor, *, is_known: bool = False) -> UnseenWrite | None:
        node = current_autograd_node()
        if (node is not None and node.name() == _COMPILED_NODE) or (place := self._place_of(tensor, is_known)) is None:
            return None
        return UnseenWrite(place, self.mark(), threading.get_ident(), -1 if node is None else node._sequence_nr())


def _arguments_read(kernel: Kernel, named: Kwargs) -> list[Any]:
    """Return the arguments whose values the call needs. Of a tensor that it writes only in part, it needs none."""
    spec = kernel.spec
    updates_all = spec.kind is OpKind.FLOATING and spec.is_elementwise and spec.has(OpFlag.IN_PLACE)
    unread = {*kernel.written, *SCRATCH_ARGUMENTS} - ({"self"} if updates_all else set())
    is_unscaled = isinstance(beta := named.get("beta"), int | float) and beta == 0 and spec.is_matmul
    if kernel.ignores_first_argument or is_unscaled:
        unread.update(kernel.argument_names[:1])
    return [value for name, value in named.items() if name not in unread]


def _view_of(tensor: Tensor) -> _View:
    return storage_id(tensor), int(tensor.storage_offset()), tensor.numel()


def _is_from_numpy(kernel: Kernel, result: Any) -> bool:
    is_adopted = kernel.spec.has(OpFlag.ADOPTS_HOST_DATA) and result.is_floating_point()
    return is_adopted and not owns_memory(result.untyped_storage())


def _plain_tensors(values: Any) -> list[Tensor]:
    return [
        tensor
        for tensor in tensors_in(values)
        if type(tensor) in _PLAIN_TYPES and tensor.layout is torch.strided and _has_elements(tensor)
    ]


def _has_elements(tensor: Tensor) -> bool:
    return not (tensor.is_nested or tensor.is_meta or tensor._is_zerotensor()) and tensor.numel() > 0
