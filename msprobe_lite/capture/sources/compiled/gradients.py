"""Records the gradients that enter and leave one run of a compiled graph."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture.shadow.memory import Kept
from msprobe_lite.capture.sources.compiled.sketches import Observer
from msprobe_lite.capture.sources.function_gradients import GradientRecorder, InputGradients, Node, OutputGradients
from msprobe_lite.errors import NotCapturable

# What is left of a gradient after its parts have been subtracted counts as nothing up to this many roundings.
_ROUNDINGS = 8


class GraphGradients(GradientRecorder):
    """Also takes outputs that are computed from each other, which is usual in a graph.

    Args:
        inputs: The graph's tensors by name. They are not kept.
        observer: Is shown the backward pass.
    """

    def __init__(self, inputs: dict[str, Tensor], observer: Observer) -> None:
        super().__init__(inputs)
        self._observer = observer
        # By output, what the graph's own nodes have sent to it.
        self._from_inside: defaultdict[int, list[Kept]] = defaultdict(list)

    def register_hooks(
        self,
        outputs: list[Any],
        on_done: Callable[[OutputGradients, InputGradients], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        """Have one of the two callbacks called at the end of the first backward pass through the graph."""
        # If the user writes a view in place, its gradient goes straight to its base.
        views = (each for each in outputs if isinstance(each, Tensor) and each._base is not None)
        bases = {id(each._base): each._base for each in views if not any(each._base is other for other in outputs)}
        subtract = partial(_subtract, self._from_inside, len(outputs), on_done)
        super().register_hooks([*outputs, *bases.values()], subtract, on_error)
        self._view_outputs.clear()

    def _on_inner_use(self, node: Node, edge_position: int, output_position: int) -> None:
        def note(grads: tuple[Tensor | None, ...], _incoming: Any) -> None:
            if (grad := grads[edge_position]) is not None:
                self._from_inside[output_position].append(self._copy(grad))

        self._hooks.append(node.register_hook(partial(self._run_guarded, note)))

    def _hook_nodes(self, nodes: set[Node]) -> None:
        for node in nodes:
            self._hooks += self._observer.observe_node(node)

    def _copy(self, grad: Tensor) -> Kept:
        return Kept([grad.detach().to_dense()])


def _subtract(
    from_inside: defaultdict[int, list[Kept]],
    count: int,
    on_done: Callable[[OutputGradients, InputGradients], None],
    totals: OutputGradients,
    of_inputs: InputGradients,
) -> None:
    """Pass on only the gradients that came from outside the graph."""
    from_outside = {}
    for position, kept in totals.items():
        (total,) = kept.take()
        rest = total - sum(part.take()[0].sum_to_size(total.shape).to(total.dtype) for part in from_inside[position])
        if position < count:
            from_outside[position] = rest
        elif rest.numel() and rest.abs().max() > _ROUNDINGS * torch.finfo(total.dtype).eps * total.abs().max():
            raise NotCapturable("one of its outputs is a view that was written in place")
    from_inside.clear()
    on_done(from_outside, of_inputs)
