"""Slices operators on lists of tensors: first to one position of the lists, and then along every dimension."""

from collections.abc import Iterator

from torch import Tensor

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import (
    WHOLE,
    Computed,
    PerPosition,
    SliceContext,
    SlicePlan,
    axis_per_dim,
    last_axis,
    require,
)


def _list_length(args: BoundArguments) -> int:
    return len(args["self"] if isinstance(args["self"], list | tuple) else args["exponent"])


def _tensors_at_position(args: BoundArguments) -> dict[str, Tensor]:
    lists = {name: value for name, value in args.items() if isinstance(value, list | tuple) and value}
    require({len(value) for value in lists.values()} == {_list_length(args)})
    items = {name: value[args.position] for name, value in lists.items()}
    return {name: item for name, item in items.items() if isinstance(item, Tensor)}


def _elementwise(args: BoundArguments) -> Iterator[SlicePlan]:
    require(args.schema.returns <= 1)  # the functional optimizers return several lists
    tensors = _tensors_at_position(args)
    layout = axis_per_dim(max((tensor.shape for tensor in tensors.values()), key=len))
    inputs = dict.fromkeys(tensors, (..., *layout))
    yield SlicePlan(inputs, [layout], prefer_whole=last_axis(layout), position=args.position)


def _whole_tensors(args: BoundArguments) -> Iterator[SlicePlan]:
    yield SlicePlan(dict.fromkeys(_tensors_at_position(args), WHOLE), [WHOLE], position=args.position)


def _unscale(args: BoundArguments) -> Iterator[SlicePlan]:
    require(not args.schema.returns and not args.schema.outs)
    layout = axis_per_dim(_tensors_at_position(args)["self"].shape)

    def flag_for_slice(context: SliceContext, found_inf: Tensor) -> Tensor:
        """Clear the flag, which covers the whole list, unless this slice has a non-finite value."""
        non_finite = ~context.gather(context.arguments["self"][0], layout).isfinite().all()
        # A factor above 1 may itself produce an infinity, which the kernel does not flag.
        return (found_inf * non_finite).masked_fill(context.arguments["inv_scale"].reshape(()) > 1, 1)

    inputs = {"self": layout, "found_inf": Computed(flag_for_slice, (1,), traceable=True)}
    yield SlicePlan(inputs, [], prefer_whole=last_axis(layout), position=args.position)


# For elementwise foreach operators and fused optimizers.
elementwise = PerPosition(_elementwise, _list_length)
# For foreach reductions, which need all of the tensor at a position.
whole_tensors = PerPosition(_whole_tensors, _list_length)
# For the loss scaler's unscaling, which also sets one flag for the whole list.
unscale = PerPosition(_unscale, _list_length)
