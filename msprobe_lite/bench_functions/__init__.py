"""References for the operators that stock torch cannot run in fp64 on every device. One family a file."""

from msprobe_lite.bench_functions import (
    activations,
    attention,
    counting,
    linear,
    movement,
    norms,
    optimizers,
    recurrent,
)
from msprobe_lite.bench_functions.registry import NotModelled, Partly, Reference, Unspecified, bench, reference_for

__all__ = [
    "NotModelled",
    "Partly",
    "Reference",
    "Unspecified",
    "activations",
    "attention",
    "bench",
    "counting",
    "linear",
    "movement",
    "norms",
    "optimizers",
    "recurrent",
    "reference_for",
]
