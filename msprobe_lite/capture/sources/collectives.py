"""Captures this rank's part of a collective. The server joins it with the parts of the other ranks.

We never wait for a collective that the user does not wait for, since that could hang the job. Its output is read when
another operator is about to use it. A send and its receive count as a collective of those two ranks.
"""

import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from msprobe_lite.capture.devices import query_or_none
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.sampled_call import OnResult, SampledCall
from msprobe_lite.capture.snapshot.call import attach_copies
from msprobe_lite.capture.snapshot.copy_queue import CopyQueue
from msprobe_lite.capture.snapshot.host_copy import HostCopy, is_freed
from msprobe_lite.capture.snapshot.sliced import rotating_indices
from msprobe_lite.capture.sources.base import Source
from msprobe_lite.capture.sources.collective_context import CollectiveContext, context_of
from msprobe_lite.capture.sources.collective_fused import capture_slice, named_context
from msprobe_lite.capture.sources.collective_messages import Message, MessageCounter
from msprobe_lite.capture.torch_compat.compiler import never_compiled
from msprobe_lite.capture.torch_compat.patching import Patch
from msprobe_lite.capture.torch_compat.state import in_backward, no_modes
from msprobe_lite.capture.torch_compat.versions import unbox_work
from msprobe_lite.errors import NotCapturable
from msprobe_lite.operators.collectives import RECEIVES_FROM_EACH, SENDS_TO_EACH, Collective
from msprobe_lite.operators.slicing.memory import overlaps
from msprobe_lite.records.metadata import CollectivePart, Origin
from msprobe_lite.records.tree import tensors_in

# How many elements of an input or an output are sampled: under `auto`, under `all`, and by all members together.
_AUTO_ELEMENTS = 1 << 14
_ALL_ELEMENTS = 1 << 22
_MAX_GROUP_ELEMENTS = 1 << 24
_MIN_SEGMENT_ELEMENTS = 16
# These tell one job from another in a collective's key.
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")


class _Sample(NamedTuple):
    """The sampled elements of all segments of a tensor, and the full length of each segment."""

    elements: HostCopy
    lengths: list[int]


@dataclass(eq=False)
class _PendingCollective:
    """A sampled collective, from before it starts until its output has been read."""

    sampled: SampledCall
    collective: Collective
    context: CollectiveContext
    part: CollectivePart
    device: torch.device
    sequence_number: int | None
    sent: _Sample
    output_split_sizes: list[int] | None
    output: Any = None
    work: Any = None
    # The user's wait for it is running.
    is_awaited: bool = False


class CollectiveSource(Source):
    """Samples the input of a collective before it starts, and its output once that is safe to read.

    `DispatcherSource` passes `capture` to the pipeline for each collective,
    and reports the later calls that may use an output.
    """

    def __init__(self, options: CaptureOptions, copy_queue: CopyQueue) -> None:
        super().__init__()
        self._options, self._copy_queue = options, copy_queue
        # How many collectives of each kind that step has had.
        self._step, self._counts = -1, Counter[Hashable]()
        # The collectives whose outputs have not been read. Others only test whether it is empty.
        self.pending: list[_PendingCollective] = []
        self._hooks: list[MessageCounter | Patch] = []

    def install(self, pipeline: CapturePipeline) -> None:
        """Start to number the messages, and to follow the user's waits."""
        super().install(pipeline)
        self._messages = MessageCounter(pipeline.internal_error)
        self._hooks.append(self._messages)
        if distributed.is_available():
            self._hooks.append(Patch(distributed.Work, "wait", self._around_wait))

    def uninstall(self) -> None:
        """Remove the hooks."""
        super().uninstall()
        while self._hooks:
            self._hooks.pop().remove()

    def set_active(self, active: bool) -> None:
        """Read the pending outputs when the source stops being active."""
        super().set_active(active)
        if self.pending and self.is_installed and not self.is_active:
            self.flush()

    def flush(self) -> None:
        """Read the outputs that are complete, and send the rest without. From now on a write to one would go unseen."""
        for pending in list(self.pending):
            self._read_output(pending, partial(_is_complete, pending))

    def capture(self, sampled: SampledCall, args: Args, kwargs: Kwargs) -> OnResult | None:
        """Sample the input of a collective that is about to start, or return None if it is not its turn."""
        collective, arguments = sampled.kernel.collective, sampled.kernel.named_arguments(args, kwargs)
        assert collective is not None
        if collective.is_point_to_point:
            starts = [self._capture_message(sampled, collective, message) for message in self._messages.starting()]
            return partial(_call_each, chosen) if (chosen := [*filter(None, starts)]) else None
        op, device = sampled.kernel.name, sampled.info.device
        context = named_context(op, arguments, device) if collective.shared else context_of(arguments)
        first = tensors_in([arguments[collective.input], arguments.get(collective.output)])[0]
        if first.layout != torch.strided:
            raise NotCapturable("its sparse tensor cannot be captured")
        if (part := self._choose(collective, context, sampled.header.origin, first, arguments)) is None:
            return None
        if collective.shared:
            number = _sequence_number(context.group, first.device)
            return capture_slice(sampled, arguments, part, number, self._copy_queue)
        if collective.root_only_list:
            arguments = _as_all_to_all(collective, arguments, len(part.members))
        tensors = _pick_from_batch(arguments[collective.input], collective, part)
        segments = len(part.members) if collective.pattern in SENDS_TO_EACH else 1
        sent = _sample_segments(tensors, segments, arguments.get("input_split_sizes"), part)
        sampled.charge(nbytes=sent.elements.nbytes)
        number, split_sizes = _sequence_number(context.group, first.device), arguments.get("output_split_sizes")
        pending = _PendingCollective(sampled, collective, context, part, first.device, number, sent, split_sizes)
        return partial(self._on_started, pending, arguments)

    def before_call(self, kernel: Kernel, args: Args, kwargs: Kwargs) -> None:
        """Read the pending outputs that a call is about to use."""
        if not (kernel.is_wait or kernel.ignores_values):
            for pending in self._used_by([args, kwargs]):
                self._read_output(pending, partial(_is_ready_for_use, pending))

    def after_wait(self, kernel: Kernel, args: Args) -> None:
        """Read the outputs of the functional collectives that the user has just waited for."""
        try:
            for pending in self._used_by(args):
                self._read_output(pending, lambda: True)
        except Exception as error:
            self.pipeline.internal_error(kernel.name, error)

    @never_compiled
    def _around_wait(self, wait: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Read an output on the CPU after the user's wait. Some of gloo's are written only then."""
        awaited = [each for each in self.pending if each.work is args[0] and each.device.type == "cpu"]
        is_ready = False
        try:
            for pending in awaited:
                pending.is_awaited = True
            result = wait(*args, **kwargs)
            is_ready = result is not False
            return result
        finally:
            for pending in awaited:
                self._read_awaited(pending, is_ready)

    def _read_awaited(self, pending: _PendingCollective, is_ready: bool) -> None:
        try:
            with self.pipeline.lock:
                if pending in self.pending:
                    self._read_output(pending, lambda: is_ready)
        except Exception as error:
            pending.sampled.internal_error(error)

    def _capture_message(self, sampled: SampledCall, collective: Collective, message: Message) -> OnResult | None:
        tensor, ends, channel = message.tensor, message.ends, message.channel
        if ends[0] == ends[1]:
            raise NotCapturable("it goes to its own rank")
        if not self._is_turn((*channel, tensor.dtype, tensor.numel()), ends, sampled.header.origin.step):
            return None
        key = _key(*channel, tensor.is_cpu, message.number, count := self._sample_size(ends))
        part = CollectivePart(key, ends, collective.pattern, count=count, seed=zlib.crc32(key.encode()))
        with no_modes():
            empty, data = tensor.new_empty(0), tensor.detach()
        sent = _sample_segments([empty, data if message.is_send else empty], len(ends), None, part)
        sampled.charge(nbytes=sent.elements.nbytes)
        context = CollectiveContext(message.group, "", ends, "")
        number = message.number if self._messages.has_counted_all else None
        pending = _PendingCollective(sampled, collective, context, part, tensor.device, number, sent, None)
        pending.output = [empty if message.is_send else data, empty]

        def on_started(boxed: Any) -> None:
            self.pending.append(pending)
            if message.is_send:
                self._read_output(pending, lambda: True)
            else:
                pending.work = _unboxed(boxed)

        return on_started

    def _is_turn(self, kind: Hashable, members: tuple[int, ...], step: int) -> bool:
        """Count a collective, and return whether it is sampled. All members count alike, and so choose alike."""
        if step != self._step:
            self._step, self._counts = step, Counter()
        number, ranks = self._counts[kind], self._options.ranks
        self._counts[kind] += 1
        # `auto` samples the numbers 0, 1, 2, 4, 8, ... of each kind.
        is_due = self._options.sample_all or number.bit_count() <= 1
        return is_due and not (ranks and any(rank not in ranks for rank in members))

    def _sample_size(self, members: tuple[int, ...]) -> int:
        return min(_ALL_ELEMENTS if self._options.sample_all else _AUTO_ELEMENTS, _MAX_GROUP_ELEMENTS // len(members))

    def _choose(
        self, collective: Collective, context: CollectiveContext, origin: Origin, first: Tensor, arguments: Kwargs
    ) -> CollectivePart | None:
        """Return this rank's part if the collective is sampled."""
        length = first.numel() if collective.has_equal_lengths else 0
        kind = (context.name, origin.phase, collective.pattern, str(first.dtype), length)
        if not self._is_turn(kind, members := context.members, origin.step):
            return None
        count = self._sample_size(members)
        if collective.pattern in SENDS_TO_EACH + RECEIVES_FROM_EACH:
            count = max(count // len(members), _MIN_SEGMENT_ELEMENTS)
        key = _key(*kind, origin.step, self._counts[kind] - 1, count)
        root: Any = arguments.get("root_rank", arguments.get("src", 0))
        return CollectivePart(
            key, members, collective.pattern, context.reduction, root, count, zlib.crc32(key.encode())
        )

    def _on_started(self, pending: _PendingCollective, arguments: Kwargs, result: Any) -> None:
        collective = pending.collective
        output = arguments[collective.output] if collective.output else result
        pending.output = _pick_from_batch(output, collective, pending.part)
        self.pending.append(pending)
        if collective.output:  # a functional collective returns its output, and no work
            pending.work = _unboxed(result[-1] if isinstance(result, tuple) else result)
            if pending.context.is_blocking:
                self._read_output(pending, lambda: pending.work is None or _try_wait(pending.work))

    def _used_by(self, values: Any) -> list[_PendingCollective]:
        tensors = [tensor for tensor in tensors_in(values) if tensor.layout is torch.strided]
        return [
            pending
            for pending in self.pending
            if not pending.is_awaited
            and any(overlaps(tensor, output) for output in tensors_in(pending.output) for tensor in tensors)
        ]

    def _read_output(self, pending: _PendingCollective, is_ready: Callable[[], bool]) -> None:
        self.pending.remove(pending)
        part, received = pending.part, None
        try:
            if is_ready() and not any(map(is_freed, tensors_in(pending.output))):
                segments = len(part.members) if part.pattern in RECEIVES_FROM_EACH else 1
                received = _sample_segments(pending.output, segments, pending.output_split_sizes, part)
        finally:
            # The other members need what we sent, even if our own output could not be read.
            pending.output = pending.work = None
            self._send_when_copied(pending, received)

    def _send_when_copied(self, pending: _PendingCollective, received: _Sample | None) -> None:
        def send() -> None:
            arguments = {
                "sequence": pending.sequence_number,
                "sent": pending.sent.elements,
                "sent_lengths": pending.sent.lengths,
                "heard_lengths": received.lengths if received else [],
            }
            header = replace(pending.sampled.header, collective=pending.part)
            pending.sampled.send(attach_copies(header, arguments, received.elements if received else None))

        self._copy_queue.on_complete([pending.device], send, pending.sent.elements.nbytes + 1)
        if self._options.sample_all:
            self._copy_queue.poll()


def _key(*facts: Hashable) -> str:
    return repr((*(os.environ.get(name, "") for name in _JOB_VARIABLES), *facts))


def _call_each(functions: list[OnResult], result: Any) -> None:
    for function in functions:
        function(result)


def _unboxed(work: Any) -> Any:
    return None if work is None else query_or_none(lambda: unbox_work(work))


def _sequence_number(group: Any, device: torch.device) -> int | None:
    """Return the backend's count of its collectives, in all steps. Some backends count sends and receives too."""
    number: int | None = query_or_none(lambda: group._get_backend(device)._get_sequence_number_for_group())
    return number


def _is_complete(pending: _PendingCollective) -> bool:
    """Return whether the output can be read at a boundary."""
    if pending.work is None:
        return False
    # DDP has waited for its own collectives by now, unless its backward pass is still running or has just raised.
    if pending.context.is_from_ddp and not in_backward() and sys.exc_info()[0] is None:
        return _try_wait(pending.work)
    return bool(pending.work.is_completed())


def _is_ready_for_use(pending: _PendingCollective) -> bool:
    """Return whether the output can be read just before another call uses it."""
    if not pending.collective.output:  # the user has not waited for this functional collective
        return False
    work = pending.work
    if work is None or work.is_completed():
        return True
    # The user's kernel reads a message at this point of the stream too. An old torch cannot tell more on a CPU.
    if pending.collective.is_point_to_point and not (
        pending.device.type == "cpu" and hasattr(distributed.Work, "unbox")
    ):
        return True
    # On a device only the stream waits, as it must before it uses the output.
    if pending.device.type != "cpu" or pending.context.is_from_ddp:
        return _try_wait(work)
    # Whoever waits on the future is woken a moment before the work counts as completed.
    return bool(query_or_none(lambda: work.get_future().done()))


def _try_wait(work: Any) -> bool:
    """Wait, and return False if the collective has failed. The user's own wait raises that error again."""
    return bool(query_or_none(lambda: work.wait() or True))


def _as_all_to_all(collective: Collective, arguments: Kwargs, size: int) -> Kwargs:
    """Return the lists of a gather or a scatter with a tensor for each member, empty where nothing is exchanged."""
    (common_list,) = {collective.input, collective.output} - {collective.root_only_list}
    (own,) = arguments[common_list]
    with no_modes():
        empty = own.new_empty(0)
    return {
        common_list: [own if member == arguments["root_rank"] else empty for member in range(size)],
        collective.root_only_list: tensors_in(arguments[collective.root_only_list]) or [empty] * size,
    }


def _pick_from_batch(value: Any, collective: Collective, part: CollectivePart) -> Any:
    return value[part.seed % len(value)] if collective.is_coalesced else value


def _sample_segments(
    value: Tensor | list[Tensor], segments: int, split_sizes: list[int] | None, part: CollectivePart
) -> _Sample:
    """Sample the same positions of each segment, in the logical order of its elements and not in memory order."""
    with no_modes(), torch.no_grad():
        if isinstance(value, list):
            lengths = [tensor.numel() for tensor in value]
            samples = [_gather(each, _positions(each.numel(), part, each.device)) for each in value if each.numel()]
            elements = torch.cat(samples) if samples else value[0].new_empty(0)
        elif split_sizes:
            lengths = [rows * value.shape[1:].numel() for rows in split_sizes]
            spans = zip(accumulate(lengths, initial=0), lengths, strict=False)
            positions = [start + _positions(length, part, value.device) for start, length in spans]
            elements = _gather(value, torch.cat(positions))
        else:
            lengths = [value.numel() // segments] * segments
            starts = torch.arange(segments, device=value.device)[:, None] * lengths[0]
            elements = _gather(value, (starts + _positions(lengths[0], part, value.device)).flatten())
        return _Sample(HostCopy(elements, blocking=False), lengths)


def _positions(length: int, part: CollectivePart, device: torch.device) -> Tensor:
    return rotating_indices(length, part.count, part.seed, device)


def _gather(tensor: Tensor, positions: Tensor) -> Tensor:
    return tensor.view(-1).index_select(0, positions) if tensor.is_contiguous() else tensor.take(positions)
