"""Makes one case for each signature in the recordings of a run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from msprobe_lite.bench_functions.attention import KEPT_WEIGHTS
from msprobe_lite.errors import FormatError, MsprobeError
from msprobe_lite.operators.patterns import any_match, operator_spellings
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.resolve import resolve_recorded_operator, spec_of_function
from msprobe_lite.operators.schema import Arguments, call_by_name
from msprobe_lite.operators.slicing.rules.tokens import KEY_TOKEN, QUERY_TOKEN
from msprobe_lite.records.call import Call, CallForm, FullTensor, TensorLayout, TensorSnapshot
from msprobe_lite.records.codec.call import decode_call
from msprobe_lite.records.codec.envelope import BodyKind, read_prefix
from msprobe_lite.records.tree import leaves, map_labeled_leaves
from msprobe_lite.sweep import generators
from msprobe_lite.sweep.cases import Case, Operand
from msprobe_lite.sweep.grid import Grid
from msprobe_lite.transport.recording import read_bodies

# In elements. An offset is kept modulo this, because alignment can select the kernel.
_ALIGNMENT = 256


def recorded_cases(recordings: Sequence[Path], patterns: Sequence[str], grid: Grid) -> Iterator[Case]:
    """Yield a case for each signature whose operator matches a pattern, or for all if there are no patterns.

    A recording has the backward operators as calls of their own, so a case has no backward pass. Attention that was
    sliced by token is the exception: the statistics that a few rows have saved do not fit the other rows.
    """
    seen = set()
    for call in (call for recording in recordings for call in _read_calls(recording)):
        if call.form not in (CallForm.WHOLE, CallForm.SLICED):
            continue
        if patterns and not any_match(operator_spellings(call.op), patterns):
            continue
        if _is_sliced_by_token(call) and lookup(call.op).is_backward:
            continue
        case = _case_of(call)
        signature = call.op, repr(case.map_operands(lambda _, each: (each.shape, each.dtype, each.strides)).kwargs)
        if signature not in seen:
            seen.add(signature)
            yield from [case.with_dtypes(dtypes) for dtypes in grid.dtypes] or [case]


def _read_calls(recording: Path) -> Iterator[Call]:
    try:
        yield from (decode_call(body) for body in read_bodies(recording) if read_prefix(body).kind is BodyKind.CALL)
    except FormatError as error:
        raise MsprobeError(f"cannot read {recording}: {error}; copy it again") from None


def _case_of(call: Call) -> Case:
    """Return the case of a call. A sliced call gets its full shapes, filled with the values of its first slice."""
    arguments = _arguments_of(call)
    full_tensors = call.slices[0].full_tensors if call.slices else {}

    def as_operand(label: str, value: Any) -> Any:
        return _operand(value, full_tensors.get(label), call) if isinstance(value, TensorSnapshot) else value

    def run(**named: Any) -> Any:
        return call_by_name(resolve_recorded_operator(call.op), named)

    name = call.op.removeprefix("aten.").rpartition(".")[0]
    return Case(name, spec_of_function(name), run, (), map_labeled_leaves(as_operand, arguments), "recorded")


def _is_sliced_by_token(call: Call) -> bool:
    axes = {axis for each in call.slices for axis in each.indices}
    return lookup(call.op).attention is not None and not axes.isdisjoint([QUERY_TOKEN, KEY_TOKEN])


def _arguments_of(call: Call) -> Arguments:
    """Return the recorded arguments, without those that only a slice of attention or its reference has."""
    arguments = call.slices[0].arguments if call.slices else call.arguments
    if not (call.slices and call.full_arguments and lookup(call.op).attention):
        return {name: value for name, value in arguments.items() if name != KEPT_WEIGHTS}
    # A slice has numbers of heads and lengths of its own.
    return {
        name: arguments[name] if any(isinstance(leaf, TensorLayout) for _, leaf in leaves(value)) else value
        for name, value in call.full_arguments.items()
    }


def _triangle(shape: tuple[int, ...], _dtype: torch.dtype, _generator: torch.Generator) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.bool).triu(1)


def _operand(snapshot: TensorSnapshot, full: FullTensor | None, call: Call) -> Operand:
    on_host = snapshot.device == "cpu" and call.device.type != "cpu"
    operand = Operand(snapshot.shape, snapshot.dtype, generators.repeating(snapshot.values), on_host=on_host)
    if full and full.relation == "corner" and full.shape[-1:] == full.shape[-2:-1]:
        operand = replace(operand, generate=_triangle)
    operand = replace(operand, differentiable=snapshot.requires_grad and _is_sliced_by_token(call))
    if full and full.shape and full.shape != snapshot.shape:
        return replace(operand, shape=full.shape)
    return replace(operand, strides=snapshot.strides, offset=snapshot.offset % _ALIGNMENT)
