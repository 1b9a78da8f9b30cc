"""Says which of upstream's precision standards applies to an operator with a floating output.

These lists are upstream's data under its own names, so they are not part of `OpSpec`.
"""

from msprobe_lite.operators.names import bare_name

DEFAULT_STANDARD = "benchmark"

_OPERATORS_BY_STANDARD = {
    "absolute_threshold": """
        __add__ __div__ __iadd__ __idiv__ __imul__ __isub__ __mul__ __radd__ __rmul__ __sub__ add add_ div div_ divide
        divide_ leaky_relu leaky_relu_ mul mul_ prelu reciprocal reciprocal_ rsqrt rsqrt_ rsub square square_ sub sub_
    """,
    "ulp": """
        __matmul__ addbmm addbmm_ addmm addmm_ baddbmm baddbmm_ bilinear bmm chain_matmul hspmm linear matmul mm mv smm
        sspaddmm
    """,
    "binary": """
        abs abs_ absolute absolute_ argmin bitwise_and bitwise_and_ broadcast_to ceil ceil_ equal fill_ flatten floor
        floor_ gather greater greater_ greater_equal greater_equal_ histc isfinite isnan less less_ less_equal
        less_equal_ logical_and logical_and_ logical_not logical_not_ logical_or logical_or_ masked_fill masked_fill_
        max_pool3d maximum minimum neg neg_ nonzero not_equal not_equal_ one_hot pad relu reshape round round_ select
        sign sign_ sort tile topk transpose transpose_ tril tril_ triu triu_ type_as
    """,
    # Upstream names the functions; for both, a dispatch mode sees `convolution`.
    "thousandth": "conv1d conv2d convolution",
    # Upstream assigns it to this placeholder alone.
    "accumulative_error": "test_api",
}
_STANDARDS = {name: standard for standard, names in _OPERATORS_BY_STANDARD.items() for name in names.split()}


def standard_for(op: str) -> str:
    """Return the name of the standard that upstream assigns to the operator."""
    return _STANDARDS.get(bare_name(op), DEFAULT_STANDARD)
