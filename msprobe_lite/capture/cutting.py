"""Takes a few pieces of a large call: some chosen before it runs, and some by a screen afterwards."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture import devices, screens
from msprobe_lite.capture.outlines import Outline, blanks_of
from msprobe_lite.capture.snapshots import Copier, TooLarge
from msprobe_lite.capture.staging import Staged
from msprobe_lite.operators import slicing
from msprobe_lite.operators.factors import Factors, factors_of
from msprobe_lite.operators.schemas import Overload
from msprobe_lite.operators.slicing import Cut, Misfit
from msprobe_lite.operators.windows import rotating_spans
from msprobe_lite.records.call import Blank, Call, Piece, Whole, leaves, map_leaves, tensors_in

Arguments = dict[str, Any]
Indices = dict[str, Tensor]

_storage = torch._C._storage_id  # type: ignore[attr-defined]
# Of a list: the first, the last, and the others in turn.
_POSITIONS = 4
# How many are tried, where some are too large to be of use.
_TRIED_POSITIONS = 16


def choose_cuts(op: Overload, arguments: Arguments, limit: int, cap: int, turn: random.Random) -> list[tuple[Cut, int]]:
    """Each with its share of `limit`. Empty if there is no rule, or if even the smallest piece is over `cap`."""
    count = slicing.positions(op, arguments)
    between = turn.sample(range(1, count - 1), min(max(count - 2, 0), _TRIED_POSITIONS))
    share, chosen, spare, positions = limit // min(count, _POSITIONS), [], [], 0
    for position in dict.fromkeys([0, count - 1, *between]):
        cuts = slicing.cuts(op, arguments, position)
        smallest = sum(cut.nbytes(dict.fromkeys(cut.axes, 1)) for cut in cuts)
        shared = [(cut, share // len(cuts)) for cut in cuts]
        if cuts and smallest <= limit:
            chosen += shared
            if (positions := positions + 1) == _POSITIONS:
                break
        elif cuts and smallest <= cap:
            spare.append((smallest, shared))
    return chosen or min(spare, key=lambda pair: pair[0], default=(0, []))[1]


def rotating_indices(length: int, count: int, turn: int, device: torch.device) -> Tensor:
    spans = rotating_spans(length, count, turn)
    return torch.cat([torch.arange(span.start, span.stop, span.step, device=device) for span in spans])


class _PieceInFlight:
    def __init__(self, cut: Cut, arguments: Arguments, indices: Indices, cap: int) -> None:
        self._cut, self._indices = cut, indices
        self._memo: dict[Any, Tensor] = {}
        self._taken = cut.arguments(arguments, indices, self._memo)
        self.copier = Copier(self._taken, limit=cap, waits=False)

    def queue_after(self, arguments: Arguments, result: Any, *, gather_again: bool = True) -> None:
        cut, indices = self._cut, self._indices
        memo = {} if gather_again else self._memo
        taken_result = cut.result(result, indices, memo)
        self.fits = not any(isinstance(value, Blank) for _, value in leaves(taken_result))
        try:
            taken = cut.arguments(arguments, indices, memo)
        except Misfit:
            if self.fits:
                raise
            taken = self._taken  # the result with the wrong shape is one of the arguments
        self._blanks = [value if isinstance(value, Blank) else None for _, value in leaves(taken_result)]
        self.copier.queue_after(
            map_leaves(lambda value: None if isinstance(value, Blank) else value, taken_result), taken
        )
        self._staged = {axis: Staged(index, waits=False) for axis, index in indices.items()}
        outputs = ((f"output {position}", value) for position, (_, value) in enumerate(leaves(taken_result)))
        self._wholes = {}
        for label, value in (*leaves(taken), *outputs):
            if isinstance(value, Tensor | Blank):
                whole_label, axes = cut.whole_index(label)
                shape = cut.due_shape(label) if isinstance(value, Blank) else _shape_of(whole_label, arguments, result)
                self._wholes[label] = Whole(whole_label, shape, axes, cut.relation(label))
        del self._cut, self._indices, self._memo, self._taken  # and with them the device's memory

    def finished(self) -> Piece:
        indices = {axis: staged.snapshot for axis, staged in self._staged.items()}
        (result, changed), blanks = self.copier.outcome(), iter(self._blanks)
        result = map_leaves(lambda value: next(blanks) or value, result)
        return Piece(self.copier.arguments, result, changed, indices, self._wholes)


def _shape_of(label: str, arguments: Arguments, result: Any) -> tuple[int, ...]:
    name, _, position = label.removesuffix("]").partition("[")
    if label.startswith("output "):
        whole = [value for _, value in leaves(result)][int(label.split()[1])]
    else:
        whole = arguments[name][int(position)] if position and name in arguments else arguments.get(name)
    return tuple(whole.shape) if isinstance(whole, Tensor) else ()


class Cutter:
    """Made before the call. Nothing in it waits for the device."""

    def __init__(
        self, cuts: list[tuple[Cut, int]], arguments: Arguments, cap: int, turn: random.Random, device: torch.device
    ) -> None:
        self._cuts, self._arguments, self._cap, self._device = cuts, arguments, cap, device
        self._pieces = []
        for cut, limit in cuts:
            counts = cut.counts_within(limit)
            indices = {
                axis: rotating_indices(length, counts[axis], turn.getrandbits(48), device)
                for axis, length in cut.axes.items()
                if counts[axis] < length
            }
            self._pieces.append(_PieceInFlight(cut, arguments, indices, cap))
        self._outline = Outline(arguments, [cut for cut, _ in cuts], cap)
        self._early, self.looked_for_nan = len(self._pieces), False

    @property
    def nbytes(self) -> int:
        return self._outline.nbytes + sum(piece.copier.nbytes for piece in self._pieces)

    def queue_after(
        self,
        op: str,
        result: Any,
        *,
        screens_products: bool,
        screens_extremes: bool,
        on_fault: Callable[[Exception], None] | None = None,
    ) -> None:
        """A screen is of use only if the inputs are still as they were.

        An exception in a screen goes to `on_fault`, if there is one, and the pieces taken so far are kept.
        """
        cuts, arguments, self._cuts, self._arguments = self._cuts, self._arguments, [], {}
        for piece in self._pieces:
            piece.queue_after(arguments, result)
        if self.nbytes > self._cap:
            raise TooLarge(self._cap)
        self._result = blanks_of(result)
        if not all(piece.fits for piece in self._pieces):
            return  # a place in such an output may be out of range in the inputs
        try:
            self._screen(
                cuts, arguments, result, factors_of(op, arguments) if screens_products else [], screens_extremes
            )
        except TooLarge:
            pass
        except Exception as error:
            if on_fault is None:
                raise
            on_fault(error)

    def _screen(
        self,
        cuts: list[tuple[Cut, int]],
        arguments: Arguments,
        result: Any,
        factors: Sequence[Factors],
        screens_extremes: bool,
    ) -> None:
        if not (factors or screens_extremes):
            return
        outputs, outs = [value for _, value in leaves(result)], set(map(_storage, tensors_in(arguments.get("out"))))
        if outs and not outs.isdisjoint(map(_storage, tensors_in(arguments | {"out": None}))):
            return
        for cut, limit in cuts:
            position = next((n for n, output in enumerate(outputs) if _is_screened(cut, n, output)), None)
            if position is None or not devices.may_screen(outputs[position]):
                continue
            output = outputs[position]
            if position < len(factors) and _is_product(output, *factors[position][:2]):
                suspects = screens.worst_of_product(output, factors[position])
            elif screens_extremes:
                suspects = screens.extreme_of(output)
            else:
                continue
            self._take_suspects(cut, limit, arguments, result, f"output {position}", suspects)
            self.looked_for_nan = len(outputs) == 1

    def _take_suspects(
        self, cut: Cut, limit: int, arguments: Arguments, result: Any, label: str, suspects: screens.Suspects
    ) -> None:
        indices = {}
        for dim, along in enumerate(cut.whole_index(label)[1]):
            if along and along[0] in cut.axes:
                indices[along[0]] = suspects[dim] if along[1] == 1 else suspects[dim][:1] // along[1]
        indices |= {axis: torch.zeros(1, dtype=torch.long, device=self._device) for axis in cut.axes.keys() - indices}
        most = max(map(len, indices.values()), default=1)
        while most > 1 and cut.nbytes({axis: min(len(index), most) for axis, index in indices.items()}) > 2 * limit:
            most //= 2
        piece = _PieceInFlight(cut, arguments, {axis: index[:most] for axis, index in indices.items()}, self._cap)
        piece.queue_after(arguments, result, gather_again=False)
        self._pieces.append(piece)

    def finished(self, call: Call) -> Call:
        pieces = [piece.finished() for piece in self._pieces]
        # A schema may hide a write, and then what was gathered after the call is not what the call was given.
        kept = pieces[: self._early] if any(piece.changed.keys() - {"out"} for piece in pieces) else pieces
        return replace(call, result=self._result, pieces=tuple(kept), outline=self._outline.finished())


def _is_screened(cut: Cut, position: int, output: Any) -> bool:
    is_float = isinstance(output, Tensor) and output.is_floating_point() and output.element_size() > 1
    label, axes = cut.whole_index(f"output {position}")
    return is_float and output.numel() > 1 and label == f"output {position}" and any(axes) and len(axes) <= output.dim()


def _is_product(output: Tensor, left: Tensor, right: Tensor) -> bool:
    batch = max(left.shape[:-2], right.shape[:-2], key=len)
    return output.shape == (*batch, left.shape[-2], right.shape[-1])
