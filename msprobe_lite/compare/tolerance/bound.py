"""Computes the error that a correct kernel may make in each element. docs/verdict.md derives each term."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.floats import is_float_or_complex, is_low_precision, real_dtype, to_fp64, ulp, unit_roundoff
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay.operator import Replay, ReplayOutputs
from msprobe_lite.compare.tolerance.sensitivity import Sensitivities, Sensitivity
from msprobe_lite.operators.error_model import BASIC_ROUNDINGS
from msprobe_lite.operators.reduction_length import ReductionLengths, reduction_lengths
from msprobe_lite.records.call import TensorSnapshot
from msprobe_lite.records.tree import leaves
from msprobe_lite.util.precision import MASK_LEVEL, REDUCED_ROUNDOFF

# The result is rounded, and a good kernel may be one step further off.
OUTPUT_ULPS = 2.0
# How many intermediates a 16-bit kernel may round to 16 bits.
LOW_PRECISION_ROUNDINGS = 4
# How many times the peer's own error another good device may make.
PEER_FACTOR = 4
# The peer's term is capped at the other terms with this many working terms. Beyond that the peer is itself inaccurate.
PEER_CAP = 16
# The draws of the first estimate of the sensitivity. More are made only while an element is in doubt.
FIRST_DRAWS = 2


class Bound:
    """The error bound of one floating-point output.

    Attributes:
        ulp: The spacing of the output's dtype at each element of the reference.
        size: The magnitude to which errors are relative: that of the reference, or of an in-place update.
    """

    def __init__(self, replay: Replay, output: Output, reference: Tensor, sensitivities: Sensitivities) -> None:
        self._replay, self._output, self._sensitivities = replay, output, sensitivities
        self._model, self._dtype = replay.spec.error, output.got.dtype
        self._reference = reference.nan_to_num(0, 0, 0)
        magnitude = self._reference.abs()
        self.ulp = ulp(magnitude, self._dtype)
        # Devices may flush results that are subnormal in their working precision.
        self._rounding_term = self.ulp.mul(OUTPUT_ULPS).add_(torch.finfo(self._working_dtype).tiny)
        if self._model.optimizer and self.update is not None:
            # The weight may be stored after its decay, and again after its step.
            self._rounding_term += ulp((self._reference - self.update).abs(), self._dtype)
        self.size = magnitude if self.update is None else self.update.abs()

    def allowed(self, draws: int, *, reduced: bool = False) -> Tensor:
        """Return the allowed error of each element.

        Args:
            draws: How many random perturbations estimate the sensitivity. With 0, the result has only the terms
                that need no further run of the operator.
            reduced: Whether to allow for a mode that rounds fp32 operands, such as TF32.
        """
        if not draws:
            return self._working_term(self.size).add_(self._rounding_term)
        scale = torch.maximum(self._sensitivity(self._sensitivities.to_all, draws), self.size)
        own, working = self._rounding_term + self._low_precision_term(draws, scale), self._working_term(scale)
        if not self._replay.is_single_kernel and draws > FIRST_DRAWS:
            # Terms that cancel for any input, as in a norm's gradient, show only if the intermediates are perturbed.
            intermediates = self._sensitivity(self._sensitivities.to_intermediates, draws)
            own += BASIC_ROUNDINGS * unit_roundoff(self._working_dtype) * self._envelope(intermediates)
        if reduced:
            own += LOW_PRECISION_ROUNDINGS * REDUCED_ROUNDOFF * self._envelope(scale)
        peer_term = self.peer_term(self.peer)
        # The other terms count the roundings of one kernel. A function rounds at each of an unknown number of steps,
        # and its reference in the same dtypes is the only measure of how that adds up. So a function has no cap.
        if self._replay.is_single_kernel:
            peer_term = peer_term.minimum(own + PEER_CAP * working)
        return own + working + peer_term

    @cached_property
    def update(self) -> Tensor | None:
        """What an in-place update should have added to its destination. None for any other call."""
        before = self._output.overwritten
        if before is None or before not in self._sensitivities.updated or before.shape != self._reference.shape:
            return None
        return (self._reference - to_fp64(self._replay.to_device(before))).nan_to_num_(0, 0, 0)

    @cached_property
    def low_precision_dtype(self) -> torch.dtype | None:
        """The 16-bit dtype in which the kernel may keep intermediates, if any.

        An elementwise call must promote its 16-bit inputs, and so must a call that names the dtype of its result.
        """
        dtypes = [self._dtype]
        names_dtype = any(self._replay.call.arguments.get(name) for name in ("half_to_float", "dtype", "out_dtype"))
        if not self._replay.spec.is_elementwise and not names_dtype:
            dtypes += self._replay.dtypes
        return next((dtype for dtype in dtypes if is_low_precision(dtype) and real_dtype(dtype).itemsize == 2), None)

    @cached_property
    def may_have_masks(self) -> bool:
        """False if no element of the reference is a mask value. Only a CPU can find that out without waiting."""
        return not self._reference.is_cpu or self._reference.real.min().item() <= MASK_LEVEL

    @cached_property
    def peer(self) -> Tensor:
        """The peer's output, rounded to the output's dtype, in fp64."""
        return self._rounded_output(self._replay.peer)

    @cached_property
    def gradient_underflow(self) -> float:
        """The error of an fp16 attention's gradient if all the gradients of its scores are subnormal. Otherwise 0.

        Each of those is rounded up to twice, by at most half a step, and is then multiplied by a query or a key. Six
        standard deviations of their sum are about 5 half steps, times the root of its length and the operands' size.
        """
        replay, half = self._replay, torch.float16
        if not (self._model.underflows_in_fp16 and replay.spec.is_backward and self.low_precision_dtype == half):
            return 0.0
        operands = (replay.tensors[name].values for name in ("query", "key") if name in replay.tensors)
        size = max([1.0, *(each.float().nan_to_num(0, 0, 0).square().mean().sqrt().item() for each in operands)])
        return 5 * unit_roundoff(half) * torch.finfo(half).tiny * math.sqrt(self._lengths.longest) * size

    def torch_outputs(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the output of each of torch's own kernels that can run here, with its device type.

        These are the checking device's kernel, and the CPU's if the device under test is a CPU.
        """
        peer = self.peer  # this run decides `native_device`
        yield self._replay.native_device.type, peer
        if (outputs := self._replay.native_on_tested_cpu) is not None:
            yield "cpu", self._rounded_output(outputs)

    def peer_term(self, peer: Tensor) -> Tensor:
        """Return the term that allows for a peer's own error beyond one ulp, without the cap."""
        excess = ((peer - self._reference).abs().nan_to_num(0, 0) - self.ulp).clamp(min=0)
        if self._output.ignored is not None:
            excess = excess.masked_fill(self._output.ignored, 0)
        return PEER_FACTOR * self._envelope(excess)

    def _working_term(self, scale: Tensor) -> Tensor:
        return self._envelope(scale).mul(self._working_roundoff)

    def _low_precision_term(self, draws: int, scale: Tensor) -> Tensor | float:
        if (dtype := self.low_precision_dtype) is None:
            return 0.0
        sensitivity = self._sensitivity(self._sensitivities.to_low_precision, draws)
        if not self._replay.spec.is_elementwise and sensitivity.dim():
            # A rounded statistic, such as a mean, moves a whole row by amounts of the row's typical size.
            sensitivity = torch.maximum(sensitivity, self._without_masks(sensitivity).mean(-1, keepdim=True))
        if not self._replay.is_single_kernel:
            # A function may cancel 16-bit terms where a whole row of its reference is exactly zero and so has no
            # sensitivity, as the first query's gradient is in causal attention.
            sensitivity = torch.maximum(sensitivity, self._without_masks(sensitivity).mean())
        roundings = LOW_PRECISION_ROUNDINGS * sensitivity
        roundings += 2 * math.sqrt(self._lengths.low_precision_totals) * torch.maximum(sensitivity, self.size)
        if is_low_precision(self._dtype):
            roundings += self._accumulation_roundings * scale
        elif self._output.overwritten is None:
            # An fp32 output that depends on a 16-bit input may have been a 16-bit value first.
            roundings += 2 * self.size * (sensitivity > 0)
        if self._model.underflows_in_fp16 and not self.gradient_underflow:
            # Attention's weights and their gradients are intermediates, and in fp16 often subnormal ones.
            roundings += 2 * math.sqrt(self._lengths.longest) * torch.finfo(dtype).tiny
        return unit_roundoff(dtype) * roundings + self.gradient_underflow

    def _rounded_output(self, outputs: ReplayOutputs) -> Tensor:
        value = self._replay.value(outputs, self._output.label)
        if not isinstance(value, Tensor) or value.shape != self._reference.shape:
            value = self._replay.value(self._replay.fp64, self._output.label)
        return to_fp64(value.to(self._dtype))

    @cached_property
    def _working_roundoff(self) -> float:
        """The relative error of the kernel's own arithmetic. It grows with the square root of a sum's length."""
        arguments = self._replay.call.arguments
        # Computing 1 - beta loses as many digits as beta has nines, and differently in each place that uses it.
        betas = [arguments.get(name, 0) for name in ("beta1", "beta2")] if self._model.optimizer else []
        cancellation = sum(1 / (1 - beta) for beta in betas if 0 < beta < 1)
        additions = self._lengths.longest - 1
        summation = additions / 2 if additions > 16 and self._adds_equal_terms() else 2 * math.sqrt(additions)
        return (self._model.roundings + summation + cancellation) * unit_roundoff(self._working_dtype)

    def _adds_equal_terms(self) -> bool:
        """Return whether the terms of a sum are equal, so that their rounding errors all have the same sign.

        Whole numbers do not count, since their sums are exact.
        """
        inputs = (each.values.flatten() for each in self._replay.tensors.values() if each.dtype.is_floating_point)
        samples = []
        for values in inputs:
            samples.append(set(values[:: len(values) // 256 + 1].double().tolist()))
            if len(samples[-1]) > 2:
                return False
        return any(value % 1 for sample in samples for value in sample)

    @cached_property
    def _lengths(self) -> ReductionLengths:
        inputs = [snapshot.shape for snapshot in self._replay.tensors.values()]
        outputs = [value.shape for _, value in leaves(self._replay.call.result) if isinstance(value, TensorSnapshot)]
        return reduction_lengths(self._replay.spec, inputs, outputs, tuple(self._reference.shape))

    @cached_property
    def _working_dtype(self) -> torch.dtype:
        """The dtype in which the kernel computes: fp64 if the whole call is fp64, and otherwise fp32."""
        dtypes = [self._dtype, *(snapshot.dtype for snapshot in self._replay.tensors.values())]
        is_fp64 = all(real_dtype(dtype) == torch.float64 for dtype in dtypes if is_float_or_complex(dtype))
        return torch.float64 if is_fp64 else torch.float32

    @cached_property
    def _accumulation_roundings(self) -> Tensor | float:
        """The roundings of a scatter, which rounds its output after each contribution. A run on ones counts those."""
        if not self._model.accumulates_in_output:
            return 0.0

        def to_ones(recorded: Any, value: Any) -> Any:
            is_floating = isinstance(recorded, TensorSnapshot) and is_float_or_complex(recorded.dtype)
            return torch.ones_like(value) if is_floating else value

        counts = self._replay.perturbed(to_ones)
        return 0.0 if counts is None else 2 * self._replay.value(counts, self._output.label).abs().sqrt()

    def _sensitivity(self, sensitivity: Sensitivity, draws: int) -> Tensor:
        measured = sensitivity.of(self._output.label, draws)
        if measured is None or measured.shape != self.size.shape:
            return torch.zeros_like(self.size)
        return measured if self._output.ignored is None else measured.masked_fill(self._output.ignored, 0)

    def _envelope(self, values: Tensor) -> Tensor:
        """Raise each value to its row's maximum, and at least to the tensor's mean, for terms that cancel inside.

        A masked element does not raise the others.
        """
        if not self._model.row_envelope or values.dim() == 0:
            return values
        unmasked = self._without_masks(values)
        if not self._replay.is_single_kernel:
            # A function may cancel large terms anywhere, even where its reference gives an exact zero.
            return torch.maximum(values, unmasked.max())
        neighbours = torch.maximum(unmasked.amax(-1, keepdim=True), unmasked.mean())
        limit = self._largest_operand
        return torch.maximum(values, neighbours if limit is None else neighbours.minimum(limit))

    @cached_property
    def _largest_operand(self) -> Tensor | None:
        """The largest term that can cancel in an elementwise formula: a constant near 1, or one of the operands."""
        if not self._replay.spec.is_elementwise:
            return None
        largest = self.size.new_ones(())
        for snapshot in self._replay.tensors.values():
            if snapshot.nbytes:
                magnitude = to_fp64(self._replay.to_device(snapshot)).abs().nan_to_num(0)
                largest = largest.maximum(magnitude if snapshot.shape == self.size.shape else magnitude.max())
        return largest

    def _without_masks(self, values: Tensor) -> Tensor:
        return values.masked_fill(self._reference.real <= MASK_LEVEL, 0) if self.may_have_masks else values
