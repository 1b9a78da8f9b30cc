"""Applies a slicing rule to one call: gathers the arguments and the results of a slice, and estimates its size."""

import math
from collections.abc import Callable, Hashable, Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.operators.schema import Arguments, Overload
from msprobe_lite.operators.slicing import budget
from msprobe_lite.operators.slicing.arguments import BoundArguments, SchemaInfo, schema_info
from msprobe_lite.operators.slicing.gather import OffsetCache
from msprobe_lite.operators.slicing.memory import is_freed, overlaps, storage_id, view_key
from msprobe_lite.operators.slicing.plan import (
    WHOLE,
    Computed,
    Indices,
    Layout,
    NotSliceable,
    PerPosition,
    SliceContext,
    SlicePlan,
    SliceRule,
    require,
    sliced_axis,
    sliced_dims,
)
from msprobe_lite.records.call import FullTensor, SliceRelation, TensorLayout
from msprobe_lite.records.tree import leaves, map_leaves, tensors_in
from msprobe_lite.util import interrupts

# The tensors gathered so far. With the same cache, the same slice of the same view is the same object.
GatherCache = dict[Any, Any]
# Does the work of `SliceContext.gather`, and may return something else that stands for the slice.
Gather = Callable[[SliceContext, Tensor, Layout], Any]
# Starts the label of a tensor whose elements cannot be mapped back to the whole call. It is stored in recordings.
SLICE_OF = "a piece of "

_PLAIN_TYPES = frozenset(
    {bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
)
# In a call that has a seed, these change every time, and no rule reads their values.
_RANDOM_STATE = frozenset({"seed", "offset", "philox_seed", "philox_offset"})
_MAX_KNOWN_CALLS, _MAX_KEYED_LIST = 2048, 256
# The slicers of earlier calls, by everything that their rules can have read.
_known_slicers: dict[Hashable, list["Slicer"]] = {}


class Slicer:
    """Applies one `SlicePlan` to the call for which it was made, or to one with the same layouts and host values.

    The caller chooses the `indices` of a slice: distinct int64 indices for each axis that is not taken whole.
    Tensors are named by their labels, such as "self", "tensors[2]" or "output 0".

    Attributes:
        axes: The full length of each axis that the caller may choose indices of.

    Example:
        Take rows 0 and 7 of a matmul::

            (slicer,) = slicers_for(lookup(op).slicing, op, arguments)
            indices = {"row": torch.tensor([0, 7])}
            small_arguments = slicer.slice_arguments(arguments, indices)
            small_result = slicer.slice_result(call_by_name(op, arguments), indices)
    """

    def __init__(self, schema: SchemaInfo, arguments: Arguments, plan: SlicePlan) -> None:
        self._plan, self._schema = plan, schema
        self.axes: dict[str, int] = dict(plan.axes)
        tensors = dict(_sliceable_tensors(self._at_position(arguments)))
        outs = [label for label in tensors if _argument_name(label) in schema.outs]
        inputs = {label: tensor for label, tensor in tensors.items() if label not in outs}
        self._shapes = {label: tuple(tensor.shape) for label, tensor in inputs.items()}
        self._layouts = {label: self._resolve_layout(label, tensor) for label, tensor in inputs.items()}
        for label, layout in self._layouts.items():
            self._record_axis_lengths(tensors[label], layout)
        self._lengths = self.axes | {axis: derived.length for axis, derived in plan.derived.items()}
        require(all(self._lengths.values()) and len(outs) <= len(plan.outputs))
        for label, layout in zip(outs, plan.outputs, strict=False):
            require(layout is not None or label in plan.inputs or tensors[label].numel() <= 1)
            self._layouts[label] = plan.inputs.get(label, layout or WHOLE)
        # An empty `out` gets its shape from the call.
        shaped = {label: tensor for label, tensor in tensors.items() if label not in outs or tensor.numel()}
        costs = [self._argument_cost(label, tensor) for label, tensor in shaped.items()]
        if schema.returns_new or len(shaped) < len(tensors):
            itemsize = _output_itemsize(arguments, [*tensors.values()])
            costs += [self._cost(itemsize, layout) for layout in plan.outputs if layout is not None]
        self._costs = tuple(costs)
        self._refuse_overlaps(arguments, tensors)
        self._full_tensors: tuple[Any, dict[str, FullTensor]] = (None, {})
        self._counts_near: dict[tuple[int, int], dict[str, int]] = {}
        # The size of the smallest slice.
        self.min_bytes = self.nbytes(
            {axis: min(plan.counts.get(axis, 1), length) for axis, length in self.axes.items()}
        )
        # The arguments whose slices are neither some of their elements nor a corner.
        self.replaced = frozenset(name for name in arguments if self.relation(name) == "other")

    def require_sliceable(self, arguments: Arguments) -> None:
        """Raise `NotSliceable` if the memory of another call with the same layouts does not allow slicing."""
        tensors = dict(_sliceable_tensors(self._at_position(arguments)))
        if self._schema.written:
            self._refuse_overlaps(arguments, tensors)

    def nbytes(self, counts: dict[str, int]) -> int:
        """Estimate the bytes of a slice's inputs, outputs and indices. An axis without a count is whole."""
        return budget.nbytes(self._costs, self.axes, counts)

    def counts_within(self, limit: int) -> dict[str, int]:
        """Return how many indices of each axis fit into `limit` bytes, or 1 of each if nothing fits.

        An axis in the plan's `counts` gets that many in any case.
        """
        prefer_whole = self._plan.prefer_whole if self._plan.prefer_whole in self.axes else None
        return dict(
            budget.counts_within(
                self._costs, tuple(self.axes.items()), prefer_whole, limit, tuple(self._plan.counts.items())
            )
        )

    def counts_near(self, target: int, limit: int) -> dict[str, int]:
        """Return the counts within `target` bytes, or more within `limit` bytes if that slice would miss faults."""
        if (counts := self._counts_near.get((target, limit))) is None:
            outputs = tuple(self._cost(1, layout) for layout in self._plan.outputs if layout is not None)
            start = tuple(self.counts_within(target).items())
            counts = budget.raised_counts(
                self._costs, outputs, tuple(self.axes.items()), start, (*self._plan.counts,), limit
            )
            self._counts_near = {(target, limit): counts}
        return counts

    def slice_arguments(
        self,
        arguments: Arguments,
        indices: Indices,
        cache: GatherCache | None = None,
        gather: Gather = SliceContext.gather,
        offsets: OffsetCache | None = None,
    ) -> Arguments:
        """Gather the arguments of the slice.

        This also adds the derived axes to `indices`, such as the blocks of a paged cache. `slice_result` and the
        users of `origin_of` need them.
        """
        context = SliceContext(self._at_position(arguments), self._lengths, indices, {} if offsets is None else offsets)
        cache = {} if cache is None else cache
        for axis, derived in self._plan.derived.items():
            if axis not in indices:
                indices[axis] = derived.function(context)

        def slice_value(label: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if self._schema.outs and _argument_name(label) in self._schema.outs and not value.numel():
                return value.new_empty(value.shape)
            return _slice_tensor(context, value, self._layouts[label], cache, gather)

        # Not recursive: a closure that refers to itself would keep the user's tensors alive until a garbage collection.
        sliced = {
            name: [slice_value(f"{name}[{position}]", item) for position, item in enumerate(value)]
            if isinstance(value, (list, tuple))
            else slice_value(name, value)
            for name, value in context.arguments.items()
        }
        for name, new in self._plan.overrides.items():
            sliced[name] = new(context) if callable(new) else new
        return sliced

    def slice_result(
        self,
        result: Any,
        indices: Indices,
        cache: GatherCache | None = None,
        gather: Gather = SliceContext.gather,
        offsets: OffsetCache | None = None,
    ) -> Any:
        """Gather the slice of the whole call's result. An output that the slice does not produce becomes None.

        An output that lacks the plan's axes becomes its `TensorLayout`, because an index out of range would stop the
        device. If `cache` is shared with a `slice_arguments` that runs after the call, a result that is one of the
        arguments stays the same object as that argument.
        """
        context, numbers = SliceContext({}, self._lengths, indices, {} if offsets is None else offsets), count()
        cache = {} if cache is None else cache
        if (position := self._plan.position) is not None and isinstance(result, list | tuple):
            result = result[position : position + 1]

        def slice_value(value: Any) -> Any:
            layout = self._output_layout(next(numbers))
            if layout is None or not isinstance(value, Tensor):
                return None
            try:
                require(isinstance(layout, Computed) or self._has_axes(value, layout))
                return _slice_tensor(context, value, layout, cache, gather)
            except NotSliceable:
                return TensorLayout(value.dtype, tuple(value.shape), value.stride(), 0, 0, value.device.type)

        return map_leaves(slice_value, result)

    def full_tensors(self, arguments: Arguments, result: Any, inputs: Arguments, outputs: Any) -> dict[str, FullTensor]:
        """Describe the tensor of the whole call behind each tensor of a slice, by its label in the slice.

        Args:
            arguments: Those of the whole call, after it has run.
            result: That of the whole call.
            inputs: What `slice_arguments` returned.
            outputs: What `slice_result` returned.
        """
        key = [tensor.shape for tensor in tensors_in((arguments, result))] if self._plan.position is None else []
        known_key, found = self._full_tensors
        if key == known_key:
            return found
        found, full_outputs = {}, [value for _, value in leaves(result)]
        labelled = [
            (label, value) for label, value in leaves(inputs) if label in self._layouts or isinstance(value, Tensor)
        ]
        labelled += [(f"output {number}", value) for number, (_, value) in enumerate(leaves(outputs))]
        for label, value in labelled:
            if type(value) not in _PLAIN_TYPES:
                full_label, axes = self.origin_of(label)
                is_misshapen = isinstance(value, TensorLayout)
                shape = self.expected_shape(label) if is_misshapen else _shape_of(full_label, arguments, full_outputs)
                found[label] = FullTensor(full_label, shape, axes, self.relation(label))
        self._full_tensors = (key or None, found)
        return found

    def expected_shape(self, label: str) -> tuple[int, ...]:
        """Return the lengths that the rule expects of a whole output, for the dimensions that it knows."""
        layout = self._layout_of(label)
        if isinstance(layout, Computed) and layout.relation != "slice":
            return next((shape for name, shape in self._shapes.items() if self._layouts[name] is layout), ())
        whole = SliceContext({}, self._lengths, {})
        return tuple(whole.sizes(layout.layout if isinstance(layout, Computed) else layout))

    def origin_of(self, label: str) -> tuple[str, tuple[tuple[str, int] | None, ...]]:
        """Map a tensor of the slice back to the whole call.

        Returns:
            Its label in the whole call, and for each dimension None or (axis, block). Index `i` of such a dimension is
            `indices[axis][i // block] * block + i % block` in the whole tensor. It is `i` itself if the axis is not in
            `indices`, and in the dimensions after those listed.
        """
        layout = self._layout_of(label)
        if (position := self._plan.position) is not None:
            label = f"output {position}" if label.startswith("output ") else label.replace("[0]", f"[{position}]")
        if isinstance(layout, Computed):
            label, layout = (label, layout.layout) if layout.traceable else (SLICE_OF + label, WHOLE)
        return label, tuple(blocks and (blocks.axis, blocks.size) for blocks in map(sliced_axis, layout or WHOLE))

    def relation(self, label: str) -> SliceRelation:
        """Return how a tensor of the slice relates to the whole call's tensor."""
        if isinstance(layout := self._layout_of(label), Computed):
            return layout.relation
        is_one_scalar = label == "scalars" and self._plan.position is not None
        return "other" if is_one_scalar or _argument_name(label) in self._plan.overrides else "slice"

    def _has_axes(self, tensor: Tensor, layout: Layout) -> bool:
        return all(
            dim < tensor.dim() and tensor.shape[dim] == self._lengths[axis] * size
            for dim, (axis, size) in sliced_dims(layout)
        )

    def _layout_of(self, label: str) -> Any:
        return self._output_layout(int(label.split()[1])) if label.startswith("output ") else self._layouts.get(label)

    def _output_layout(self, number: int) -> Any:
        return self._plan.outputs[number] if number < len(self._plan.outputs) else None

    def _at_position(self, arguments: Arguments) -> Arguments:
        """Keep only the plan's position of each list. `scalars` may be a host tensor that stands for a list."""
        if (position := self._plan.position) is None:
            return arguments
        return {
            name: value[position : position + 1] if isinstance(value, list | tuple) or name == "scalars" else value
            for name, value in arguments.items()
        }

    def _resolve_layout(self, label: str, tensor: Tensor) -> Layout | Computed:
        """Look up an argument's layout in the plan, and expand a leading `...`."""
        layout = self._plan.inputs.get(_argument_name(label))
        if isinstance(layout, list):
            layout = layout[int(label[label.index("[") + 1 : -1])]
        if layout is None:
            require(tensor.numel() <= 1)
            return WHOLE
        if isinstance(layout, Computed):
            return layout
        if layout and layout[0] is ...:
            return ((None,) * tensor.dim() + tuple(layout[1:]))[len(layout) - 1 :]
        return tuple(layout)

    def _record_axis_lengths(self, tensor: Tensor, layout: Layout | Computed) -> None:
        """Take each axis's length from the first tensor that is not broadcast along it."""
        for dim, (axis, size) in () if isinstance(layout, Computed) else sliced_dims(layout):
            if axis not in self._plan.derived:
                require(dim < tensor.dim() and size)
                if self.axes.get(axis, 1) == 1 and axis not in self._plan.axes:
                    self.axes[axis] = -(-tensor.shape[dim] // size)

    def _argument_cost(self, label: str, tensor: Tensor) -> tuple[int, tuple[str, ...]]:
        """Return an argument's entry in `budget.Costs`. A written tensor is copied twice, a broadcast one compactly."""
        layout = self._layouts[label]
        itemsize = tensor.element_size() * (2 if _argument_name(label) in self._schema.written else 1)
        if isinstance(layout, Computed):
            return self._cost(itemsize, layout)
        require(not sliced_dims(layout[tensor.dim() :]))
        stored = []
        for size, stride, entry in zip(tensor.shape, tensor.stride(), layout + (None,) * tensor.dim(), strict=False):
            blocks = sliced_axis(entry)
            is_sliced = blocks is not None and size == self._lengths.get(blocks.axis, 0) * blocks.size
            require(is_sliced or blocks is None or size == 1)
            stored.append((blocks if is_sliced else size) if stride else 1)
        return self._cost(itemsize, tuple(stored))

    def _cost(self, itemsize: int, layout: Layout | Computed) -> tuple[int, tuple[str, ...]]:
        """Return the entry in `budget.Costs` for a layout in which every length is given."""
        axes: tuple[str, ...] = ()
        for entry in layout.layout if isinstance(layout, Computed) else layout:
            if (blocks := sliced_axis(entry)) is None:
                itemsize *= entry
            elif blocks.axis in self._plan.derived:
                itemsize, others = self._cost(itemsize * blocks.size, self._plan.derived[blocks.axis].count_layout)
                axes += others
            else:
                require(blocks.axis in self.axes)
                itemsize, axes = itemsize * blocks.size, (*axes, blocks.axis)
        return itemsize, axes

    def _refuse_overlaps(self, arguments: Arguments, tensors: dict[str, Tensor]) -> None:
        """Raise `NotSliceable` if the call writes memory that another argument shares.

        Gathered tensors share no memory, so a write through one would not show in the other, as it did in the call.
        """
        written = [label for label in tensors if _argument_name(label) in self._schema.written]
        for target in written:
            for label, tensor in tensors.items():
                if label == target or not overlaps(tensor, tensors[target]):
                    continue
                if view_key(tensor) == view_key(tensors[target]):
                    require(_layout_key(self._layouts[label]) == _layout_key(self._layouts[target]))
                else:
                    require(label in written)
        if self._plan.position is not None:
            storages = {storage_id(tensor) for tensor in tensors.values()}
            for name in self._schema.written:
                for position, other in enumerate(arguments[name] if isinstance(arguments.get(name), list) else ()):
                    if position != self._plan.position and storage_id(other) in storages:
                        require(not any(overlaps(tensor, other) for tensor in tensors.values()))


# What a rule raises for a call that it does not cover. The operator has not validated its arguments yet, and if they
# are invalid, it must be the one that raises. A nested tensor raises when it is asked for its shape.
_REFUSALS = (NotSliceable, IndexError, ValueError, ZeroDivisionError, RuntimeError)


def position_count(rule: SliceRule | None, op: Overload, arguments: Arguments) -> int:
    """Return how many positions `slicers_for` can choose from. It is 1 unless the rule is a `PerPosition`."""
    if isinstance(rule, PerPosition):
        with interrupts.suppress(*_REFUSALS):
            return max(1, rule.count(BoundArguments(schema_info(op), arguments)))
    return 1


def slicers_for(rule: SliceRule | None, op: Overload, arguments: Arguments, position: int = 0) -> list[Slicer]:
    """Return the ways to slice a call. Each produces some of the call's outputs.

    Args:
        rule: The `slicing` of the operator's spec.
        op: The operator, of which only the schema is read.
        arguments: The call's arguments by name. No value is read from the device.
        position: The list position or sequence to slice, below `position_count`.

    Returns:
        An empty list if there is no rule, or if the rule does not cover this call.
    """
    if rule is None:
        return []
    schema = schema_info(op)
    try:
        key = _call_key(rule, op, arguments, position)
        if (slicers := _known_slicers.get(key)) is not None:
            for slicer in slicers:
                slicer.require_sliceable(arguments)
            return [*slicers]
        plans = list(rule(BoundArguments(schema, arguments, position)))
        slicers = [Slicer(schema, arguments, plan) for plan in plans]
    except _REFUSALS as error:
        if interrupts.is_from_signal_handler(error):
            raise
        return []
    slicers = [each for each, plan in zip(slicers, plans, strict=True) if each.axes or _shrinks_without_axes(plan)]
    if key is not None and all(
        plan.reusable or (plan.is_only_layouts and not isinstance(rule, PerPosition)) for plan in plans
    ):
        if len(_known_slicers) >= _MAX_KNOWN_CALLS:
            _known_slicers.clear()
        _known_slicers[key] = [*slicers]
    return slicers


def _call_key(rule: SliceRule, op: Overload, arguments: Arguments, position: int) -> Hashable:
    """Return all that a rule can read of a call, or None if it may read more, such as lengths in a host tensor."""
    key: list[Any] = [rule, id(op), position, *arguments]
    pending = [*arguments.values()]
    if "seed" in arguments or "philox_seed" in arguments:
        pending = [value for name, value in arguments.items() if name not in _RANDOM_STATE]
        states = [value for name, value in arguments.items() if name in _RANDOM_STATE]
        key += [_tensor_key(value) if isinstance(value, Tensor) else type(value) for value in states]
    for value in pending:
        if type(value) in _PLAIN_TYPES:
            key.append(value)
        elif isinstance(value, Tensor) and (value.is_floating_point() or not value.is_cpu):
            key.append(_tensor_key(value))
        elif isinstance(value, (list, tuple)) and len(value) <= _MAX_KEYED_LIST:
            if isinstance(rule, PerPosition) and value and isinstance(value[0], Tensor):
                return None  # planning one position costs less than a key for all of them
            key.append((len(value),))
            pending += value
        else:
            return None
    return tuple(key)


def _tensor_key(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad


def _shrinks_without_axes(plan: SlicePlan) -> bool:
    return bool(plan.position is not None or plan.derived or plan.overrides)


def _slice_tensor(
    context: SliceContext, tensor: Tensor, layout: Layout | Computed, cache: GatherCache, gather: Gather
) -> Any:
    key = (view_key(tensor), _layout_key(layout))
    if (found := cache.get(key)) is None:
        found = layout.function(context, tensor) if isinstance(layout, Computed) else gather(context, tensor, layout)
        cache[key] = found
    return found


def _shape_of(label: str, arguments: Arguments, outputs: list[Any]) -> tuple[int, ...]:
    """Return the shape of the tensor with a label such as `self`, `tensors[2]` or `output 0`."""
    name, _, position = label.removesuffix("]").partition("[")
    if label.startswith("output "):
        value = outputs[int(label.split()[1])]
    else:
        value = arguments[name][int(position)] if position and name in arguments else arguments.get(name)
    return tuple(value.shape) if isinstance(value, Tensor) else ()


def _layout_key(layout: Layout | Computed) -> object:
    """Return a key that is equal for layouts that slice a tensor in the same way."""
    return layout if isinstance(layout, Computed) else sliced_dims(layout)


def _argument_name(label: str) -> str:
    return label.partition("[")[0]


def _sliceable_tensors(arguments: Arguments) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with its label. Raise `NotSliceable` for one that cannot be gathered from."""
    for label, value in leaves(arguments):
        if isinstance(value, Tensor):
            require(value.layout == torch.strided and not (value.is_nested or value.is_quantized))
            # FSDP frees the storage of live tensors. `zeros_like` accepts those, but a gather would fail.
            require(not (value._is_zerotensor() or is_freed(value)))
            yield label, value


def _output_itemsize(arguments: Arguments, tensors: list[Tensor]) -> int:
    """Guess the element size of the outputs before the call has run."""
    if isinstance(dtype := arguments.get("dtype"), torch.dtype):
        return dtype.itemsize
    if arguments.get("half_to_float"):
        return 4
    largest = max(tensors, key=lambda tensor: (tensor.is_floating_point(), math.prod(tensor.shape)), default=None)
    return 4 if largest is None else largest.element_size()
