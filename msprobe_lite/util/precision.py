"""Constants of floating-point formats, for code that must not import torch."""

# Attention masks are written as -1e4 or lower. In bfloat16, -1e4 rounds to this value.
MASK_LEVEL = -9984.0
# TF32 and HF32 keep 10 fraction bits of each operand, and may truncate the rest.
REDUCED_ROUNDOFF = 2.0**-10
# By dtype name: the largest relative error of one rounding.
UNIT_ROUNDOFF = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24}
# By dtype name: below this magnitude, values are subnormal and round to a fixed step.
SMALLEST_NORMAL = {"bfloat16": 2.0**-126, "float16": 2.0**-14, "float32": 2.0**-126}
