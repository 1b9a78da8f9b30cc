"""Observes the gradients that enter and leave a module, through hooks on the autograd nodes that exist already.

The hooks add no node, change no gradient, and keep no graph alive.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.records.module_values import Role

# One tensor of a step: the number of a module call, and the tensor's role and label in it.
TensorKey = tuple[int, Role, str]
# Where a tensor's gradient goes: a node and which of its inputs, or the id of a leaf tensor and None.
Edge = tuple[Any, int | None]


class GradEdge(NamedTuple):
    """An input that requires a gradient, as it was when the call began. It keeps neither the tensor nor its graph."""

    label: str
    tensor: weakref.ref[Tensor]
    edge: Edge
    version: int

    @classmethod
    def of(cls, label: str, tensor: Tensor) -> "GradEdge":
        """Describe the tensor as it is now."""
        return cls(label, weakref.ref(tensor), _without_node(_edge_of(tensor)), tensor._version)


class GradHooks:
    """Registers the hooks for the module calls of one step.

    Args:
        on_gradient: Receives a gradient, and the tensors that it is the gradient of, in the order of the backward pass.
    """

    def __init__(self, on_gradient: Callable[[Tensor, Iterable[TensorKey]], None]) -> None:
        self._on_gradient = on_gradient

    def register(self, call: int, first_node: int, inputs: list[GradEdge], outputs: list[tuple[str, Tensor]]) -> None:
        """Add the hooks for a call that has just returned. Its nodes have sequence numbers from `first_node` on.

        A gradient is left out if it would depend on whether the module is fused or works in place.
        """
        output_edges = [(label, _edge_of(tensor)) for label, tensor in outputs if tensor.requires_grad]
        returned = {edge for _, edge in output_edges}
        input_labels = _labels_by_edge(inputs, excluded=set(map(_without_node, returned)))
        made = [(label, edge) for label, edge in output_edges if edge[1] is not None and _is_new(edge[0], first_node)]
        also_used_inside = set()
        if input_labels or len(made) > 1:
            for node, index, edge in _edges_from([edge[0] for _, edge in made], first_node):
                if edge in returned:
                    also_used_inside.add(edge)
                for label in input_labels.get(_without_node(edge), ()):
                    self._keys_at(node, index, after=True).append((call, "input gradient", label))
        for label, edge in made:
            if edge not in also_used_inside:
                self._keys_at(*edge, after=False).insert(0, (call, "output gradient", label))

    def _keys_at(self, node: Any, index: Any, *, after: bool) -> list[TensorKey]:
        """Return the list of tensors that one hook serves, and register that hook if it is new."""
        keys: list[TensorKey] | None = node.metadata.get(hook := (self, index, after))
        if keys is None:
            keys = node.metadata[hook] = []
            (node.register_hook if after else node.register_prehook)(partial(self._run_hook, index, keys))
        return keys

    def _run_hook(self, index: int, keys: list[TensorKey], gradients: tuple[Tensor | None, ...], *_: Any) -> None:
        if index < len(gradients) and (gradient := gradients[index]) is not None:
            self._on_gradient(gradient, keys)


def _labels_by_edge(inputs: list[GradEdge], excluded: set[Edge]) -> dict[Edge, list[str]]:
    """Group the labels of the inputs by edge, leaving out views that the call has written."""
    labels: dict[Edge, list[str]] = {}
    for label, reference, edge, version in inputs:
        is_written_view = (tensor := reference()) is not None and tensor._version != version and tensor._is_view()
        if edge not in excluded and not is_written_view:
            labels.setdefault(edge, []).append(label)
    return labels


def _edge_of(tensor: Tensor) -> Edge:
    node = tensor.grad_fn
    return (id(tensor), None) if node is None else (node, tensor.output_nr)


def _without_node(edge: Edge) -> Edge:
    """Return the edge with a number and a name in place of its node, since a node has no weak references."""
    node, index = edge
    return edge if index is None else ((node._sequence_nr(), node.name()), index)


def _is_new(node: Any, first_node: int) -> bool:
    return bool(node._sequence_nr() >= first_node)


def _edges_from(roots: list[Any], first_node: int) -> Iterable[tuple[Any, int, Edge]]:
    """Yield each edge that leaves a node which the call has made, with that node and the edge's position in it."""
    stack = list(dict.fromkeys(roots))
    seen = set(stack)
    while stack:
        node = stack.pop()
        for index, edge in enumerate(node.next_functions):
            target = edge[0]
            if type(target) is torch._C._functions.AccumulateGrad:  # type: ignore[attr-defined]
                yield node, index, (id(target.variable), None)
            elif target is not None:
                yield node, index, edge
                if target not in seen and _is_new(target, first_node):
                    seen.add(target)
                    stack.append(target)
