"""Hooks on the autograd nodes that are there already. They add no node, change no gradient, and keep no graph alive."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.records.values import Role

next_sequence_number = torch._C._autograd._get_sequence_nr

# A visit, and which of its tensors.
Listener = tuple[int, Role, str]
# Where a tensor's gradient goes: a node and which of its inputs, or the identity of a leaf and None.
Edge = tuple[Any, int | None]


class Inlet(NamedTuple):
    """An input that needs a gradient, as it was when the call began. It keeps neither the tensor nor its graph."""

    label: str
    tensor: weakref.ref[Tensor]
    edge: Edge
    version: int

    @classmethod
    def of(cls, label: str, tensor: Tensor) -> "Inlet":
        return cls(label, weakref.ref(tensor), _numbered(_edge_of(tensor)), tensor._version)


def _edge_of(tensor: Tensor) -> Edge:
    node = tensor.grad_fn
    return (id(tensor), None) if node is None else (node, tensor.output_nr)


def _numbered(edge: Edge) -> Edge:
    """Returns the edge with a number and a name in place of its node, which cannot be referred to weakly."""
    node, index = edge
    return edge if index is None else ((node._sequence_nr(), node.name()), index)


class Taps:
    """`on_gradient` is given a gradient and its listeners, in the order in which backward comes to them."""

    def __init__(self, on_gradient: Callable[[Tensor, Iterable[Listener]], None]) -> None:
        self._on_gradient = on_gradient

    def install(self, visit: int, first_node: int, inlets: list[Inlet], outputs: list[tuple[str, Tensor]]) -> None:
        """A gradient is left out if it would depend on whether the module is fused, or works in place."""
        outlets = [(label, _edge_of(tensor)) for label, tensor in outputs if tensor.requires_grad]
        handed_on = {edge for _, edge in outlets}
        sources: dict[Edge, list[str]] = {}
        returned = set(map(_numbered, handed_on))
        for label, reference, edge, version in inlets:
            is_written_view = (tensor := reference()) is not None and tensor._version != version and tensor._is_view()
            if edge not in returned and not is_written_view:
                sources.setdefault(edge, []).append(label)
        outlets = [(label, edge) for label, edge in outlets if edge[1] is not None and _is_new(edge[0], first_node)]
        used_inside = set()
        for node, index, edge in _edges([edge[0] for _, edge in outlets], first_node) if sources or outlets[1:] else ():
            if edge in handed_on:
                used_inside.add(edge)
            for label in sources.get(_numbered(edge), ()):
                self._listeners(node, index, after=True).append((visit, "input gradient", label))
        for label, edge in outlets:
            if edge not in used_inside:
                self._listeners(*edge, after=False).insert(0, (visit, "output gradient", label))

    def _listeners(self, node: Any, index: Any, *, after: bool) -> list[Listener]:
        """One hook serves all the modules that share an edge."""
        listeners: list[Listener] | None = node.metadata.get(key := (self, index, after))
        if listeners is None:
            listeners = node.metadata[key] = []
            (node.register_hook if after else node.register_prehook)(partial(self._hear, index, listeners))
        return listeners

    def _hear(self, index: int, listeners: list[Listener], gradients: tuple[Tensor | None, ...], *_: Any) -> None:
        if index < len(gradients) and (gradient := gradients[index]) is not None:
            self._on_gradient(gradient, listeners)


def _is_new(node: Any, first_node: int) -> bool:
    return bool(node._sequence_nr() >= first_node)


def _edges(roots: list[Any], first_node: int) -> Iterable[tuple[Any, int, Edge]]:
    """Those that leave the nodes which the call has made."""
    waiting = list(dict.fromkeys(roots))
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        for index, edge in enumerate(node.next_functions):
            target = edge[0]
            if type(target) is torch._C._functions.AccumulateGrad:  # type: ignore[attr-defined]
                yield node, index, (id(target.variable), None)
            elif target is not None:
                yield node, index, edge
                if target not in seen and _is_new(target, first_node):
                    seen.add(target)
                    waiting.append(target)
