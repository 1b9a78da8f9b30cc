"""One way to cut one call."""

import math
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.operators.slicing import budget
from msprobe_lite.operators.slicing.layouts import (
    WHOLE,
    Arguments,
    Indices,
    Layout,
    Made,
    Misfit,
    Piece,
    Plan,
    along,
    require,
    view_of,
)
from msprobe_lite.operators.slicing.signatures import Signature
from msprobe_lite.records.call import Blank, Relation, leaves, map_leaves, span_of

# The tensors gathered so far. Calls that share one return the same object for the same slice of the same view.
Memo = dict[Any, Tensor]
PIECE_OF = "a piece of "


class Cut:
    """Good for the one call that it was made for.

    `indices` has distinct int64 indices for each of `axes` that is not taken whole.
    """

    def __init__(self, signature: Signature, arguments: Arguments, plan: Plan) -> None:
        self._plan, self._signature = plan, signature
        self.axes: dict[str, int] = dict(plan.axes)
        tensors = dict(_tensors(self._narrowed(arguments)))
        outs = [label for label in tensors if _name(label) in signature.outs]
        self._layouts = {label: self._layout(label, tensor) for label, tensor in tensors.items() if label not in outs}
        for label, layout in self._layouts.items():
            self._measure(tensors[label], layout)
        self._lengths = self.axes | {axis: derived.length for axis, derived in plan.derived.items()}
        require(all(self._lengths.values()) and len(outs) <= len(plan.outputs))
        for label, layout in zip(outs, plan.outputs, strict=False):
            require(layout is not None or tensors[label].numel() <= 1)
            self._layouts[label] = layout or WHOLE
        self._shapes = {label: tuple(tensors[label].shape) for label in self._layouts if label not in outs}
        # An empty `out` gets its shape from the call.
        shaped = {label: tensor for label, tensor in tensors.items() if label not in outs or tensor.numel()}
        costs = [self._argument_cost(label, tensor) for label, tensor in shaped.items()]
        if signature.returns_new or len(shaped) < len(tensors):
            itemsize = _output_itemsize(arguments, [*tensors.values()])
            costs += [self._cost(itemsize, layout) for layout in plan.outputs if layout is not None]
        self._costs = tuple(costs)
        self._refuse_overlaps(arguments, tensors)

    def nbytes(self, counts: dict[str, int]) -> int:
        """An estimate for inputs, outputs and indices. An axis that is left out is whole."""
        return budget.nbytes(self._costs, self.axes, counts)

    def counts_within(self, limit: int) -> dict[str, int]:
        """For every axis. If nothing fits, the smallest piece."""
        row = self._plan.row if self._plan.row in self.axes else None
        return dict(budget.counts_within(self._costs, tuple(self.axes.items()), row, limit))

    def arguments(self, arguments: Arguments, indices: Indices, memo: Memo | None = None) -> Arguments:
        """Adds to `indices` the axes that follow from them, such as the blocks of a paged cache.

        `result` and the reader of `whole_index` need those too.
        """
        piece, memo = Piece(self._narrowed(arguments), self._lengths, indices), {} if memo is None else memo
        for axis, derived in self._plan.derived.items():
            if axis not in indices:
                indices[axis] = derived.function(piece)

        def take(label: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if _name(label) in self._signature.outs and not value.numel():
                return value.new_empty(value.shape)
            return _taken(piece, value, self._layouts[label], memo)

        # Not by recursion: a closure that names itself would keep the user's tensors alive until a collection.
        taken = {
            name: [take(f"{name}[{position}]", item) for position, item in enumerate(value)]
            if isinstance(value, list | tuple)
            else take(name, value)
            for name, value in piece.arguments.items()
        }
        return taken | {name: new(piece) if callable(new) else new for name, new in self._plan.plain.items()}

    def result(self, result: Any, indices: Indices, memo: Memo | None = None) -> Any:
        """With the `memo` of `arguments` after the call, a result that is an argument is that argument's piece.

        Nothing is gathered from an output that lacks the axes of the cut, as an index out of range would stop the
        device. A `Blank` of the whole output takes its place.
        """
        piece, memo, numbers = Piece({}, self._lengths, indices), {} if memo is None else memo, count()
        if (position := self._plan.position) is not None and isinstance(result, list | tuple):
            result = result[position : position + 1]

        def take(value: Any) -> Any:
            layout = self._output(next(numbers))
            if layout is None or not isinstance(value, Tensor):
                return None
            try:
                require(isinstance(layout, Made) or self._has_axes(value, layout))
                return _taken(piece, value, layout, memo)
            except Misfit:
                return Blank(value.dtype, tuple(value.shape), value.stride(), 0, 0, value.device.type)

        return map_leaves(take, result)

    def due_shape(self, label: str) -> tuple[int, ...]:
        """Return the lengths that the rule expects of a whole output, for the dimensions that it knows."""
        layout = self._layout_of(label)
        if isinstance(layout, Made) and layout.relation != "slice":
            return next((shape for name, shape in self._shapes.items() if self._layouts[name] is layout), ())
        return tuple(Piece({}, self._lengths, {}).sizes(layout.layout if isinstance(layout, Made) else layout))

    def _has_axes(self, tensor: Tensor, layout: Layout) -> bool:
        cuts = _cuts_of(layout)
        return all(dim < tensor.dim() and tensor.shape[dim] == self._lengths[cut.axis] * cut.size for dim, cut in cuts)

    def whole_index(self, label: str) -> tuple[str, tuple[tuple[str, int] | None, ...]]:
        """For a label in the piece: its label in the whole call, and for each dimension None or (axis, block).

        Index `i` of such a dimension is `indices[axis][i // block] * block + i % block` in the whole tensor. It is `i`
        itself if the axis is not in `indices`, and in the dimensions after those listed.
        """
        layout = self._layout_of(label)
        if (position := self._plan.position) is not None:
            label = f"output {position}" if label.startswith("output ") else label.replace("[0]", f"[{position}]")
        if isinstance(layout, Made):
            label, layout = (label, layout.layout) if layout.traceable else (PIECE_OF + label, WHOLE)
        return label, tuple((cut.axis, cut.size) if (cut := along(entry)) else None for entry in layout or WHOLE)

    def relation(self, label: str) -> Relation:
        """Of a tensor of the piece to the whole call's."""
        if isinstance(layout := self._layout_of(label), Made):
            return layout.relation
        is_narrowed = label == "scalars" and self._plan.position is not None
        return "other" if is_narrowed or _name(label) in self._plan.plain else "slice"

    def _layout_of(self, label: str) -> Any:
        return self._output(int(label.split()[1])) if label.startswith("output ") else self._layouts.get(label)

    def _output(self, number: int) -> Any:
        return self._plan.outputs[number] if number < len(self._plan.outputs) else None

    def _narrowed(self, arguments: Arguments) -> Arguments:
        return arguments if self._plan.position is None else at_position(arguments, self._plan.position)

    def _layout(self, label: str, tensor: Tensor) -> Layout | Made:
        layout = self._plan.inputs.get(_name(label))
        if isinstance(layout, list):
            layout = layout[int(label[label.index("[") + 1 : -1])]
        if layout is None:
            require(tensor.numel() <= 1)
            return WHOLE
        if isinstance(layout, Made):
            return layout
        if layout and layout[0] is ...:
            return ((None,) * tensor.dim() + tuple(layout[1:]))[len(layout) - 1 :]
        return tuple(layout)

    def _measure(self, tensor: Tensor, layout: Layout | Made) -> None:
        for dim, entry in enumerate(() if isinstance(layout, Made) else layout):
            if (cut := along(entry)) and cut.axis not in self._plan.derived:
                require(dim < tensor.dim() and cut.size)
                if self.axes.get(cut.axis, 1) == 1 and cut.axis not in self._plan.axes:
                    self.axes[cut.axis] = -(-tensor.shape[dim] // cut.size)

    def _argument_cost(self, label: str, tensor: Tensor) -> tuple[int, tuple[str, ...]]:
        layout, itemsize = self._layouts[label], tensor.element_size() * (1 + (_name(label) in self._signature.written))
        if isinstance(layout, Made):
            return self._cost(itemsize, layout)
        require(not any(along(entry) for entry in layout[tensor.dim() :]))
        stored = []
        for size, stride, entry in zip(tensor.shape, tensor.stride(), layout + (None,) * tensor.dim(), strict=False):
            cut = along(entry)
            is_cut = cut is not None and size == self._lengths.get(cut.axis, 0) * cut.size
            require(is_cut or cut is None or size == 1)
            stored.append((cut if is_cut else size) if stride else 1)
        return self._cost(itemsize, tuple(stored))

    def _cost(self, itemsize: int, layout: Layout | Made) -> tuple[int, tuple[str, ...]]:
        axes: tuple[str, ...] = ()
        for entry in layout.layout if isinstance(layout, Made) else layout:
            if (cut := along(entry)) is None:
                itemsize *= entry
            elif cut.axis in self._plan.derived:
                itemsize, others = self._cost(itemsize * cut.size, self._plan.derived[cut.axis].how_many)
                axes += others
            else:
                require(cut.axis in self.axes)
                itemsize, axes = itemsize * cut.size, (*axes, cut.axis)
        return itemsize, axes

    def _refuse_overlaps(self, arguments: Arguments, tensors: dict[str, Tensor]) -> None:
        """Gathered tensors share no memory, so a write through one would not show in another as it really did."""
        written = [label for label in tensors if _name(label) in self._signature.written]
        for target in written:
            for label, tensor in tensors.items():
                if label != target and overlap(tensor, tensors[target]):
                    same = view_of(tensor) == view_of(tensors[target])
                    require(
                        _cuts_of(self._layouts[label]) == _cuts_of(self._layouts[target]) if same else label in written
                    )
        if self._plan.position is not None:
            storages = {_storage(tensor) for tensor in tensors.values()}
            for name in self._signature.written:
                for position, other in enumerate(arguments[name] if isinstance(arguments.get(name), list) else ()):
                    if position != self._plan.position and _storage(other) in storages:
                        require(not any(overlap(tensor, other) for tensor in tensors.values()))


def at_position(arguments: Arguments, position: int) -> Arguments:
    """`scalars` may be a tensor on the host, with one for each position."""
    return {
        name: value[position : position + 1] if isinstance(value, list | tuple) or name == "scalars" else value
        for name, value in arguments.items()
    }


def _taken(piece: Piece, tensor: Tensor, layout: Layout | Made, memo: Memo) -> Tensor:
    key = (view_of(tensor), _cuts_of(layout))
    if key not in memo:
        memo[key] = layout.function(piece, tensor) if isinstance(layout, Made) else piece.take(tensor, layout)
    return memo[key]


def _cuts_of(layout: Layout | Made) -> Any:
    if isinstance(layout, Made):
        return layout
    return tuple((dim, cut) for dim, entry in enumerate(layout) if (cut := along(entry)))


def _name(label: str) -> str:
    return label.partition("[")[0]


def _tensors(arguments: Arguments) -> Iterator[tuple[str, Tensor]]:
    for label, value in leaves(arguments):
        if isinstance(value, Tensor):
            require(value.layout == torch.strided)
            require(not (value.is_nested or value.is_quantized or value._is_zerotensor()))
            # Sharding shrinks a storage under its tensors, which `zeros_like` does not mind, but a gather would.
            require(not value.numel() or value.untyped_storage().nbytes() >= _byte_range(value)[1])
            yield label, value


def _output_itemsize(arguments: Arguments, tensors: list[Tensor]) -> int:
    if isinstance(dtype := arguments.get("dtype"), torch.dtype):
        return dtype.itemsize
    if arguments.get("half_to_float"):
        return 4
    largest = max(tensors, key=lambda tensor: (tensor.is_floating_point(), math.prod(tensor.shape)), default=None)
    return 4 if largest is None else largest.element_size()


def _storage(tensor: Tensor) -> int:
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined,no-any-return]


def overlap(one: Tensor, other: Tensor) -> bool:
    if _storage(one) != _storage(other) or not (one.numel() and other.numel()):
        return False
    (start, end), (other_start, other_end) = _byte_range(one), _byte_range(other)
    return start < other_end and other_start < end


def _byte_range(tensor: Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset())
    return start * tensor.element_size(), (start + span_of(tensor.shape, tensor.stride())) * tensor.element_size()
