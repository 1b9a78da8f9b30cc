"""Finds the call in which a NaN or an infinity was born, even if the reference gives the same."""

import cmath

from torch import Tensor

from msprobe_lite.compare.messages import show, worst_index
from msprobe_lite.compare.numbers import MASK_LEVEL, all_finite, widen
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay import Replay
from msprobe_lite.operators.kinds import CASTS, EXACT
from msprobe_lite.operators.names import family
from msprobe_lite.records.call import Snapshot, leaves


def overflow_in(replay: Replay, output: Output) -> str:
    name = family(replay.call.op)
    if not isinstance(output.got, Tensor) or (name in EXACT and name not in CASTS) or all_finite(output.got):
        return ""
    scalars = [value for _, value in leaves(replay.call.arguments) if isinstance(value, float | complex)]
    overwritten = name in CASTS or "out" in replay.call.arguments
    inputs = [widen(s.values) for s in replay.tensors.values() if not (overwritten and s is output.overwrote)]
    if not all(map(cmath.isfinite, scalars)) or not all(map(all_finite, inputs)):
        return ""
    got = widen(output.got)
    born = ~got.isfinite() if output.free is None else ~got.isfinite() & ~output.free
    if not born.any() or (not got.is_complex() and (got[born] < 0).all() and _builds_a_mask(name, inputs, scalars)):
        return ""
    if _is_optimizers_scalar(replay, got.shape) or _is_pole_at_zero_scalar(replay, output, born):
        return ""
    first = worst_index(born)
    where = f" that were checked, first at {output.source.index(first)}" if output.source else ""
    return (
        f"finite inputs become {show(got[first])} here, in {int(born.sum()):,} of {born.numel():,} elements{where}; "
        "the reference agrees, so look at the model and not at the kernel"
    )


def _is_optimizers_scalar(replay: Replay, shape: tuple[int, ...]) -> bool:
    """A capturable optimizer keeps its scalars in tensors, and computes both sides of each branch."""
    return replay.call.origin.phase == "optimizer" and not shape


def _is_pole_at_zero_scalar(replay: Replay, output: Output, born: Tensor) -> bool:
    """Whether the infinities are exact and come from a scalar that is 0, as in `x / 0.0`.

    The caller held that number on the host, so the infinity is meant, like one that is passed as a scalar.
    An overflow differs in that its fp64 result is finite, or is infinite for a scalar of 1 too.
    """

    def is_zero(recorded: object) -> bool:
        if isinstance(recorded, Snapshot):
            return _is_optimizers_scalar(replay, recorded.shape) and not recorded.values.any()
        return isinstance(recorded, float) and recorded == 0

    if not any(is_zero(value) for _, value in leaves(replay.call.arguments)):
        return False
    if not replay.value(replay.wide, output.label)[born].isinf().all():
        return False
    beside = replay.altered(lambda recorded, value: value + 1 if is_zero(recorded) else value)
    return beside is not None and all_finite(replay.value(beside, output.label)[born])


def _builds_a_mask(name: str, inputs: list[Tensor], scalars: list[float | complex]) -> bool:
    """Masks are made by taking the log of zeros, or by adding or narrowing the lowest finite values."""
    if name.startswith("log"):
        return True
    lowest = [float(tensor.min()) for tensor in inputs if tensor.is_floating_point() and tensor.numel()]
    lowest += [scalar for scalar in scalars if isinstance(scalar, float)]
    return any(value <= MASK_LEVEL and _is_round(value) for value in lowest)


def _is_round(value: float) -> bool:
    """A format's lowest value or a power of ten, which no computation arrives at by accident."""
    named = (65504.0, 3.3895313892515355e38, 3.4028234663852886e38, 1.7976931348623157e308)
    return -value in named or abs(float(f"{value:.0e}") / value - 1) < 2**-8
