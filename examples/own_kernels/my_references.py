"""References for the operators of `custom_operator.py`. The server imports this file, so it needs torch alone."""

import msprobe


@msprobe.bench("myops::bias_gelu")
def bias_gelu(x, bias):
    """The parameters have the names that the operator's schema gives them."""
    shifted = x + bias
    return shifted / 2 * (1 + (shifted / 2**0.5).erf())
