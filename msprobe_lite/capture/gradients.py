"""Listens to the gradients that enter and leave one call of a user's function. It adds nothing to the graph."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture.snapshots import snapshot_of, unobserved
from msprobe_lite.records.call import Snapshot
from msprobe_lite.util import interrupts

Node = Any
# Where a gradient is sent: a node of the graph, and which of its inputs.
Edge = tuple[Node, int]
# By the position of an output, what came in. By the name of an input, each part of what went out.
Incoming = dict[int, Snapshot]
Outgoing = dict[str, list[Snapshot]]


class Inseparable(Exception):
    """This call's gradients cannot be told from others."""


class GradientTap:
    """Made before the call, which may write its inputs and so give them other nodes."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        wanted = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
        self.names = list(wanted)
        self._edges = {(tensor.grad_fn, tensor.output_nr): name for name, tensor in wanted.items() if tensor.grad_fn}
        self._leaves = {id(tensor): name for name, tensor in wanted.items() if not tensor.grad_fn}
        self._first_node = torch._C._autograd._get_sequence_nr()
        self._incoming: Incoming = {}
        self._outgoing: Outgoing = defaultdict(list)
        self._awaited: Counter[str] = Counter()
        self._views: set[int] = set()
        self._hooks: list[Any] = []
        self._awaits_end = False

    def listen(
        self, outputs: list[Any], done: Callable[[Incoming, Outgoing], None], failed: Callable[..., None]
    ) -> None:
        """`done` is called at the end of the first backward pass through the call, or `failed` with an exception."""
        self._done, self._failed = done, failed
        ends = {(each.grad_fn, each.output_nr): place for place, each in enumerate(outputs) if _has_node(each)}
        exits: defaultdict[Node, list[tuple[int, str, Node]]] = defaultdict(list)
        for node, position, edge in self._inner_edges(list(ends)):
            if edge in ends:
                raise Inseparable("one of its outputs is computed from another, so their gradients mix")
            if name := self._input_at(edge):
                exits[node].append((position, name, edge[0]))
                self._awaited[name] += 1
        # An input that is handed back as it came gets gradients that never pass through the call.
        for edge, place in ends.items():
            if self._is_inner(edge):
                self._views |= {place} if outputs[place]._base is not None else set()
                self._hooks.append(edge[0].register_prehook(partial(self._shielded, self._enters, place, edge[1])))
        self._hooks += [node.register_hook(partial(self._shielded, self._leave, to)) for node, to in exits.items()]
        self._edges.clear()  # or the graph would be kept alive by its own hooks

    def _inner_edges(self, ends: list[Edge]) -> Iterator[tuple[Node, int, Edge]]:
        waiting = list({node for node, number in ends if self._is_inner((node, number))})
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            for position, edge in enumerate(node.next_functions):
                if edge[0] is not None:
                    yield node, position, edge
                    if edge[0] not in seen and self._is_inner(edge):
                        seen.add(edge[0])
                        waiting.append(edge[0])

    def _is_inner(self, edge: Edge) -> bool:
        return not self._input_at(edge) and not _is_leaf(edge[0]) and edge[0]._sequence_nr() >= self._first_node

    def _input_at(self, edge: Edge) -> str:
        node = edge[0]
        if edge in self._edges:
            return self._edges[edge]
        if node.name() == "ToCopyBackward0" and _is_leaf(node.next_functions[0][0]):
            node = node.next_functions[0][0]  # autocast shares this cast of a weight among all its uses
        return self._leaves.get(id(node.variable), "") if _is_leaf(node) else ""

    def _shielded(self, action: Callable[..., None], *arguments: Any) -> None:
        try:
            with unobserved():
                action(*arguments)
        except Exception as error:
            self._unhook()
            self._failed(error)

    def _enters(self, place: int, number: int, grads: tuple[Tensor | None, ...]) -> None:
        self._await_end()
        if (grad := grads[number]) is not None:
            self._incoming[place] = _dense(grad)

    def _await_end(self) -> None:
        if not self._awaits_end:
            self._awaits_end = True
            torch.autograd.Variable._execution_engine.queue_callback(partial(self._shielded, self._finish))

    def _leave(self, exits: list[tuple[int, str, Node]], grads: tuple[Tensor | None, ...], _incoming: Any) -> None:
        self._await_end()
        for position, name, target in exits:
            if (grad := grads[position]) is not None:
                self._outgoing[name].append(_dense(grad))
            self._awaited[name] -= grad is not None or _is_wanted(target)

    def _finish(self) -> None:
        if not self._hooks:
            return
        self._unhook()
        if self._views - self._incoming.keys():
            raise Inseparable("one of its outputs is a view whose gradient did not come by")
        complete = (name for name in self.names if not self._awaited[name])
        self._done(self._incoming, {name: self._outgoing[name] for name in complete})

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _dense(grad: Tensor) -> Snapshot:
    return snapshot_of(grad.to_dense() if grad.is_sparse else grad)


def _has_node(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None


def _is_leaf(node: Node) -> bool:
    return hasattr(node, "variable") and node.name().endswith("AccumulateGrad")


def _is_wanted(node: Node) -> bool:
    """`autograd.grad` computes only the gradients that it was asked for."""
    with interrupts.suppress(RuntimeError):
        return bool(torch._C._will_engine_execute_node(node))
    return False
