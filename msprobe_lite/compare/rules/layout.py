"""Checks the number of outputs, and the shape and dtype of each. None of this needs values."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from msprobe_lite.bench_functions.layout import to_dtype
from msprobe_lite.bench_functions.results import PartialOutput
from msprobe_lite.compare.context import CheckContext
from msprobe_lite.compare.floats import is_float_or_complex, real_dtype
from msprobe_lite.compare.outputs import Output, outputs_of, returned_output
from msprobe_lite.compare.replay.meta import META
from msprobe_lite.compare.replay.operator import Replay, ReplayOutputs, count_outputs, output_label
from msprobe_lite.compare.rules.base import Rule
from msprobe_lite.compare.rules.exports import ExpectedLayout, ExpectedValues
from msprobe_lite.compare.slices import full_shape
from msprobe_lite.errors import CannotCheck
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.records.call import TensorLayout, torch_name
from msprobe_lite.records.result import OutputResult, RuleName, Status
from msprobe_lite.records.tree import leaves


class LayoutRule(Rule):
    """Fails an output whose type, shape or dtype is wrong. Any other output goes on to the next rule."""

    name = RuleName.LAYOUT

    def applies(self, context: CheckContext, output: Output) -> bool:
        """Return whether the layout is wrong."""
        return layout_error(context.replay, output, context.replay.expected) is not None

    def check(self, context: CheckContext, output: Output) -> OutputResult:
        """Return the error, with the layout that was expected."""
        error = layout_error(context.replay, output, context.replay.expected)
        assert error is not None
        return error

    def export(
        self, context: CheckContext, output: Output, *, allow_warnings: bool
    ) -> ExpectedLayout | ExpectedValues | None:
        """Return the expected shape and dtype, or the expected value if that is a number."""
        replay = context.replay
        expected = replay.value(replay.expected, output.label)
        if isinstance(expected, Tensor):
            return ExpectedLayout(tuple(expected.shape), expected_dtype(replay, output, expected))
        return None if expected is None else ExpectedValues.exactly(torch.tensor(expected))


class EmptyTensorRule(Rule):
    """Passes a tensor without elements, since its layout is all that can be wrong."""

    name = RuleName.LAYOUT

    def applies(self, context: CheckContext, output: Output) -> bool:
        """Return whether the output has no elements."""
        return not output.got.numel()

    def check(self, context: CheckContext, output: Output) -> OutputResult:
        """Return a pass."""
        return output.verdict(Status.PASS, self.name)


def check_layouts_only(replay: Replay) -> Iterator[OutputResult]:
    """Yield a verdict on the layout of each result, for a call whose values are not available."""
    if replay.spec.is_dropout and replay.is_random:
        yield from dropout_layout_errors(replay)
        return
    yield from check_output_count(replay)
    for output in outputs_of(replay, replay.expected, declared_writes_only=True):
        # A written argument is recorded with its layout from before the call. The result shows its new layout.
        if output.label not in replay.tensors:
            yield layout_error(replay, output, replay.expected) or output.verdict(Status.PASS, RuleName.LAYOUT)


def check_output_count(replay: Replay) -> Iterator[OutputResult]:
    """Yield an error if the call returned too few values. An extra value fails as an output of the wrong type."""
    count, expected = sum(1 for _ in leaves(replay.call.result)), count_outputs(replay.expected)
    # A slice holds only some of the outputs.
    if count < expected and replay.returns_every_output and not replay.call.slices:
        message = f"it is missing: got {count} outputs, expected {expected}"
        yield OutputResult(output_label(count), Status.ERROR, RuleName.LAYOUT, message)


def layout_error(replay: Replay, output: Output, expected_outputs: ReplayOutputs) -> OutputResult | None:
    """Return the error if the output's layout is wrong. For a slice, it gives the shapes of the full call."""
    if isinstance(output.got, TensorLayout):
        return _unsliced_output_error(replay, output, expected_outputs.get(output.label))
    expected, partial = replay.value(expected_outputs, output.label), expected_outputs.get(output.label)
    if isinstance(partial, PartialOutput) and partial.shape and output.returned_shape not in (None, partial.shape):
        output = replace(output, got=torch.empty(output.returned_shape or (), dtype=output.got.dtype, device=META))
        expected = torch.empty(partial.shape, device=META)
    if not (mismatch := _describe_mismatch(output.got, expected, expected_dtype(replay, output, expected))):
        return None
    error = output.verdict(Status.ERROR, RuleName.LAYOUT, mismatch)
    if not (replay.call.slices and isinstance(output.got, Tensor) and isinstance(expected, Tensor)):
        return error
    got_shape, expected_shape = (full_shape(replay.call, output.label, each.shape) for each in (output.got, expected))
    message = f"got shape {got_shape}, expected {expected_shape}" if got_shape != expected_shape else mismatch
    return structs.replace(error, message=message, shape=got_shape or error.shape)


def dropout_layout_errors(replay: Replay) -> Iterator[OutputResult]:
    """Yield an error for each of dropout's two outputs whose layout does not match its input."""
    call = replay.call
    if any(isinstance(value, TensorLayout) or (value is None and call.slices) for value in call.result):
        raise CannotCheck("one of its outputs could not be sliced")
    source = replay.to_device(next(iter(replay.tensors.values())))
    dropped, mask = returned_output(replay, 0), returned_output(replay, 1)
    dtypes: list[tuple[Output, torch.dtype | None]] = [(dropped, source.dtype)]
    # An NPU packs its mask into bytes, with any amount of padding.
    in_bytes = isinstance(mask.got, Tensor) and mask.got.dtype == torch.uint8
    if not (in_bytes and mask.got.dim() == 1 and 8 * len(mask.got) >= source.numel()):
        dtypes.append((mask, None if in_bytes else torch.bool))
    for output, dtype in dtypes:
        if mismatch := _describe_mismatch(output.got, source, dtype):
            yield output.verdict(Status.ERROR, RuleName.LAYOUT, mismatch)


def expected_dtype(replay: Replay, output: Output, expected: object) -> torch.dtype | None:
    """Return the dtype that the output must have, or None if its own is allowed, as it is for saved statistics."""
    got = output.got
    if not isinstance(got, Tensor) or not isinstance(expected, Tensor):
        return None
    if replay.spec.has(OpFlag.DTYPE_AS_CODE):
        return to_dtype(replay.arguments["dtype"])
    if not is_float_or_complex(expected.dtype):
        # Our references do not specify the width of an integer.
        return None if replay.has_reference and not is_float_or_complex(got.dtype) else expected.dtype
    inputs = [snapshot.dtype for snapshot in replay.tensors.values() if is_float_or_complex(snapshot.dtype)]
    is_same_kind = is_float_or_complex(got.dtype) and got.is_complex() == expected.is_complex()
    if is_same_kind and _is_clearly_allowed(replay, output, set(inputs)):
        return None
    native = replay.native and replay.native.get(output.label)
    if isinstance(native, Tensor):
        return native.dtype
    smallest = min(inputs, key=lambda dtype: real_dtype(dtype).itemsize, default=got.dtype)
    if not is_same_kind:
        real = real_dtype(smallest) if inputs else torch.float32
        return torch.promote_types(real, torch.complex64) if expected.is_complex() else real
    if replay.arguments.get("half_to_float") or replay.spec.has(OpFlag.RETURNS_FP32):
        return torch.float32
    if output.label != output_label(0) and real_dtype(got.dtype).itemsize < real_dtype(smallest).itemsize:
        return smallest
    return _operand_dtype(replay, got.dtype)


def _is_clearly_allowed(replay: Replay, output: Output, inputs: set[torch.dtype]) -> bool:
    """Return whether a floating output's dtype is known to be correct without running torch's kernel."""
    dtype = output.got.dtype
    if replay.may_autocast:
        return True
    if output.label != output_label(0):
        # A backend may keep statistics and weight gradients in fp32, in which it computes.
        in_fp32 = real_dtype(dtype) == torch.float32 and any(real_dtype(each).itemsize <= 4 for each in inputs)
        return in_fp32 or dtype in inputs or not inputs
    # With a single dtype there is no promotion to get wrong.
    return inputs == {dtype} and not _has_dtype_argument(replay)


def _has_dtype_argument(replay: Replay) -> bool:
    suffixes = ("dtype", "dst_type", "half_to_float")
    values = (value for name, value in replay.arguments.items() if name.endswith(suffixes))
    return any(value is not None and value is not False for value in values)


def _operand_dtype(replay: Replay, got: torch.dtype) -> torch.dtype | None:
    """Return the first input's dtype, if the output should have the dtype of an input and does not.

    An operator that quantizes or casts may return another. A user's operator may do so without any sign of it.
    """
    first = next(iter(replay.dtypes), None)
    has_user_reference = replay.has_reference and not replay.has_built_in_reference
    if has_user_reference or first is None or _has_dtype_argument(replay):
        return None
    if real_dtype(got) in map(real_dtype, replay.dtypes):
        return None
    return first if is_float_or_complex(first) and first.itemsize > 1 else None


def _unsliced_output_error(replay: Replay, output: Output, expected: object) -> OutputResult:
    """Return the error for an output that the client could not slice, because its shape was not the planned one."""
    shape, full = _shape_of(expected), replay.call.slices[0].full_tensors.get(output.label)
    if shape is not None and full is not None and full.relation != "slice":
        shape = full.shape or None  # the client has recorded the shape of the argument that the output replaces
    elif shape is not None:
        shape = full_shape(replay.call, output.label, shape)
    if shape in (None, output.got.shape):
        raise CannotCheck(f"its output has the shape {output.got.shape}, which could not be sliced")
    on_meta = replace(output, got=torch.empty(output.got.shape, dtype=output.got.dtype, device=META))
    return on_meta.verdict(Status.ERROR, RuleName.LAYOUT, f"got shape {output.got.shape}, expected {shape}")


def _shape_of(expected: object) -> tuple[int, ...] | None:
    if isinstance(expected, PartialOutput):
        return expected.expected_shape
    return tuple(expected.shape) if isinstance(expected, Tensor) else None


def _describe_mismatch(got: Any, expected: Any, dtype: torch.dtype | None) -> str:
    """Return the first difference in type, shape or dtype, or "" if there is none."""
    if isinstance(got, Tensor) != isinstance(expected, Tensor):
        return f"got {_describe(got)}, expected {_describe(expected)}"
    if isinstance(got, Tensor) and got.shape != expected.shape:
        return f"got shape {tuple(got.shape)}, expected {tuple(expected.shape)}"
    if dtype is not None and got.dtype != dtype:
        return f"got dtype {torch_name(got.dtype)}, expected {torch_name(dtype)}"
    return ""


def _describe(value: Any) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
