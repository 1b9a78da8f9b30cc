"""Adds to the record of a wrong compiled graph what a reproducer needs: the graph as data, and its inputs."""

import math
from dataclasses import replace
from typing import Any

import msgspec
import torch
from torch.fx.node import _get_qualified_name

from msprobe_lite.capture.snapshot.host_copy import snapshot_of, stored_bytes
from msprobe_lite.capture.snapshot.layouts import layouts_of
from msprobe_lite.capture.sources.compiled import eager
from msprobe_lite.capture.sources.compiled.program import Node, Ref
from msprobe_lite.capture.sources.compiled.sketches import match_tolerance
from msprobe_lite.records.call import Call, torch_name
from msprobe_lite.records.programs import MAX_EVIDENCE_BYTES, PROGRAM, GraphNode, GraphProgram, relative_difference
from msprobe_lite.records.shadow import Outputs
from msprobe_lite.records.tree import map_leaves, tensors_in

_TOLERANCES_WITH_FILLER = 8


def with_evidence(
    call: Call, backend: str, runs: eager.EagerRuns, suspects: list[int], got: Outputs, native: Outputs
) -> Call:
    """Return the call with its `arguments`, or as it is if the graph has a node that data cannot describe.

    Of large inputs, only the integers are kept. A reproducer fills the others with random numbers.
    """
    assert call.verdict is not None
    program, label = runs.program, call.verdict.outputs[0].label
    try:
        nodes = [*map(_describe_node, program.nodes)]
    except (TypeError, RuntimeError, AttributeError):
        return call
    count, positions = len(program.nodes[-1].args[0]), range(len(program.input_names))
    labels = [eager.gradient_label(program, position) for position in sorted(runs.differentiated)]
    if not runs.output_gradients:
        labels = [*map(eager.output_label, range(count)), *(eager.input_label(program, n) for n in positions)]
    is_small = (
        sum(map(stored_bytes, tensors_in([runs.inputs, [*runs.output_gradients.values()]]))) <= MAX_EVIDENCE_BYTES
    )
    gradients = [runs.output_gradients.get(n) for n in range(count + len(positions))] if runs.output_gradients else []
    # With other inputs, the fault may show less.
    largest = 1.0 if is_small else _TOLERANCES_WITH_FILLER * match_tolerance(runs.narrowest_dtype)
    description = GraphProgram(
        nodes=nodes,
        backend=backend,
        suspects=suspects,
        differentiated=sorted(runs.differentiated),
        written=sorted(program.written),
        fillers=[None if is_small else _moments(each) for each in (*runs.inputs, *gradients)],
        autocast=torch_name(runs.settings.autocast_dtype or ""),
        is_grad_enabled=runs.settings.is_grad_enabled,
        wrong=labels.index(label),
        difference=min(relative_difference(got[label], native[label]), largest),
    )
    arguments = {"inputs": runs.inputs, "gradients": gradients}
    layouts = layouts_of(arguments)
    flat_layouts = iter([*layouts["inputs"], *layouts["gradients"]])

    def store(value: Any) -> Any:
        layout = next(flat_layouts)
        is_kept = isinstance(value, torch.Tensor) and (is_small or not value.is_floating_point())
        return snapshot_of(value) if is_kept and stored_bytes(value) <= MAX_EVIDENCE_BYTES else layout

    return replace(call, arguments={PROGRAM: msgspec.json.encode(description).decode(), **map_leaves(store, arguments)})


def _moments(value: Any) -> tuple[float, float] | None:
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()):
        return None
    deviation, mean = torch.std_mean(value.float().nan_to_num(0, 0, 0).clamp(-1e9, 1e9), correction=0)
    return float(mean), float(deviation)


def _describe_node(node: Node) -> GraphNode:
    if node.kind in ("get_attr", "call_module"):
        raise TypeError("it is not an input or a call")
    target = node.target if isinstance(node.target, str) else _get_qualified_name(node.target)
    return GraphNode(node.name, node.kind, target, [*map(_describe, node.args)], _describe(dict(node.kwargs))["dict"])


def _describe(value: Any) -> Any:
    match value:
        case Ref(position):
            return {"node": position}
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [*map(_describe, value)]
        case tuple():
            return {"tuple": [*map(_describe, value)]}
        case dict():
            return {"dict": {name: _describe(each) for name, each in value.items()}}
        case slice():
            return {"slice": [*map(_describe, (value.start, value.stop, value.step))]}
        case torch.device():
            return {"device": value.type}
        case torch.dtype() | torch.memory_format() | torch.layout():
            return {"torch": torch_name(value)}
    if value is Ellipsis:
        return {"ellipsis": None}
    raise TypeError(f"a {type(value).__name__} cannot be described")
