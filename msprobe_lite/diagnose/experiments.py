"""Lists the experiments of `diagnose`. If several find a cause, the first in the list is reported."""

from collections.abc import Callable
from typing import NamedTuple

from msprobe_lite.diagnose.answers import Answer
from msprobe_lite.diagnose.events import Feature
from msprobe_lite.diagnose.judging import AGAIN, ZERO_MASKED_ROWS, Judge
from msprobe_lite.diagnose.trials import Variant

_NO_COMPILER = (("TORCHDYNAMO_DISABLE", "1"), ("TORCH_COMPILE_DISABLE", "1"))
# These also reach the kernels that pass no dispatch mode.
_BLOCKING_LAUNCHES = (("CUDA_LAUNCH_BLOCKING", "1"),)


class Suspect(NamedTuple):
    """A kind of cause."""

    # Its rows in reports are `Diagnosis.NAME`.
    name: str
    description: str
    advice: str


class Experiment(NamedTuple):
    """One change, and what it means if the results move."""

    suspect: Suspect
    variant: Variant
    judge: Callable[[Judge, Variant], Answer]
    # It applies only to a program that has this. None: to every program.
    needs: Feature | None


WRONG_CALL = Suspect("kernel", "a wrong kernel or a broken invariant", "")
NON_FINITE = Suspect(
    "non_finite", "a NaN or an infinity", "guard that call's inputs, or look at what has made them so large or so small"
)
ORIGINAL = Suspect(
    "original", "a difference from the original", "compare that code, weight or setting with the original's"
)
REPEAT = Experiment(
    Suspect(
        "not_repeatable",
        "results that do not repeat",
        "look there for a generator without a seed, or a kernel with a race",
    ),
    AGAIN,
    Judge.repeat,
    None,
)
REFERENCES = Experiment(
    Suspect(
        "fused_kernel",
        "a fused or custom kernel",
        "go on with `msprobe-lite run --replace` on that kernel, until it is fixed",
    ),
    Variant("kernels replaced by their references"),
    Judge.references,
    Feature.REFERENCES,
)
PRECISION = Experiment(
    Suspect("precision", "precision that is lost in 16 bits", "compute that module, or keep those weights, in fp32"),
    Variant("fp32 for 16 bits", ("precision:use_fp32", ZERO_MASKED_ROWS), _NO_COMPILER),
    Judge.precision,
    Feature.LOW_PRECISION,
)
EXPERIMENTS = (
    Experiment(
        Suspect(
            "unwritten_memory",
            "memory that is read before it is written",
            "allocate it with zeros, or select the written part with torch.where; a product with 0 keeps a NaN",
        ),
        Variant("fresh memory filled with NaN", ("memory:FreshMemory",)),
        Judge.fresh_memory,
        Feature.FRESH_MEMORY,
    ),
    Experiment(
        Suspect(
            "race",
            "a race",
            "wait for the earlier work before that call, with wait_stream, an event or the work's wait()",
        ),
        Variant("every launch and copy waited for", ("waits:Waits",), _BLOCKING_LAUNCHES),
        Judge.race,
        Feature.ASYNCHRONY,
    ),
    Experiment(
        Suspect(
            "layout",
            "a custom kernel that ignores strides or writes out of bounds",
            "fix the kernel's addresses and masks; for strides, call contiguous() on its inputs until then",
        ),
        Variant("contiguous inputs with guard bands", ("layouts:ContiguousInputs",)),
        Judge.layouts,
        Feature.CUSTOM_KERNELS,
    ),
    Experiment(
        Suspect("backward", "a wrong custom backward", "fix that backward; torch.autograd.gradcheck can confirm it"),
        Variant("each custom backward against differences of its forward", ("backward:CustomBackward",)),
        Judge.proofs,
        Feature.CUSTOM_BACKWARD,
    ),
    Experiment(
        Suspect(
            "replay", "a graph's replay", "keep what changes between replays in a tensor, and update that with copy_"
        ),
        Variant("no graphs", ("graphs:NoGraphs",)),
        Judge.readings,
        Feature.GRAPHS,
    ),
    Experiment(
        Suspect(
            "compiler",
            "the compiler",
            "keep that module out of the compiler with torch.compiler.disable, and report it",
        ),
        Variant("no compilation", (ZERO_MASKED_ROWS,), _NO_COMPILER),
        Judge.results_of_other_kernels,
        Feature.COMPILER,
    ),
    REFERENCES,
    PRECISION,
)
