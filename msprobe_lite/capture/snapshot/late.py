"""Copies the slices that an operator's late slicing rule makes, once the call has run."""

import random
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture.kernel import Kernel
from msprobe_lite.capture.snapshot.host_copy import is_freed
from msprobe_lite.capture.snapshot.layouts import layouts_of
from msprobe_lite.capture.snapshot.whole import WholeSnapshot
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.arguments import BoundArguments, schema_info
from msprobe_lite.operators.slicing.late.rule import PARTIAL_RESULTS, FinishedCall, LateRule, LateSlice
from msprobe_lite.operators.slicing.memory import overlaps
from msprobe_lite.operators.slicing.plan import NotSliceable
from msprobe_lite.operators.slicing.slicer import SLICE_OF
from msprobe_lite.records.call import Call, CallSlice, FullTensor
from msprobe_lite.records.tree import leaves, tensors_in
from msprobe_lite.util import interrupts
from msprobe_lite.util.text import first_line

# What a rule raises for arguments that the operator will refuse, or for an output of the wrong shape.
_MISFITS = (IndexError, ValueError, TypeError, ZeroDivisionError, RuntimeError)


class LateSnapshot:
    """Copies nothing before a call, and its slices afterwards. The caller must disable dispatch modes.

    Example:
        if snapshot := LateSnapshot.if_needed(kernel, arguments, max_bytes, rng):
            snapshot.copy_outputs(call_by_name(kernel.op, arguments))
    """

    # A slice covers only some of the output.
    shows_any_nan = False

    def __init__(self, op: Any, rule: LateRule, args: BoundArguments, max_bytes: int, rng: random.Random) -> None:
        self._op, self._rule, self._args, self._max_bytes, self._rng = op, rule, args, max_bytes, rng
        self._layouts = layouts_of(dict(args))
        self.nbytes = 0

    @classmethod
    def if_needed(
        cls, kernel: Kernel | None, arguments: Arguments, max_bytes: int, rng: random.Random
    ) -> "LateSnapshot | None":
        """Return a snapshot if the operator has a late slicing rule that covers this call."""
        if kernel is None or (rule := kernel.spec.late_slicing) is None or kernel.op is None:
            return None
        args = BoundArguments(schema_info(kernel.op), arguments)
        try:
            if args.schema.written - args.schema.outs - rule.overwrites or not rule.applies(args):
                return None
        except _MISFITS as error:
            if interrupts.is_from_signal_handler(error):
                raise
            return None
        if not all(map(_is_plain, tensors_in(arguments))) or _writes_an_input(args):
            return None
        return cls(kernel.op, rule, args, max_bytes, rng)

    def copy_outputs(self, result: Any) -> None:
        """Have the device make the slices, start copying them, and release the call's tensors."""
        args, self._args = self._args, BoundArguments(self._args.schema, {})
        self._result, outputs = layouts_of(result), [value for _, value in leaves(result)]
        try:
            slices = list(self._rule.slices(FinishedCall(self._op, args, outputs, self._rng)))
        except _MISFITS as error:
            if interrupts.is_from_signal_handler(error):
                raise
            raise NotSliceable(f"the device could not slice it: {first_line(error)}") from None
        self._labels, self._returns_list = [each.labels for each in slices], isinstance(result, list | tuple)
        copied = {
            "arguments": [_arguments_of(each, args) for each in slices],
            "outputs": [each.outputs for each in slices],
        }
        self._copy = WholeSnapshot(copied, max_bytes=self._max_bytes, blocking=False)
        self._copy.release()
        self.nbytes = self._copy.nbytes

    def to_call(self, call: Call) -> Call:
        """Return the call with its slices, and with the layouts of its full tensors."""
        copied, slices = self._copy.arguments, []
        for arguments, outputs, labels in zip(copied["arguments"], copied["outputs"], self._labels, strict=True):
            names = {label: SLICE_OF + label for label, _ in leaves(arguments)}
            for position in range(len(outputs)):
                names[f"output {position}"] = labels[position] if labels else f"{SLICE_OF}output {position}"
            # An output that keeps its label is left out, so that the shape and dtype of the full output are checked.
            full_tensors = {label: FullTensor(name, (), ()) for label, name in names.items() if name != label}
            slices.append(
                CallSlice(arguments, list(outputs) if self._returns_list else outputs[0], {}, {}, full_tensors)
            )
        return replace(call, result=self._result, slices=tuple(slices), full_arguments=self._layouts)


def _is_plain(tensor: Tensor) -> bool:
    """Return whether the operators that a rule calls see the values that the tensor stands for."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor():
        return False
    return not (tensor.is_conj() or tensor.is_neg() or is_freed(tensor))


def _writes_an_input(args: BoundArguments) -> bool:
    outs = tensors_in([args[name] for name in args.schema.outs])
    inputs = tensors_in([value for name, value in args.items() if name not in args.schema.outs])
    return any(overlaps(out, tensor) for out in outs for tensor in inputs)


def _arguments_of(late: LateSlice, args: BoundArguments) -> Arguments:
    if PARTIAL_RESULTS in late.arguments:
        settings = {name: value for name, value in args.items() if not tensors_in(value)}
        # The empty tensors tell the check in which dtypes the call gives its results.
        return late.arguments | settings | {"like": [each.new_empty(0) for each in tensors_in(late.outputs)]}
    outs = (name for name in args if name in args.schema.outs)
    return args | dict(zip(outs, late.outputs, strict=False)) | late.arguments
