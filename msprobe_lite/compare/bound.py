"""The error that a right kernel may make in each element. docs/verdict.md gives the reason for each term."""

import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from msprobe_lite.compare.modes import REDUCED_ROUNDOFF
from msprobe_lite.compare.numbers import MASK_LEVEL, is_inexact, is_narrow, real_dtype, ulp, unit_roundoff, widen
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay import Outcome, Replay
from msprobe_lite.compare.sensitivity import Sensitivities, Sensitivity
from msprobe_lite.operators import kinds
from msprobe_lite.operators.lengths import Lengths, sum_lengths
from msprobe_lite.operators.names import family
from msprobe_lite.records.call import Snapshot, leaves

OUTPUT_ULPS = 2
WORKING_ROUNDINGS = 32
BASIC_ROUNDINGS = 4
NARROW_ROUNDINGS = 4
PEER_FACTOR = 4
# How many times the working term a peer's error may add, before it counts as sloppiness of its own.
PEER_CAP = 16
# More are made only for an element in doubt.
FIRST_DRAWS = 2


class Bound:
    def __init__(self, replay: Replay, output: Output, reference: Tensor, sensitivities: Sensitivities) -> None:
        self._replay, self._output, self._sensitivities = replay, output, sensitivities
        self._dtype = output.got.dtype
        self._reference = reference.nan_to_num(0, 0, 0)
        self._family = family(replay.call.op)
        magnitude = self._reference.abs()
        self.ulp = ulp(magnitude, self._dtype)
        # Devices may flush what is subnormal in their working precision.
        self._rounding = OUTPUT_ULPS * self.ulp + torch.finfo(self._working_dtype).tiny
        if self._family in kinds.OPTIMIZERS and self.update is not None:
            # The weight may be stored after its decay, and again after its step.
            self._rounding += ulp((self._reference - self.update).abs(), self._dtype)
        self.size = magnitude if self.update is None else self.update.abs()

    @cached_property
    def update(self) -> Tensor | None:
        """What the call should have added to its destination, if it is that kind of call."""
        before = self._output.overwrote
        if before is None or before not in self._sensitivities.updated or before.shape != self._reference.shape:
            return None
        return (self._reference - widen(self._replay.on(before))).nan_to_num(0, 0, 0)

    def allowed(self, draws: int, *, reduced: bool = False) -> Tensor:
        """With no draws, this is the part of the bound that costs no further run of the operator."""
        if not draws:
            return self._rounding + self._working_term(self.size)
        scale = torch.maximum(self._sensitivity(self._sensitivities.to_all, draws), self.size)
        own, working = self._rounding + self._narrow_term(draws, scale), self._working_term(scale)
        if not self._replay.is_one_kernel and draws > FIRST_DRAWS:
            # Terms that cancel whatever the inputs are, as in a norm's gradient, show in no sensitivity to those.
            inside = self._sensitivity(self._sensitivities.to_intermediates, draws)
            own += BASIC_ROUNDINGS * unit_roundoff(self._working_dtype) * self._envelope(inside)
        if reduced:
            own += NARROW_ROUNDINGS * REDUCED_ROUNDOFF * self._envelope(scale)
        peers = self.term_of(self.peer)
        return own + working + (peers.minimum(own + PEER_CAP * working) if self._replay.is_one_kernel else peers)

    def _narrow_term(self, draws: int, scale: Tensor) -> Tensor | float:
        if (dtype := self.narrow_dtype) is None:
            return 0.0
        sensitivity = self._sensitivity(self._sensitivities.to_narrow, draws)
        if not kinds.is_pointwise(self._replay.call.op) and sensitivity.dim():
            # A rounded statistic, such as a mean, moves a whole row by amounts of the row's usual size.
            sensitivity = torch.maximum(sensitivity, self._unmasked(sensitivity).mean(-1, keepdim=True))
        if not self._replay.is_one_kernel:
            sensitivity = torch.maximum(sensitivity, self._unmasked(sensitivity).mean())
        roundings = NARROW_ROUNDINGS * sensitivity
        roundings += 2 * math.sqrt(self._lengths.narrow_totals) * torch.maximum(sensitivity, self.size)
        if is_narrow(self._dtype):
            roundings += self._roundings_in_output * scale
        elif self._output.overwrote is None:
            # A wide output may have been a narrow one first, if it owes anything to a narrow input.
            roundings += 2 * self.size * (sensitivity > 0)
        if "attention" in self._family:
            # Its weights and their gradients are intermediates, and in fp16 often subnormal ones.
            roundings += 2 * math.sqrt(self._lengths.longest) * torch.finfo(dtype).tiny
        return unit_roundoff(dtype) * roundings

    @cached_property
    def narrow_dtype(self) -> torch.dtype | None:
        """The 16-bit dtype in which the kernel may keep intermediates. A pointwise call must promote instead,
        and so must a call that names the wide dtype it wants."""
        dtypes = [self._dtype]
        asks = any(self._replay.call.arguments.get(name) for name in ("half_to_float", "dtype", "out_dtype"))
        if not kinds.is_pointwise(self._replay.call.op) and not asks:
            dtypes += self._replay.dtypes
        return next((dtype for dtype in dtypes if is_narrow(dtype) and real_dtype(dtype).itemsize == 2), None)

    @cached_property
    def peer(self) -> Tensor:
        return self._rounded_output(self._replay.peer)

    def stock_results(self) -> Iterator[tuple[str, Tensor]]:
        """What torch's own kernels give, by device type: the judge's, and the tested device's if that is a CPU."""
        peer = self.peer
        yield self._replay.native_place.type, peer
        if (outcome := self._replay.native_on_tested_cpu) is not None:
            yield "cpu", self._rounded_output(outcome)

    def term_of(self, peer: Tensor) -> Tensor:
        excess = ((peer - self._reference).abs().nan_to_num(0, 0) - self.ulp).clamp(min=0)
        if self._output.free is not None:
            excess = excess.masked_fill(self._output.free, 0)
        return PEER_FACTOR * self._envelope(excess)

    def _rounded_output(self, outcome: Outcome) -> Tensor:
        value = self._replay.value(outcome, self._output.label)
        usable = isinstance(value, Tensor) and value.shape == self._reference.shape
        return widen((value if usable else self._replay.value(self._replay.wide, self._output.label)).to(self._dtype))

    @cached_property
    def working_roundoff(self) -> float:
        """Relative error that the kernel's own arithmetic may leave. It grows with the root of a sum's length."""
        call = self._replay.call
        # An optimizer's 1 - beta loses as many digits as beta has nines, and differently in each place that it is used.
        betas = [call.arguments.get(name, 0) for name in ("beta1", "beta2")] if self._family in kinds.OPTIMIZERS else []
        cancellation = sum(1 / (1 - beta) for beta in betas if 0 < beta < 1)
        terms = self._lengths.longest - 1
        summing = terms / 2 if terms > 16 and self._adds_equal_terms() else 2 * math.sqrt(terms)
        own = BASIC_ROUNDINGS if self._family in kinds.CORRECTLY_ROUNDED else WORKING_ROUNDINGS
        return (own + summing + cancellation) * unit_roundoff(self._working_dtype)

    def _adds_equal_terms(self) -> bool:
        """Their rounding errors all lean one way, unless they are whole numbers and there are none."""
        inputs = [each.values.flatten() for each in self._replay.tensors.values() if each.dtype.is_floating_point]
        samples = []
        for values in inputs:
            samples.append(set(values[:: len(values) // 256 + 1].double().tolist()))
            if len(samples[-1]) > 2:
                return False
        return any(value % 1 for sample in samples for value in sample)

    @cached_property
    def _lengths(self) -> Lengths:
        inputs = [snapshot.shape for snapshot in self._replay.tensors.values()]
        outputs = [value.shape for _, value in leaves(self._replay.call.result) if isinstance(value, Snapshot)]
        return sum_lengths(self._replay.call.op, inputs, outputs, tuple(self._reference.shape))

    @cached_property
    def _working_dtype(self) -> torch.dtype:
        dtypes = {
            real_dtype(snapshot.dtype) for snapshot in self._replay.tensors.values() if is_inexact(snapshot.dtype)
        }
        return torch.float64 if dtypes | {real_dtype(self._dtype)} == {torch.float64} else torch.float32

    @cached_property
    def _roundings_in_output(self) -> Tensor | float:
        """A scatter rounds its running total once for each contribution. Running it on ones counts them."""
        if self._family not in kinds.ACCUMULATES_IN_OUTPUT:
            return 0.0
        ones = self._replay.altered(
            lambda recorded, value: (
                torch.ones_like(value) if isinstance(recorded, Snapshot) and is_inexact(recorded.dtype) else value
            )
        )
        return 0.0 if ones is None else 2 * self._replay.value(ones, self._output.label).abs().sqrt()

    def _sensitivity(self, sensitivity: Sensitivity, draws: int) -> Tensor:
        measured = sensitivity.of(self._output.label, draws)
        if measured is None or measured.shape != self.size.shape:
            return torch.zeros_like(self.size)
        return measured if self._output.free is None else measured.masked_fill(self._output.free, 0)

    def _working_term(self, scale: Tensor) -> Tensor:
        return self.working_roundoff * self._envelope(scale)

    def _envelope(self, values: Tensor) -> Tensor:
        """The row's maximum, and at least the tensor's mean. A masked element does not widen it for the others."""
        if self._family in kinds.KEEP_RELATIVE_ACCURACY or values.dim() == 0:
            return values
        unmasked = self._unmasked(values)
        if not self._replay.is_one_kernel:
            return torch.maximum(values, unmasked.max())  # a port may cancel where its original gives an exact zero
        neighbours = torch.maximum(unmasked.amax(-1, keepdim=True), unmasked.mean())
        return torch.maximum(values, neighbours if self._operands is None else neighbours.minimum(self._operands))

    @cached_property
    def _operands(self) -> Tensor | None:
        """What cancels inside a pointwise formula is no larger than its constants and the element's own operands."""
        if not kinds.is_pointwise(self._replay.call.op):
            return None
        largest = self.size.new_ones(())
        for snapshot in self._replay.tensors.values():
            if snapshot.shape == self.size.shape:
                largest = largest.maximum(widen(self._replay.on(snapshot)).abs().nan_to_num(0))
            elif snapshot.nbytes:
                largest = largest.maximum(widen(self._replay.on(snapshot)).abs().nan_to_num(0).max())
        return largest

    def _unmasked(self, values: Tensor) -> Tensor:
        return values.masked_fill(self._reference.real <= MASK_LEVEL, 0)
