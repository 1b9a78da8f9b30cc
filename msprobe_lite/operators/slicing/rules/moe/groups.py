"""Slices operators whose rows come in groups, one for each expert.

The sizes of the groups are on the device, and most groups may be empty. So the host only proposes groups, and the
device takes the nearest ones that have rows, and some rows of each. The slice's groups come first, and any rows that
are left over belong to no group.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.quantization.rounding import INT4_PER_WORD
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import (
    EMPTY,
    WHOLE,
    Blocks,
    Computed,
    DerivedAxis,
    Layout,
    SliceContext,
    SlicePlan,
    axis_per_dim,
    require,
    with_entry,
)

# The ways to list groups: by their ends, by their sizes, and as rows of number and size.
_ENDS, _SIZES, _NUMBERED = 0, 1, 2
# The axes that the host chooses from. Of the second, only the number of indices counts.
_PROPOSED, _ROWS_OF_GROUP = "proposed group", "rows of a group"
# The first group, the last, and one other.
_GROUPS = 3
_MAX_ROWS_OF_GROUP = 64
# Where each row needs all of its expert's weights: the rows of a group, and the bytes that allow a further group.
_ROWS_OF_WHOLE_EXPERT, _SMALL_EXPERT_BYTES = 16, 1 << 18


@dataclass(frozen=True)
class _Groups:
    """The groups of one call, of which a slice takes `taken`. It gives the axes "row" and "group"."""

    # The argument that lists the groups, and the way in which it does.
    name: str
    kind: int
    count: int
    rows: int
    taken: int

    @classmethod
    def of(cls, args: BoundArguments, name: str, kind: int, rows: int, taken: int = _GROUPS) -> "_Groups":
        """Return the groups that the argument `name` lists."""
        listed = args[name]
        require(isinstance(listed, Tensor) and listed.dim() == 1 + (kind == _NUMBERED) and len(listed) and rows)
        return cls(name, kind, len(listed), rows, min(taken, len(listed)))

    def plan(self, inputs: dict[str, Any], outputs: list[Any], rows_of_group: int | None = None) -> SlicePlan:
        """Return the plan with these layouts. Without `rows_of_group`, the budget decides on the number of rows."""
        shape = (self.taken, 2) if self.kind == _NUMBERED else (self.taken,)
        derived = {
            "place": DerivedAxis(self._places, (self.taken,), self.count),
            "group": DerivedAxis(self._numbers, (self.taken,), self.count),
            "row": DerivedAxis(self._rows, (self.taken, _ROWS_OF_GROUP), self.rows),
        }
        return SlicePlan(
            inputs | {self.name: Computed(self._sliced_list, shape)},
            outputs,
            axes={_PROPOSED: self.count, _ROWS_OF_GROUP: min(self.rows, _MAX_ROWS_OF_GROUP)},
            derived=derived,
            counts={_PROPOSED: self.taken} | ({_ROWS_OF_GROUP: rows_of_group} if rows_of_group else {}),
            reusable=True,
        )

    def by_group(self, args: BoundArguments, name: str, column: Any = None) -> Any:
        """Return the layout of an argument with an entry for each group, in one tensor or in a list.

        `column` is the layout entry of its last dimension.
        """
        tensors = args[name] if isinstance(args[name], list) else [args[name]]
        shape = tensors[0].shape
        layout = (*shape[:-1], column if column and shape[-1] > 1 else shape[-1])
        if len(tensors) == 1:
            require(len(shape) > 1 and shape[0] == self.count)
            return ("group", *layout[1:])
        require(len(tensors) == self.count and all(each.shape == shape for each in tensors))
        taken = [Computed(partial(_from_list, name, layout, place), layout) for place in range(self.taken)]
        return taken + [EMPTY] * (self.count - self.taken)

    def _sizes(self, context: SliceContext) -> Tensor:
        listed: Tensor = context.arguments[self.name].long()
        if self.kind == _ENDS:
            return listed - torch.cat([listed.new_zeros(1), listed[:-1]])
        return listed[:, 1] if self.kind == _NUMBERED else listed

    def _places(self, context: SliceContext) -> Tensor:
        """Return the places in the list of the groups that the slice takes."""
        sizes = self._sizes(context)
        places = torch.arange(self.count, device=sizes.device)
        distance = (places[:, None] - context.index(_PROPOSED, sizes.device)).abs().float().amin(1)
        return (distance + self.count * (sizes <= 0)).topk(self.taken, largest=False).indices

    def _numbers(self, context: SliceContext) -> Tensor:
        places = context.indices["place"]
        if self.kind != _NUMBERED:
            return places
        numbers: Tensor = context.arguments[self.name][:, 0].long()
        return numbers.index_select(0, places).clamp(0, self.count - 1)

    def _sizes_in_slice(self, context: SliceContext) -> Tensor:
        return self._sizes(context).index_select(0, context.indices["place"]).clamp(0, context.size(_ROWS_OF_GROUP))

    def _rows(self, context: SliceContext) -> Tensor:
        """Return distinct rows of each group, spread evenly from its first to its last."""
        sizes, counts = self._sizes(context), self._sizes_in_slice(context)
        positions, ends = torch.arange(self.taken * context.size(_ROWS_OF_GROUP), device=sizes.device), counts.cumsum(0)
        owner = (positions[:, None] >= ends).sum(1).clamp(max=self.taken - 1)
        place = context.indices["place"].index_select(0, owner)
        start, size = ((each.index_select(0, place)) for each in (sizes.cumsum(0) - sizes, sizes))
        first, count = (each.index_select(0, owner) for each in (ends - counts, counts))
        return (start + (positions - first) * (size - 1) // (count - 1).clamp(min=1)).clamp(0, self.rows - 1)

    def _sliced_list(self, context: SliceContext, listed: Tensor) -> Tensor:
        sizes = self._sizes_in_slice(context)
        if self.kind == _NUMBERED:
            sizes = torch.stack([torch.arange(self.taken, device=sizes.device), sizes], 1)
        return (sizes.cumsum(0) if self.kind == _ENDS else sizes).to(listed.dtype)


def _from_list(name: str, layout: Layout, place: int, context: SliceContext, _: Tensor) -> Tensor:
    """Return the slice of the list's entry for one of the slice's groups, without reading its number on the host."""
    number, entries = context.indices["group"][place], context.arguments[name]
    chosen = context.gather(entries[0], layout)
    for position, entry in enumerate(entries[1:], 1):
        chosen = torch.where(number == position, context.gather(entry, layout), chosen)
    return chosen


def grouped_matmul(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by group, row and column, or by row and column if the groups divide the inner dimension."""
    sources, weights, listed = args["x"], args["weight"], args["group_list"]
    require(len(sources) == 1 and sources[0].dim() == 2 and listed is not None and args["split_item"] in (2, 3))
    require(len({weight.shape[-1] for weight in weights}) == 1 and args["group_type"] in (None, 0, 2))
    require(not args["act_type"] and args["x_dtype"] is None and args["weight_dtype"] is None)
    if args["group_type"] == 2 or not isinstance(listed, Tensor):
        require(all(each.is_floating_point() for each in (*sources, *weights)))
        inputs = {"x": WHOLE, "weight": (..., "column"), "bias": (..., "column"), "group_list": WHOLE}
        if args["group_type"] == 2:
            yield SlicePlan(inputs | {"x": ("row",)}, [(len(listed), "row", "column")])
        else:
            yield SlicePlan(inputs, [(len(sources[0]), "column")])
        return
    require(weights[0].dim() == (3 if len(weights) == 1 else 2) and weights[0].shape[-2] == sources[0].shape[1])
    groups = _Groups.of(args, "group_list", args["group_list_type"] or _ENDS, len(sources[0]))
    column = Blocks("column", INT4_PER_WORD if weights[0].dtype == torch.int32 else 1)
    names = [name for name in ("bias", "scale", "antiquant_scale", "antiquant_offset") if args[name]]
    by_group = {name: groups.by_group(args, name, column) for name in names}
    by_row = dict.fromkeys(("x", "per_token_scale"), ("row",))
    plan = groups.plan(by_row | by_group | {"weight": groups.by_group(args, "weight", "column")}, [("row", column)])
    plan.axes["column"] = weights[0].shape[-1]
    yield plan


def grouped_matmul_add(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by row and column of each group's total. The totals may be stacked, or be the rows of one matrix."""
    name, x, count = args.name_of("input", "self"), args["x"], len(args["group_list"])
    require(args["transpose_x"] and not args["transpose_weight"] and x.dim() == 2)
    inputs = {"x": (None, "row"), "weight": (None, "column"), "group_list": WHOLE}
    if args[name].dim() == 3:
        yield SlicePlan(inputs | {name: (count, "row", "column")}, [(count, "row", "column")])
        return
    derived = {"row of all": row_of_each_part(x.shape[1], count, x.device)}
    yield SlicePlan(
        inputs | {name: ("row of all", "column")}, [("row of all", "column")], derived=derived, reusable=True
    )


def row_of_each_part(rows: int, parts: int, device: torch.device) -> DerivedAxis:
    """Return the axis that takes the indices of the axis "row" from each of several parts of `rows` rows."""

    def indices(context: SliceContext) -> Tensor:
        return (rows * torch.arange(parts, device=device)[:, None] + context.index("row", device)).flatten()

    return DerivedAxis(indices, (parts, "row"), rows * parts)


def grouped_matmul_swiglu_quant(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by group and row. A row's scale depends on all the columns."""
    weights, scales = (
        args[name] if isinstance(args[name], list) else [args[name]] for name in ("weight", "weight_scale")
    )
    require(args["x"].dim() == 2 and args["x_scale"].dim() == 1)
    expert_bytes = weights[0].numel() * len(weights) // len(args["group_list"])
    taken = _GROUPS if expert_bytes <= _SMALL_EXPERT_BYTES else 1
    groups = _Groups.of(args, "group_list", args["group_list_type"] or _ENDS, len(args["x"]), taken)
    by_group = {name: groups.by_group(args, name) for name in ("weight", "weight_scale")}
    outputs = [("row", scales[0].shape[-1] // 2), ("row",)]
    yield groups.plan(dict.fromkeys(("x", "x_scale"), ("row",)) | by_group, outputs, _ROWS_OF_WHOLE_EXPERT)


def swiglu_quant(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by row, and by group too if there are groups."""
    *shape, width = args["x"].shape
    require(args["activate_dim"] in (None, -1))
    rows = axis_per_dim(shape) if args["group_index"] is None else ("row",)
    by_row = dict.fromkeys(("x", "activation_scale"), rows)
    others = [name for name in args.operands() if name not in (*by_row, "group_index")]
    outputs = [(*rows, width // 2), rows if args["quant_mode"] == 1 else None]
    if args["group_index"] is None:
        yield SlicePlan(dict.fromkeys(others, WHOLE) | by_row, outputs)
        return
    require(len(shape) == 1)
    groups = _Groups.of(args, "group_index", args.get("group_list_type", _SIZES), shape[0])
    require(groups.count == 1 or all(len(args[name]) == groups.count for name in others))
    yield groups.plan(dict.fromkeys(others, ("group",) if groups.count > 1 else WHOLE) | by_row, outputs)


def clipped_swiglu(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice every dimension except `dim`. With groups, take only rows that are in one."""
    shape = args["x"].shape
    layout = axis_per_dim(shape, [args["dim"]])
    if args["group_index"] is None:
        yield SlicePlan({"x": layout}, [with_entry(layout, args["dim"], shape[args["dim"]] // 2)])
        return
    require(len(shape) == 2 and args["dim"] in (1, -1))
    yield _Groups.of(args, "group_index", _SIZES, shape[0]).plan({"x": ("row",)}, [("row", shape[1] // 2)])
