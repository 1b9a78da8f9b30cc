"""The rule for layout: the number of outputs, and each one's shape and dtype. It needs no values."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from msprobe_lite.bench_functions import Partly
from msprobe_lite.compare.limits import META, on_meta
from msprobe_lite.compare.numbers import is_inexact, real_dtype
from msprobe_lite.compare.outputs import Output, layout_mismatch
from msprobe_lite.compare.pieces import whole_shape
from msprobe_lite.compare.replay import Alteration, CannotJudge, Outcome, Replay, output_label
from msprobe_lite.operators import kinds
from msprobe_lite.operators.names import family
from msprobe_lite.operators.schemas import dtype_named_by
from msprobe_lite.records.call import Blank, Call, Snapshot, leaves, map_leaves, stored_shape
from msprobe_lite.records.result import OutputResult, Status

RULE = "layout"


def judge_layout(replay: Replay, output: Output, outcome: Outcome) -> OutputResult | None:
    """Return the error if the output's layout is wrong. Shapes are those of the whole call, also for a piece."""
    expected = replay.value(outcome, output.label)
    if isinstance(output.got, Blank):
        return _judge_uncut(replay, output, outcome)
    if (
        isinstance(partly := outcome.get(output.label), Partly)
        and partly.shape
        and output.returned_shape not in (None, partly.shape)
    ):
        output = replace(output, got=torch.empty(output.returned_shape or (), dtype=output.got.dtype, device=META))
        expected = torch.empty(partly.shape, device=META)
    if not (mismatch := layout_mismatch(output, expected, due_dtype(replay, output, expected))):
        return None
    verdict = output.verdict(Status.ERROR, RULE, mismatch)
    if not (replay.call.pieces and isinstance(output.got, Tensor) and isinstance(expected, Tensor)):
        return verdict
    got, due = (whole_shape(replay.call, output.label, tensor.shape) for tensor in (output.got, expected))
    message = f"got shape {got}, expected {due}" if got != due else mismatch
    return structs.replace(verdict, message=message, shape=got or verdict.shape)


def _due_shape(expected: object) -> tuple[int, ...] | None:
    if isinstance(expected, Partly):
        return expected.due_shape
    return tuple(expected.shape) if isinstance(expected, Tensor) else None


def _judge_uncut(replay: Replay, output: Output, outcome: Outcome) -> OutputResult:
    """The client has sent only the shape of this output, since it is not the shape that the slices were chosen for."""
    whole = replace(output, got=torch.empty(output.got.shape, dtype=output.got.dtype, device=META))
    due, noted = _due_shape(outcome.get(output.label)), replay.call.pieces[0].wholes.get(output.label)
    if due is not None and noted is not None and noted.relation != "slice":
        due = noted.shape or None  # the client has noted the shape of the argument that the output replaces
    elif due is not None:
        due = whole_shape(replay.call, output.label, due)
    if due in (None, output.got.shape):
        raise CannotJudge(f"its output has the shape {output.got.shape}, from which no slice could be taken")
    return whole.verdict(Status.ERROR, RULE, f"got shape {output.got.shape}, expected {due}")


def judge_count(replay: Replay, outcome: Outcome) -> Iterator[OutputResult]:
    """Yield an error if the call returned fewer values than are due. A surplus value is judged as an output."""
    count, due = sum(1 for _ in leaves(replay.call.result)), sum(label.startswith("output ") for label in outcome)
    # A piece holds only some of the outputs.
    if count < due and replay.gives_every_output and not replay.call.pieces:
        yield OutputResult(
            output_label(count), Status.ERROR, RULE, f"it is missing: got {count} outputs, expected {due}"
        )


def due_dtype(replay: Replay, output: Output, expected: object) -> torch.dtype | None:
    """None where the dtype is the device's own choice, as it is for saved statistics."""
    got = output.got
    if not isinstance(got, Tensor) or not isinstance(expected, Tensor):
        return None
    if family(replay.call.op) in kinds.NPU_CASTS:
        return dtype_named_by(replay.arguments["dtype"])
    if not is_inexact(expected.dtype):
        # Our own references do not say how wide an integer is.
        return None if replay.has_reference and not is_inexact(got.dtype) else expected.dtype
    inputs = [snapshot.dtype for snapshot in replay.tensors.values() if is_inexact(snapshot.dtype)]
    narrowest = min(inputs, key=lambda dtype: real_dtype(dtype).itemsize, default=got.dtype)
    is_alike = is_inexact(got.dtype) and got.is_complex() == expected.is_complex()
    if is_alike and _is_allowed_as_it_is(replay, output, set(inputs)):
        return None
    native = replay.native and replay.native.get(output.label)
    if isinstance(native, Tensor):
        return native.dtype
    if not is_alike:
        real = real_dtype(narrowest) if inputs else torch.float32
        return torch.promote_types(real, torch.complex64) if expected.is_complex() else real
    if replay.arguments.get("half_to_float"):
        return torch.float32
    if output.label != output_label(0):
        is_too_narrow = real_dtype(got.dtype).itemsize < real_dtype(narrowest).itemsize
        return narrowest if is_too_narrow else _dtype_of_operand(replay, got.dtype)
    return _dtype_of_operand(replay, got.dtype)


def _is_allowed_as_it_is(replay: Replay, output: Output, inputs: set[torch.dtype]) -> bool:
    """Whether a floating output's dtype is right, as far as that is known without a run in the call's own dtypes."""
    dtype = output.got.dtype
    if replay.may_cast:
        return True
    if output.label != output_label(0):
        # A backend may keep statistics and weights' gradients in the fp32 in which it computes.
        in_fp32 = real_dtype(dtype) == torch.float32 and any(real_dtype(each).itemsize <= 4 for each in inputs)
        return in_fp32 or dtype in inputs or not inputs
    # Where all is of one dtype there is no promotion to get wrong.
    return inputs == {dtype} and not _names_a_dtype(replay)


def _names_a_dtype(replay: Replay) -> bool:
    named = (value for name, value in replay.arguments.items() if name.endswith(("dtype", "dst_type", "half_to_float")))
    return any(value is not None and value is not False for value in named)


def _dtype_of_operand(replay: Replay, got: torch.dtype) -> torch.dtype | None:
    """An operator returns one of its inputs' dtypes, unless it quantises or casts. A user's may do so unannounced."""
    first = next(iter(replay.dtypes), None)
    is_users = replay.has_reference and not replay.has_built_in_reference
    if is_users or first is None or _names_a_dtype(replay):
        return None
    if real_dtype(got) in map(real_dtype, replay.dtypes):
        return None
    return first if is_inexact(first) and first.itemsize > 1 else None


class MetaReplay(Replay):
    """Replays a call that `without_values` has made. It allocates nothing, and raises if a shape depends on values."""

    def __init__(self, call: Call, reading: str) -> None:
        super().__init__(call, META, reading)

    def _run_anywhere(self, precision: torch.dtype | None) -> Outcome:
        with META:
            return self._run(precision, META)

    def _build(self, precision: torch.dtype | None, place: torch.device, alteration: Alteration) -> dict[str, Any]:
        arguments = super()._build(precision, place, alteration)
        return on_meta(self._overload, arguments) if self._overload and not self.has_reference else arguments


def without_values(call: Call) -> Call:
    """Return the whole call with a meta tensor in place of each tensor."""

    @cache
    def hollow(tensor: Snapshot | Blank) -> Snapshot:
        values = torch.empty(stored_shape(tensor.shape, tensor.strides), dtype=tensor.dtype, device=META)
        # A blank does not tell. Without gradients, an output for one is unspecified and goes unjudged.
        requires_grad = isinstance(tensor, Snapshot) and tensor.requires_grad
        layout = (tensor.shape, tensor.strides, tensor.offset, tensor.storage, tensor.device)
        return Snapshot(values, *layout, requires_grad=requires_grad)

    arguments, result = map_leaves(
        lambda value: hollow(value) if isinstance(value, Snapshot | Blank) else value,
        [call.outline or call.arguments, call.result],
    )
    return Call(call.op, call.origin, call.device, arguments, result, rerun=call.rerun, defaults=call.defaults)
