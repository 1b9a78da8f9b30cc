"""Histograms."""

from torch import Tensor

from msprobe_lite.bench_functions.registry import bench


@bench("aten::histc.default")
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """A GPU counts integers too, as expert routers ask it to; the CPU takes only floats."""
    return (input if input.is_floating_point() else input.double()).histc(bins, min, max).to(input.dtype)
