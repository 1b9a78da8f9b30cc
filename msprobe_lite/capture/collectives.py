"""Takes this rank's share of a collective. The server joins it with those of the others.

We never wait for a collective that the user does not wait for, since that could hang the job. Its output is read when
another operator is about to use it.
"""

import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.collective_context import Context, context_of
from msprobe_lite.capture.courier import Courier
from msprobe_lite.capture.cutting import rotating_indices
from msprobe_lite.capture.ledger import Ledger
from msprobe_lite.capture.mode import in_backward
from msprobe_lite.capture.selection import Selection
from msprobe_lite.capture.snapshots import is_freed, unobserved
from msprobe_lite.capture.staging import Staged, Unrecordable
from msprobe_lite.operators.collectives import HEARS_FROM_EACH, SENDS_TO_EACH, Collective
from msprobe_lite.operators.slicing.cut import overlap
from msprobe_lite.records.call import Call, tensors_in
from msprobe_lite.records.origin import Share

# How many elements are taken of an input or an output, under `auto` and under `all`.
_ELEMENTS = {False: 1 << 14, True: 1 << 22}
_ELEMENTS_OF_ALL = 1 << 24
_LEAST_OF_A_SEGMENT = 16
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")


@dataclass(eq=False)
class Exchange:
    """A collective that has been chosen, from before it starts until its output has been read."""

    call: Call
    share: Share
    collective: Collective
    context: Context
    arguments: dict[str, Any]
    sent: Staged
    sent_lengths: list[int]
    device: torch.device
    output: Any = None
    work: Any = None


class Collectives:
    def __init__(self, selection: Selection, ledger: Ledger, courier: Courier) -> None:
        self._selection, self._ledger, self._courier = selection, ledger, courier
        self._step, self._seen = -1, Counter[Any]()
        self.pending: list[Exchange] = []

    def begin(self, call: Call, collective: Collective, arguments: dict[str, Any]) -> Exchange | None:
        """None if it is not sampled. Every member comes to the same choice, by counting."""
        context = context_of(arguments)
        members, origin = context.members, call.origin
        first = tensors_in([arguments[collective.input], arguments.get(collective.output)])[0]
        if first.layout != torch.strided:
            raise Unrecordable("a record cannot carry its sparse tensor")
        if origin.step != self._step:
            self._step, self._seen = origin.step, Counter()
        # Members may have other lengths where each has its own segments.
        is_even = collective.pattern != "all_to_all" and collective.input != "input_tensors"
        kind = (context.name, origin.phase, collective.pattern, str(first.dtype), first.numel() * is_even)
        number = self._seen[kind]
        self._seen[kind] += 1
        ranks = self._selection.ranks
        if not (self._selection.everything or number.bit_count() <= 1) or (
            ranks and not all(r in ranks for r in members)
        ):
            return None
        count = min(_ELEMENTS[self._selection.everything], _ELEMENTS_OF_ALL // len(members))
        if collective.pattern in SENDS_TO_EACH + HEARS_FROM_EACH:
            count = max(count // len(members), _LEAST_OF_A_SEGMENT)
        job = [os.environ.get(name, "") for name in _JOB_VARIABLES]
        key = repr((*job, *kind, origin.step, number, count))
        root = arguments.get("root_rank", arguments.get("src", 0))
        share = Share(key, members, collective.pattern, context.reduction, root, count, zlib.crc32(key.encode()))
        if collective.roots_list:
            arguments = _as_all_to_all(collective, arguments, len(members))
        source = _chosen(arguments[collective.input], collective, share)
        parts = len(members) if collective.pattern in SENDS_TO_EACH else 1
        sent, lengths = _sampled(source, parts, arguments.get("input_split_sizes"), share)
        call = replace(call, arguments={"sequence": _sequence_number(context.group, first.device)})
        return Exchange(call, share, collective, context, arguments, sent, lengths, first.device)

    def started(self, exchange: Exchange, result: Any) -> None:
        collective, arguments = exchange.collective, exchange.arguments
        exchange.output = _chosen(
            arguments[collective.output] if collective.output else result, collective, exchange.share
        )
        exchange.arguments = {"output_split_sizes": arguments.get("output_split_sizes")}
        self.pending.append(exchange)
        if collective.output:
            exchange.work = _work_in(result)
            if exchange.context.is_blocking:
                self._read(exchange, lambda: exchange.work is None or _waited_for(exchange.work))

    def before_use(self, values: Any) -> None:
        for exchange in self._used(values):
            if exchange.collective.output:
                self._read(exchange, partial(_is_ready_for_use, exchange))
            else:
                self._read(exchange, lambda: False)

    def after_wait(self, values: Any) -> None:
        for exchange in self._used(values):
            self._read(exchange, lambda: True)

    def flush(self) -> None:
        """From now on we would not see what is done to their outputs."""
        for exchange in list(self.pending):
            self._read(exchange, partial(_is_done, exchange))

    def _used(self, values: Any) -> list[Exchange]:
        tensors = [tensor for tensor in tensors_in(values) if tensor.layout is torch.strided]
        return [
            exchange
            for exchange in self.pending
            if any(overlap(tensor, output) for output in tensors_in(exchange.output) for tensor in tensors)
        ]

    def _read(self, exchange: Exchange, is_ready: Callable[[], bool]) -> None:
        self.pending.remove(exchange)
        share, heard, lengths = exchange.share, None, list[int]()
        try:
            if is_ready() and not any(map(is_freed, tensors_in(exchange.output))):
                parts = len(share.members) if share.pattern in HEARS_FROM_EACH else 1
                heard, lengths = _sampled(exchange.output, parts, exchange.arguments["output_split_sizes"], share)
        finally:
            # The other members need what we sent, even if our own output could not be read.
            exchange.output = exchange.work = None
            self._deliver(exchange, heard, lengths)

    def _deliver(self, exchange: Exchange, heard: Staged | None, lengths: list[int]) -> None:
        def deliver() -> None:
            with unobserved():
                arguments = {
                    "sent": exchange.sent.snapshot,
                    "sent_lengths": exchange.sent_lengths,
                    "heard_lengths": lengths,
                }
                result = heard.snapshot if heard else None
            self._ledger.send(
                replace(
                    exchange.call, arguments=exchange.call.arguments | arguments, result=result, share=exchange.share
                )
            )

        self._courier.when_copied([exchange.device], deliver, exchange.sent.nbytes + 1)
        if self._selection.everything:
            self._courier.poll()


def _sequence_number(group: Any, device: torch.device) -> int | None:
    """Backends count their collectives, those of unwatched steps too. Some count sends and receives with them."""
    number: int | None = _or_none(lambda: group._get_backend(device)._get_sequence_number_for_group())
    return number


class _OpaqueWork:
    """The work of a torch that cannot unbox it. It can be waited for, but not asked whether it is done."""

    def __init__(self, boxed: Any) -> None:
        self.wait = boxed.wait

    def is_completed(self) -> bool:
        return False


def _work_in(result: Any) -> Any:
    boxed = result[-1] if isinstance(result, tuple) else result
    if boxed is None:
        return None
    if not hasattr(distributed.Work, "unbox"):
        return _OpaqueWork(boxed)
    return _or_none(lambda: distributed.Work.unbox(boxed))  # a blocking collective may have none


def _is_done(exchange: Exchange) -> bool:
    """DDP has waited for its own collectives by now, unless its backward is still running or has just raised."""
    if exchange.work is None:
        return False
    if exchange.context.is_ddps and not in_backward() and sys.exc_info()[0] is None:
        return _waited_for(exchange.work)
    return bool(exchange.work.is_completed())


def _is_ready_for_use(exchange: Exchange) -> bool:
    work = exchange.work
    if work is None or work.is_completed():
        return True
    # On a device only the stream waits, as it must before it uses the output.
    if exchange.device.type != "cpu" or exchange.context.is_ddps:
        return _waited_for(work)
    # Whoever waits on the future is woken a moment before the work counts as completed.
    return bool(_or_none(lambda: work.get_future().done()))


def _waited_for(work: Any) -> bool:
    """Returns False if the collective has failed. The user's own wait raises that error again."""
    return bool(_or_none(lambda: work.wait() or True))


def _or_none(question: Callable[[], Any]) -> Any:
    """Backends and their releases differ in what they can answer."""
    try:
        return question()
    except (AttributeError, RuntimeError) as error:
        if devices.must_reach_user(error):
            raise
        return None


def _as_all_to_all(collective: Collective, arguments: dict[str, Any], size: int) -> dict[str, Any]:
    """Returns the lists of a gather or a scatter with a tensor for each member, empty where nothing is exchanged."""
    (other,) = {collective.input, collective.output} - {collective.roots_list}
    (own,) = arguments[other]
    with unobserved():
        nothing = own.new_empty(0)
    with_root = [own if place == arguments["root_rank"] else nothing for place in range(size)]
    return {other: with_root, collective.roots_list: tensors_in(arguments[collective.roots_list]) or [nothing] * size}


def _chosen(value: Any, collective: Collective, share: Share) -> Any:
    return value[share.turn % len(value)] if collective.is_batch else value


def _sampled(
    value: Tensor | list[Tensor], parts: int, rows: list[int] | None, share: Share
) -> tuple[Staged, list[int]]:
    """The same places of each segment, in the order of its elements and not of its memory."""
    with unobserved(), torch.no_grad():
        if isinstance(value, list):
            lengths = [tensor.numel() for tensor in value]
            parts_taken = [_at(each, _places(each.numel(), share, each.device)) for each in value if each.numel()]
            taken = torch.cat(parts_taken) if parts_taken else value[0].new_empty(0)
        elif rows:
            lengths = [count * value.shape[1:].numel() for count in rows]
            starts = accumulate(lengths, initial=0)
            spread = [
                start + _places(length, share, value.device) for start, length in zip(starts, lengths, strict=False)
            ]
            taken = _at(value, torch.cat(spread))
        else:
            lengths = [value.numel() // parts] * parts
            starts_of_all = torch.arange(parts, device=value.device)[:, None] * lengths[0]
            taken = _at(value, (starts_of_all + _places(lengths[0], share, value.device)).flatten())
        return Staged(taken, waits=False), lengths


def _places(length: int, share: Share, device: torch.device) -> Tensor:
    return rotating_indices(length, share.count, share.turn, device)


def _at(tensor: Tensor, places: Tensor) -> Tensor:
    return tensor.view(-1).index_select(0, places) if tensor.is_contiguous() else tensor.take(places)
