"""Reductions, by the dimensions that they keep."""

from collections.abc import Iterator

from msprobe_lite.operators.slicing.layouts import Plan, along, last_of, numbered
from msprobe_lite.operators.slicing.pointwise import broadcasting
from msprobe_lite.operators.slicing.registry import Given, rule
from msprobe_lite.operators.slicing.rows import listed


@rule("""
    sum nansum mean nanmean prod var std var_mean std_mean amax amin aminmax max min argmax argmin all any
    count_nonzero logsumexp norm linalg_vector_norm median nanmedian mode kthvalue
""")
def reduction(given: Given) -> Iterator[Plan]:
    if given["other"] is not None:  # `max` and `min` of two tensors
        yield from broadcasting(given)
        return
    layout = numbered(given["self"].shape, listed(given["dim"]))
    output = tuple(entry if along(entry) else 1 for entry in layout if along(entry) or given["keepdim"])
    yield Plan({"self": layout}, [output] * given.signature.returns, row=last_of(layout))
