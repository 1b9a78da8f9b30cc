"""Describes a wrong compiled graph or Triton launch as plain data, from which `repro` writes a script.

The description travels as JSON in the argument `PROGRAM` of the call. It has names and numbers, and no code.
"""

from typing import Any

import msgspec
import torch

# No schema can have an argument of this name.
PROGRAM = "<program>"
# The most bytes of tensors that such a record has.
MAX_EVIDENCE_BYTES = 32 << 20


class GraphNode(msgspec.Struct, frozen=True):
    """One node of a graph.

    Among its arguments, `{"node": 3}` is the value of node 3. `{"tuple": [...]}`, `{"slice": [...]}`,
    `{"dict": {...}}`, `{"float": "inf"}`, `{"torch": "float32"}`, `{"device": "npu"}` and `{"ellipsis": None}` are
    what they say.
    """

    name: str
    # As `op` in `torch.fx`.
    kind: str
    # The dotted name of a function, or the name of a method.
    target: str
    args: Any
    kwargs: Any


class GraphProgram(msgspec.Struct, frozen=True, tag="graph"):
    """A compiled graph. The call's `inputs` are its arguments, and `gradients` those that came in for its outputs."""

    nodes: list[GraphNode]
    # A name that `torch.compile` knows, `module:name` of a function, or empty if it has neither.
    backend: str
    # The nodes in which the first wrong value arises.
    suspects: list[int]
    # The positions of the inputs that require a gradient, and of those that the graph writes.
    differentiated: list[int]
    written: list[int]
    # The mean and the standard deviation of each input and gradient whose values were too large to keep.
    fillers: list[tuple[float, float] | None]
    autocast: str
    is_grad_enabled: bool
    # The position of the wrong tensor among the outputs and the inputs after them, or else among the gradients.
    wrong: int
    # Its `relative_difference` from eager code's.
    difference: float


class TritonProgram(msgspec.Struct, frozen=True, tag="triton"):
    """A Triton launch. The call has the kernel's `arguments` and their `names`. A tensor is the vector that it spans.

    The call's result has three vectors for the wrong argument: positions in it, the expected values there, and the
    values that the launch gave.
    """

    module: str
    kernel: str
    grid: list[int]
    wrong: str
    # The names of the arguments that are dtypes of Triton's, which are stored by their names.
    dtypes: list[str]
    options: dict[str, int]


def relative_difference(got: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the largest difference between two tensors, relative to the largest expected value, and at most 1."""
    if got.shape != expected.shape or not got.numel():
        return 1.0
    got, expected = (each.cpu().to(torch.complex128) for each in (got, expected))
    size = float(expected.abs().nan_to_num(0, 0, 0).max()) or 1.0
    return min(float(((got - expected).abs().nan_to_num(size, size) * expected.isfinite()).max()) / size, 1.0)


def decode_program(text: str) -> GraphProgram | TritonProgram:
    """Return the description in a call's `PROGRAM` argument."""
    program: GraphProgram | TritonProgram = msgspec.json.decode(text, type=GraphProgram | TritonProgram)
    return program
