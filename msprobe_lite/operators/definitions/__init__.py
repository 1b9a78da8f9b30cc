"""Defines each operator that needs more than the defaults, one family in a file. Importing it registers them all."""

from msprobe_lite.operators.definitions import (  # noqa: F401
    activations,
    attention,
    collectives,
    convolution,
    elementwise,
    indexing,
    linalg,
    losses,
    matmul,
    moe,
    movement,
    no_compute,
    norms,
    optimizers,
    pooling,
    random_numbers,
    recurrent,
    reductions,
    torchvision,
)
