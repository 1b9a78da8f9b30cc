"""Waits for every launch, copy and collective, and notes where the program itself has not waited."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from msprobe_lite.capture import devices
from msprobe_lite.capture.context.frames import frames
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.monitors.unseen_writes import Place
from msprobe_lite.capture.torch_compat.patching import Patch
from msprobe_lite.capture.torch_compat.state import storage_id
from msprobe_lite.capture.torch_compat.versions import device_module, unbox_work
from msprobe_lite.diagnose.changes.base import Change, dense, describe_line, outputs_of
from msprobe_lite.diagnose.changes.streams import HOST, Clock, StreamOrder, Use
from msprobe_lite.diagnose.events import Request
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.records.call import storage_span
from msprobe_lite.records.result import api_name
from msprobe_lite.records.tree import leaves, tensors_in

_MAX_PENDING = 1024


class _Pending(NamedTuple):
    """A collective, a send or a receive that the program has not waited for."""

    work: Any
    storages: set[int]
    description: str


class Waits(Change):
    """Makes the program run as if nothing were asynchronous."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._order, self._events = StreamOrder(), weakref.WeakKeyDictionary[Any, Clock]()
        # By the type of each device: the function that waits for it, without being taken for the program's own wait.
        self._synchronizers: dict[str, Callable[..., None]] = {}
        # By the id of the work.
        self._pending: dict[int, _Pending] = {}
        # The works that we have waited for. A second wait for a send or a receive would never end.
        self._awaited: dict[int, Any] = {}

    def patch(self) -> None:
        """Follow the program's own waits."""
        if distributed.is_available():
            self._wait_for = distributed.Work.wait
            Patch(distributed.Work, "wait", self._on_work_wait)
        self._follow_streams("cuda")

    def run_call(self, kernel: Kernel, args: Args, kwargs: Kwargs, place: Place) -> Any:
        """Run the call once all that it uses is ready, and wait until it has finished."""
        arguments = kernel.named_arguments(args, kwargs)
        inputs, description = dense(tensors_in(arguments)), f"{api_name(kernel.name)} at {describe_line(place)}"
        if not kernel.ignores_values:
            self._complete_transfers({*map(storage_id, inputs)}, kernel, place, description)
        result = self.run_kernel(kernel, args, kwargs)
        outputs = outputs_of(kernel, arguments, result)
        device = devices.device_of([*inputs, *outputs], None)
        if kernel.communicates:
            self._on_started(kernel, result, inputs, description)
        if not devices.is_capturing_graph(device):
            for storage in {*map(storage_id, outputs)}.difference(map(storage_id, inputs)):
                self._order.forget(storage)
            if not kernel.ignores_values:
                self._note_uses(kernel, arguments, inputs, outputs, place, description)
            if devices.has_events(device) and not kernel.ignores_values:
                self._follow_streams(device.type)(device)
        return result

    def _note_uses(
        self,
        kernel: Kernel,
        arguments: Kwargs,
        inputs: list[Tensor],
        outputs: list[Tensor],
        place: Place,
        description: str,
    ) -> None:
        tensors = [*inputs, *outputs]
        stream = _stream_of(devices.device_of(tensors, None))
        for tensor in {id(each): each for each in tensors}.values():
            # The driver copies memory that is not pinned before the call returns.
            if stream == HOST or not tensor.is_cpu or tensor.is_pinned():
                start, size = int(tensor.storage_offset()), tensor.element_size()
                span = range(start * size, (start + storage_span(tuple(tensor.shape), tensor.stride())) * size)
                use = Use(stream, span, any(each is tensor for each in outputs), description)
                if other := self._order.use(storage_id(tensor), use):
                    verbs = ["writes" if each.writes else "reads" for each in (use, other)]
                    message = f"{description} {verbs[0]} a tensor without waiting for {other.description}"
                    self.observe(self.origin(place), f"{message}, which {verbs[1]} it on another stream")
        involves_host = kernel.spec.has(OpFlag.READS_ON_HOST) or any(each.is_cpu and each.dim() for each in tensors)
        if involves_host and not arguments.get("non_blocking"):
            self._order.wait(HOST, self._order.now(stream))

    def _follow_streams(self, device_type: str) -> Callable[..., None]:
        """Patch the waits of a type of device, if that has not been done. Return its original `synchronize`."""
        if device_type not in self._synchronizers:
            backend = device_module(device_type)
            self._synchronizers[device_type] = backend.synchronize
            listeners = _listeners(backend, self._order, self._events)
            for (owner, name), listener in listeners.items():
                Patch(owner, name, partial(_then, listener))
        return self._synchronizers[device_type]

    def _on_started(self, kernel: Kernel, result: Any, tensors: list[Tensor], description: str) -> None:
        # DDP and its kind start and wait in compiled code.
        if not any(frame.f_code.co_filename.endswith("distributed_c10d.py") for frame in frames()):
            return
        for boxed in (value for _, value in leaves(result) if isinstance(value, torch.ScriptObject)):
            with contextlib.suppress(RuntimeError):  # a blocking collective may return no work
                if (work := unbox_work(boxed)) is not None and len(self._pending) < _MAX_PENDING:
                    self._pending[id(work)] = _Pending(work, {*map(storage_id, tensors)}, description)

    def _complete_transfers(self, storages: set[int], kernel: Kernel, place: Place, description: str) -> None:
        """Wait for the transfers of these storages. Waiting at their start could deadlock two ranks that exchange."""
        for key, pending in [*self._pending.items()] if not kernel.communicates else ():
            if not pending.storages.isdisjoint(storages):
                del self._pending[key]
                self._awaited[key] = pending.work
                self._wait_for(pending.work)
                message = f"{description} uses a tensor before the program has waited for {pending.description}"
                self.observe(self.origin(place), message)

    def _on_work_wait(self, wait: Callable[..., Any], work: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._pending.pop(id(work), None)
        return wait(work, *args, **kwargs) if self._awaited.pop(id(work), None) is None else True


def _listeners(
    backend: Any, order: StreamOrder, events: MutableMapping[Any, Clock]
) -> dict[tuple[Any, str], Callable[..., None]]:
    """Return, by owner and name, what follows each function of a device's module that waits or records."""

    def record(event: Any, stream: Any = None) -> None:
        events[event] = order.now(_key_of(backend, stream))

    def wait(event: Any, stream: Any = None) -> None:
        order.wait(_key_of(backend, stream), events.get(event, {}))

    return {
        (backend.Event, "record"): record,
        (backend.Event, "wait"): wait,
        (backend.Event, "synchronize"): lambda event: order.wait(HOST, events.get(event, {})),
        (backend.Stream, "synchronize"): lambda stream: order.wait(HOST, order.now(_key_of(backend, stream))),
        (backend, "synchronize"): lambda *_args, **_kwargs: order.wait_for_all(),
    }


def _stream_of(device: torch.device) -> Hashable:
    return _key_of(device_module(device.type), None) if devices.has_events(device) else HOST


def _key_of(backend: Any, stream: Any) -> Hashable:
    stream = backend.current_stream() if stream is None else stream
    return stream.device.index, stream.stream_id


def _then(listener: Callable[..., None], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    listener(*args, **kwargs)
    return result
