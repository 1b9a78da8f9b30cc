"""Numbers the messages between two ranks, so that the server can pair a send with its receive.

A backend delivers them in order. They are counted in every step, checked or not, because the two ends need not agree
on where a step begins.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor, distributed

from msprobe_lite.capture.devices import query_or_none
from msprobe_lite.capture.ranks import is_distributed
from msprobe_lite.capture.sources.collective_context import members_of, world
from msprobe_lite.capture.torch_compat.compiler import never_compiled
from msprobe_lite.capture.torch_compat.imports import ImportHook
from msprobe_lite.capture.torch_compat.patching import Patch
from msprobe_lite.errors import NotCapturable
from msprobe_lite.util import interrupts

_ANY_RANK = -1


class Message(NamedTuple):
    """One send or receive of this rank."""

    tensor: Tensor
    is_send: bool
    group: Any
    # The other end's rank in the group.
    peer: int
    tag: int
    # How many messages have gone the same way before it.
    number: int = 0

    @property
    def ends(self) -> tuple[int, int]:
        """The sender's and the receiver's ranks in the job."""
        own, other = distributed.get_rank(), members_of(self.group)[self.peer]
        return (own, other) if self.is_send else (other, own)

    @property
    def channel(self) -> tuple[Hashable, ...]:
        """Identifies the messages that go the same way. It is equal at both ends."""
        return world().pg_names[self.group], *self.ends, self.tag


class _Starting(threading.local):
    messages: tuple[Message, ...] = ()


class MessageCounter:
    """Wraps the methods through which `torch.distributed` sends and receives, and tells what is starting now."""

    def __init__(self, on_error: Callable[[str, Exception], None]) -> None:
        self._starting = _Starting()
        # If so, no message can have been missed, and equal numbers prove that two ends belong together.
        self.has_counted_all = not is_distributed()
        self._counts = Counter[Hashable]()
        self._patches: list[Patch] = []
        if distributed.is_available():
            for name, describe in (("send", _send), ("recv", _receive), ("recv_anysource", _receive_from_any)):
                self._wrap(distributed.ProcessGroup, name, describe)
        self._npu_import = ImportHook("torch_npu", self._wrap_hccl, on_error)

    def remove(self) -> None:
        """Put the methods back."""
        self._npu_import.remove()
        while self._patches:
            self._patches.pop().remove()

    def starting(self) -> tuple[Message, ...]:
        """Return the messages of the operator that this thread is dispatching.

        Raises:
            NotCapturable: They cannot be paired with their other ends.
        """
        if not (messages := self._starting.messages):
            raise NotCapturable("it was not started through torch.distributed, so its other end is unknown")
        if any(not each.is_send and self._counts[_way(each._replace(peer=_ANY_RANK))] for each in messages):
            raise NotCapturable("it follows a receive from any rank, so its other end is unknown")
        return messages

    def _wrap_hccl(self, torch_npu: ModuleType) -> None:
        c10d = getattr(getattr(torch_npu, "_C", None), "_distributed_c10d", None)
        if (backend := getattr(c10d, "ProcessGroupHCCL", None)) is not None:
            self._wrap(backend, "batch_isend_irecv", _hccl_batch)

    def _wrap(self, owner: type, name: str, describe: Callable[..., list[Message]]) -> None:
        if name in vars(owner):
            self._patches.append(Patch(owner, name, partial(self._around, describe)))

    @never_compiled
    def _around(self, describe: Callable[..., list[Message]], original: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            with interrupts.suppress(Exception):  # arguments that we cannot read are the backend's to refuse
                self._starting.messages = tuple(map(self._numbered, describe(*args, **kwargs)))
            return original(*args, **kwargs)
        finally:
            self._starting.messages = ()

    def _numbered(self, message: Message) -> Message:
        self._counts[way := _way(message)] += 1
        return message._replace(number=self._counts[way] - 1)


def _way(message: Message) -> Hashable:
    return world().pg_names.get(message.group), message.tensor.is_cpu, message.is_send, message.peer, message.tag


def _message(is_send: bool, group: Any, tensors: list[Tensor], peer: int, tag: int) -> list[Message]:
    (tensor,) = tensors
    return [Message(tensor, is_send, group, int(peer), int(tag) if tensor.is_cpu else 0)]  # NCCL and HCCL ignore tags


def _send(group: Any, tensors: list[Tensor], dstRank: int, tag: int) -> list[Message]:
    return _message(True, group, tensors, dstRank, tag)


def _receive(group: Any, tensors: list[Tensor], srcRank: int, tag: int) -> list[Message]:
    return _message(False, group, tensors, srcRank, tag)


def _receive_from_any(group: Any, tensors: list[Tensor], tag: int) -> list[Message]:
    return _message(False, group, tensors, _ANY_RANK, tag)


def _hccl_batch(backend: Any, kinds: list[str], tensors: list[Tensor], peers: list[int]) -> list[Message]:
    """Describe the one call that torch_npu makes for `batch_isend_irecv` on some chips and releases."""

    def has_backend(group: Any) -> bool:
        own = query_or_none(lambda: group._get_backend(tensors[0].device))
        return getattr(own, "wrapped_pg", own) is backend

    group = next(filter(has_backend, world().pg_names))
    return [
        Message(tensor, kind == "isend", group, peer, 0)
        for kind, tensor, peer in zip(kinds, tensors, peers, strict=True)
    ]
