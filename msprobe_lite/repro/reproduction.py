"""Defines the parts of a reproducer: the call to make, the known values of its inputs, and the tests of its outputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from msprobe_lite.records.call import Call, TensorLayout, TensorSnapshot
from msprobe_lite.records.tree import leaves

# A tensor argument. A `TensorLayout` has no values, so the script fills it.
TensorArgument = TensorSnapshot | TensorLayout


class OutputTest(NamedTuple):
    """One test of an output in the script."""

    # One of the `check_*` functions of `script_runtime`.
    function: Callable[..., str]
    # Its arguments after the output, in order. The keys are only stored in the data.
    arguments: dict[str, Any]


class Patch(NamedTuple):
    """The recorded part of a tensor that was sliced: `tensor[at] = values`."""

    values: Tensor
    at: tuple[Tensor, ...]


@dataclass(frozen=True)
class Expectation:
    """What must hold of one output on a correct device."""

    label: str
    # The wrong value that the device gave, or None if there is none to compare another run with.
    recorded: Any
    tests: list[OutputTest]
    # The indices of the tested elements, if they are not the whole output.
    at: tuple[Tensor, ...] = ()
    is_random: bool = False


@dataclass(frozen=True)
class Reproduction:
    """A call with all that the script needs to make it and to test it."""

    call: Call
    # By the label of each `TensorLayout` among the arguments.
    patches: dict[str, Patch] = field(default_factory=dict)
    expectations: tuple[Expectation, ...] = ()


def tensor_arguments(arguments: Any) -> dict[str, TensorArgument]:
    """Return the tensors among a call's arguments, by label."""
    return {label: value for label, value in leaves(arguments) if isinstance(value, TensorArgument)}


def argument_name(label: str) -> str:
    """Return the argument that a label belongs to: `tensors` for `tensors[2]`."""
    return label.partition("[")[0]


def out_of_bounds_label(label: str) -> str:
    """Return the label of the script's extra output that marks what a call changed outside the view `label`."""
    return f"changes beside {label}"
