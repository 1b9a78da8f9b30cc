"""Records the gradients that enter and leave one call of a watched function, without adding to the graph."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture.snapshot.host_copy import snapshot_of
from msprobe_lite.capture.torch_compat.state import next_sequence_nr, no_modes
from msprobe_lite.errors import NotCapturable
from msprobe_lite.util import interrupts

Node = Any
# Where a gradient is sent: a node of the graph, and which of its inputs.
Edge = tuple[Node, int]
# The copy of the gradient that came in, by the position of the output.
OutputGradients = dict[int, Any]
# The copies of those that went out, by the name of the input. There is one for each use of that input.
InputGradients = dict[str, list[Any]]
# An edge that leaves the call: its position among its node's edges, the input's name, and the node that it leads to.
_Exit = tuple[int, str, Node]


class GradientRecorder:
    """Hooks the autograd nodes that one call makes, at the edges that enter and leave them.

    Make it before the call, which may write its inputs and so give them other nodes.

    Args:
        inputs: The call's tensors by name. They are not kept.
    """

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        wanted = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
        # The inputs that require a gradient.
        self.input_names = list(wanted)
        self._edges = {(tensor.grad_fn, tensor.output_nr): name for name, tensor in wanted.items() if tensor.grad_fn}
        self._leaves = {id(tensor): name for name, tensor in wanted.items() if not tensor.grad_fn}
        self._first_sequence_nr = next_sequence_nr()
        self._of_outputs: OutputGradients = {}
        self._of_inputs: InputGradients = defaultdict(list)
        # For each input, the number of its uses whose gradient has not come yet.
        self._remaining: Counter[str] = Counter()
        self._view_outputs: set[int] = set()
        self._hooks: list[Any] = []
        self._is_finish_queued = False

    def register_hooks(
        self,
        outputs: list[Any],
        on_done: Callable[[OutputGradients, InputGradients], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        """Have one of the two callbacks called at the end of the first backward pass through the call.

        Raises:
            NotCapturable: The gradients of the outputs cannot be told apart.
        """
        self._on_done, self._on_error = on_done, on_error
        entries = {(each.grad_fn, each.output_nr): position for position, each in enumerate(outputs) if _has_node(each)}
        exits: defaultdict[Node, list[_Exit]] = defaultdict(list)
        nodes = set()
        for node, position, edge in self._inner_edges(list(entries)):
            nodes.add(node)
            if edge in entries:
                self._on_inner_use(node, position, entries[edge])
            if name := self._input_at(edge):
                exits[node].append((position, name, edge[0]))
                self._remaining[name] += 1
        for (node, output_nr), position in entries.items():
            # An input that is returned unchanged gets gradients that never pass through the call.
            if self._is_inner((node, output_nr)):
                if outputs[position]._base is not None:
                    self._view_outputs.add(position)
                hook = partial(self._run_guarded, self._on_output_gradient, position, output_nr)
                self._hooks.append(node.register_prehook(hook))
        for node, own_exits in exits.items():
            self._hooks.append(node.register_hook(partial(self._run_guarded, self._on_input_gradients, own_exits)))
        self._hook_nodes(nodes)
        self._edges.clear()  # or the graph would be kept alive by its own hooks

    def _on_inner_use(self, node: Node, edge_position: int, output_position: int) -> None:
        """Handle an edge by which one of the call's own nodes sends a gradient to one of its outputs."""
        raise NotCapturable("one of its outputs is computed from another, so their gradients mix")

    def _hook_nodes(self, nodes: set[Node]) -> None:
        """Add further hooks to the call's nodes."""

    def _copy(self, grad: Tensor) -> Any:
        return snapshot_of(grad.to_dense() if grad.is_sparse else grad)

    def _inner_edges(self, entries: list[Edge]) -> Iterator[tuple[Node, int, Edge]]:
        """Yield each edge that starts at one of the call's nodes, with that node and the edge's position in it."""
        waiting = list({edge[0] for edge in entries if self._is_inner(edge)})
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
        """Return whether the edge leads to a node that the call has made."""
        return not self._input_at(edge) and not _is_leaf(edge[0]) and edge[0]._sequence_nr() >= self._first_sequence_nr

    def _input_at(self, edge: Edge) -> str:
        """Return the name of the input that the edge leads to, or an empty string."""
        node = edge[0]
        if edge in self._edges:
            return self._edges[edge]
        if node.name() == "ToCopyBackward0" and _is_leaf(node.next_functions[0][0]):
            node = node.next_functions[0][0]  # autocast shares this cast of a weight among all its uses
        return self._leaves.get(id(node.variable), "") if _is_leaf(node) else ""

    def _run_guarded(self, action: Callable[..., None], *arguments: Any) -> None:
        try:
            with no_modes():
                action(*arguments)
        except Exception as error:
            self._remove_hooks()
            self._on_error(error)

    def _on_output_gradient(self, position: int, output_nr: int, grads: tuple[Tensor | None, ...]) -> None:
        self._queue_finish()
        if (grad := grads[output_nr]) is not None:
            self._of_outputs[position] = self._copy(grad)

    def _on_input_gradients(self, exits: list[_Exit], grads: tuple[Tensor | None, ...], _grad_outputs: Any) -> None:
        self._queue_finish()
        for position, name, target in exits:
            if (grad := grads[position]) is not None:
                self._of_inputs[name].append(self._copy(grad))
            # A None for a gradient that the pass needs counts as zero.
            if grad is not None or _will_execute(target):
                self._remaining[name] -= 1

    def _queue_finish(self) -> None:
        if not self._is_finish_queued:
            self._is_finish_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(partial(self._run_guarded, self._finish))

    def _finish(self) -> None:
        if not self._hooks:  # an error has been reported
            return
        self._remove_hooks()
        if self._view_outputs - self._of_outputs.keys():
            raise NotCapturable("one of its outputs is a view, and its gradient went around the call")
        complete = (name for name in self.input_names if not self._remaining[name])
        self._on_done(self._of_outputs, {name: self._of_inputs[name] for name in complete})

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _has_node(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None


def _is_leaf(node: Node) -> bool:
    return hasattr(node, "variable") and node.name().endswith("AccumulateGrad")


def _will_execute(node: Node) -> bool:
    """Return whether the backward pass will run a node. `autograd.grad` runs only those that it needs."""
    with interrupts.suppress(RuntimeError):
        return bool(torch._C._will_engine_execute_node(node))
    return False
