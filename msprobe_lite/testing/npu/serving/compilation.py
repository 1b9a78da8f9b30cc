"""Compiles a decoder once for every batch size, splits it at attention, and captures a graph for each size."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.split_module import split_module
from torch.utils._pytree import tree_map_only

from msprobe_lite.testing.npu.memory import alias
from msprobe_lite.testing.npu.serving.context import GraphMode, backend, current_context
from msprobe_lite.testing.npu.serving.operators import SPLITTING_OPERATORS


class GraphWrapper:
    """Captures a function at its first call with each number of rows, and replays it afterwards.

    In a batch that runs in another mode, it only calls the function.
    """

    def __init__(self, function: Callable[..., Any], mode: GraphMode) -> None:
        self._function, self._mode = function, mode
        self._graphs: dict[int, tuple[Any, Any]] = {}

    def __call__(self, *args: Any) -> Any:
        """Return the function's result. A replay ignores the arguments, which must be at their old addresses."""
        context = current_context()
        if context.mode is not self._mode:
            return self._function(*args)
        if context.rows not in self._graphs:
            context.is_capturing = True
            with backend.graph(graph := backend.NPUGraph()):
                output = self._function(*args)
            # Only the addresses are kept, so that the graphs can share their pool.
            self._graphs[context.rows] = graph, tree_map_only(Tensor, alias, output)
            return output
        graph, output = self._graphs[context.rows]
        if self._mode is GraphMode.FULL:
            backend.current_stream().synchronize()
        graph.replay()
        return output


def _piecewise_backend(graph: fx.GraphModule, _example_inputs: list[Any]) -> Callable[..., Any]:
    """Give each attention a piece with an odd number, and wrap the pieces between them in graphs."""
    pieces, number = {}, 0
    for node in graph.graph.nodes:
        is_attention = str(node.target) in SPLITTING_OPERATORS
        pieces[node] = number + is_attention
        number += 2 * is_attention
    split = split_module(graph, graph, pieces.__getitem__, keep_original_order=True)
    for name, piece in split.named_children():
        is_attention = int(name.removeprefix("submod_")) % 2 == 1
        vars(split)[name] = piece.forward if is_attention else GraphWrapper(piece.forward, GraphMode.PIECEWISE)
    return split.forward


def compile_decoder(decoder: nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the decoder's forward, which Dynamo traces at its first call, for any number of rows above 1."""
    torch._dynamo.eval_frame.remove_from_cache(type(decoder).forward.__code__)
    compiled = torch.compile(decoder.forward, backend=_piecewise_backend, fullgraph=True, dynamic=False)

    def run(input_ids: Tensor, positions: Tensor) -> Tensor:
        for tensor in (input_ids, positions):
            torch._dynamo.mark_dynamic(tensor, 0)
        result: Tensor = compiled(input_ids, positions)
        return result

    return run
